"""Settles on one commit of a repository, and fetches it in two stages: the small files, and later the weights."""

import contextlib
import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import constants

from ....backends import CheckpointError, StartupError
from ....backends.checkpoint.weights import INDEX, SINGLE_FILE, stays_inside
from .cache import CachedRepository
from .client import HubError, download, look_up
from .files import Copy, Part

logger = logging.getLogger(__name__)

_MAIN = "main"
_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
_LONGEST_REVISION = 200
_SECONDS_WITH_A_COPY = 5  # for the hub to answer, where the cache could do without it


@dataclass(frozen=True)
class Source:
    """A folder, or one commit of a repository whose small files are in the cache."""

    name: str
    copy: Copy
    commit: str | None = None
    revision: str | None = None  # the cache is to know the commit by this name, once it holds the weights

    @property
    def folder(self) -> Path:
        return self.copy.folder

    @property
    def pending(self) -> list[str]:
        """The files that `fetch_weights` has yet to download."""
        return self.copy.obtainable(self.copy.weights()) if self.commit else []

    def require_files(self) -> None:
        """Raises `CheckpointError` if a needed file is neither here nor to be had."""
        pending = self.pending
        if absent := [file for file in self.copy.missing() if file not in pending]:
            files = f"{SINGLE_FILE} or {INDEX}" if absent == [SINGLE_FILE] else _some(absent)
            remedy = "; give --tokenizer a repository or folder that has one" if absent == ["tokenizer.json"] else ""
            raise CheckpointError(f"{self.name} has no {files}{remedy}")

    def fetch_weights(self) -> None:
        if pending := self.pending:
            logger.info("downloading %s of %s", _some(pending), self.name)
            try:
                _fetch(self, pending)
            except HubError as error:
                raise StartupError(f"{self.name} could not be downloaded: {error}") from None
        if self.commit and self.revision:
            CachedRepository(self.name).set_commit(self.revision, self.commit)


def resolve_model(model: str, *, text_only: bool = False, revision: str | None = None) -> Path:
    """The folder of a whole copy: of the model, or only of its tokenizer and template."""
    source = find(model, Part.TEXT if text_only else Part.TEXT | Part.MODEL | Part.POOLING, revision)
    source.fetch_weights()
    return source.folder


def find(name: str, parts: Part, revision: str | None = None) -> Source:
    """Resolve a folder or a Hugging Face name, fetching the small files but no weights.

    A cached copy that is known to be whole is used without asking the hub for a newer one.
    """
    try:
        folder = Path(name).expanduser()
        is_folder = folder.is_dir()
        exists = folder.exists()
    except (OSError, RuntimeError) as error:
        raise StartupError(f"{name} cannot be read: {error}") from None
    if is_folder:
        if revision is not None:
            raise StartupError(f"--revision applies to a Hugging Face name, and {name} is a folder")
        return Source(name, Copy(folder, parts))
    if exists:
        raise StartupError(f"{name} is a file; give the folder that holds config.json and the safetensors")
    if not _NAME.fullmatch(name):
        hint = "; give the model's commit or branch with --revision" if "@" in name else ""
        raise StartupError(f"{name} is not a folder, nor a Hugging Face name{hint}")
    if revision is not None and (len(revision) > _LONGEST_REVISION or not stays_inside(revision)):
        raise StartupError(f"--revision must be a branch, tag or commit of up to {_LONGEST_REVISION} characters")
    source = _find_on_hub(name, parts, revision or _MAIN)
    logger.info("%s is at commit %s", name, source.commit)
    return source


def _find_on_hub(name: str, parts: Part, revision: str) -> Source:
    commit = CachedRepository(name).commit_of(revision)
    cached = _cached(name, parts, commit) if commit else None
    if cached and cached.copy.listing is not None and not cached.copy.missing():
        return cached
    try:
        source = _ask_hub(name, parts, revision, cached)
        if cached and cached.commit == source.commit:
            cached = source  # it has the listing now, even if the cache could not store it
        _fetch_settings(source)
    except HubError as error:
        return _without_hub(name, parts, revision, cached, error)
    return source


def _cached(name: str, parts: Part, commit: str) -> Source:
    cache = CachedRepository(name)
    return Source(name, Copy(cache.snapshot(commit), parts, cache.listing(commit)), commit)


def _ask_hub(name: str, parts: Part, revision: str, cached: Source | None) -> Source:
    seconds = _SECONDS_WITH_A_COPY if cached and not cached.copy.missing() else constants.HF_HUB_ETAG_TIMEOUT
    commit, listing = look_up(name, revision, seconds)
    # Weights that are here stay in use though the branch has moved, as they would if their copy were whole.
    if cached and cached.commit and cached.commit != commit and _holds_weights(cached.copy):
        with contextlib.suppress(HubError):  # the hub no longer has that commit
            commit, listing = look_up(name, cached.commit, seconds)
    cache = CachedRepository(name)
    cache.set_listing(commit, listing)
    return Source(name, Copy(cache.snapshot(commit), parts, listing), commit, revision)


def _holds_weights(copy: Copy) -> bool:
    """Whether a copy has all its weights.

    A model's count even where only its tokenizer is wanted, since moving the branch would strand them.
    """
    weights = replace(copy, parts=Part.MODEL if copy.parts == Part.TEXT else copy.parts & ~Part.POOLING).weights()
    return bool(weights) and all(map(copy.holds, weights))


def _fetch_settings(source: Source) -> None:
    copy = source.copy
    extras = copy.extras() if copy.obtainable(copy.missing()) else []
    while files := copy.obtainable([*copy.settings(), *extras]):  # a file that arrives may name more
        _fetch(source, files)


def _fetch(source: Source, files: list[str]) -> None:
    assert source.commit is not None
    CachedRepository(source.name).remove_abandoned_downloads()
    download(source.name, source.commit, files)
    if astray := source.copy.obtainable(files):
        raise HubError(f"the hub sent {_some(astray)} from another commit than {source.commit}")


def _without_hub(name: str, parts: Part, revision: str, cached: Source | None, error: HubError) -> Source:
    """The best cached copy that is not known to be partial. Only `main` may fall back on another commit."""
    others = CachedRepository(name).unnamed_commits() if revision == _MAIN else []
    candidates = [cached] if cached else []
    candidates += [_cached(name, parts, commit) for commit in others]
    for source in candidates:
        if source.copy.is_partial():
            continue
        if source is not cached:
            logger.warning("the cache has no whole copy of %s at main, so another commit is used: %s", name, error)
        if source.copy.listing is None:
            logger.warning(
                "the cached copy of %s may lack files that set its pooling, template or end tokens; "
                "start once with the hub in reach, or give the copy's folder as MODEL if it is whole: %s",
                name,
                error,
            )
        return source
    if cached and cached.folder.is_dir():
        lacking = _some(cached.copy.missing())
        raise StartupError(f"the cached copy of {name} lacks {lacking}, which could not be downloaded: {error}")
    raise StartupError(f"{name} is not a folder, and could not be downloaded: {error}")


def _some(files: list[str]) -> str:
    return ", ".join(files[:3]) + (f" and {len(files) - 3} more" if len(files) > 3 else "")
