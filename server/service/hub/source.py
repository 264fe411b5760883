"""Settles on one commit of a repository, and fetches it in two stages: the small files, and later the weights."""

import contextlib
import logging
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from ....backends import CheckpointError, StartupError
from ....backends.checkpoint.gguf import is_gguf
from ....backends.checkpoint.weights import INDEX, SINGLE_FILE, stays_inside
from .cache import CachedRepository
from .client import HubError, download, look_up
from .files import Copy, GgufCopy, Part
from .variants import gguf_models

logger = logging.getLogger(__name__)

Wanted = Callable[..., Copy]  # makes the kind of copy that is wanted, from a folder and a `listing`

_MAIN = "main"
_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}")
_VARIANT = re.compile(rf"(?P<name>{_NAME.pattern}):(?P<variant>\w[\w./+-]{{0,255}})")
_LONGEST_REVISION = 200
_SECONDS_WITH_A_COPY = 5  # for the hub to answer, where the cache could do without it


@dataclass(frozen=True)
class Source:
    """A folder or a GGUF file, or one commit of a repository whose small files are in the cache."""

    name: str
    copy: Copy
    commit: str | None = None
    revision: str | None = None  # the cache is to know the commit by this name, once it holds the weights

    @property
    def folder(self) -> Path:
        return self.copy.folder

    @property
    def path(self) -> Path:
        """What a loader is given: the folder, or the GGUF file."""
        return self.copy.path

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
    return source.path


def names_gguf(name: str) -> bool:
    """Whether `find` would give a GGUF file for this name. It asks nothing of the hub."""
    path = os.path.expanduser(name)  # noqa: PTH111  # these never raise
    return is_gguf(Path(path)) or (_VARIANT.fullmatch(name) is not None and not os.path.exists(path))  # noqa: PTH110


def find(name: str, parts: Part, revision: str | None = None) -> Source:
    """Resolve a folder, a GGUF file or a Hugging Face name, fetching the small files but no weights.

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
    if names_gguf(name) and parts & (Part.ADAPTER | Part.MEDUSA):
        raise StartupError(f"{name} is a GGUF, and adapters and Medusa heads are read only from safetensors")
    if exists and is_gguf(folder):
        if revision is not None:
            raise StartupError(f"--revision applies to a Hugging Face name, and {name} is a file")
        return Source(name, GgufCopy(folder.parent, parts, frozenset([folder.name]), variant=folder.name))
    if exists:
        raise StartupError(f"{name} is a file; give the folder that holds config.json, or a file named *.gguf")
    variant = None
    if match := _VARIANT.fullmatch(name):
        name, variant = match.group("name", "variant")
    elif is_gguf(folder) and (name.count("/") != 1 or folder.parent.is_dir()):
        raise StartupError(f"{name}: no such file")
    if not _NAME.fullmatch(name):
        hint = "; give the model's commit or branch with --revision" if "@" in name else ""
        raise StartupError(f"{name} is not a folder, nor a Hugging Face name{hint}")
    if revision is not None and (len(revision) > _LONGEST_REVISION or not stays_inside(revision)):
        raise StartupError(f"--revision must be a branch, tag or commit of up to {_LONGEST_REVISION} characters")
    wanted = partial(GgufCopy, parts=parts, variant=variant) if variant else partial(Copy, parts=parts)
    source = _find_on_hub(name, wanted, revision or _MAIN)
    _require_one_model(source)
    logger.info("%s is at commit %s", name, source.commit)
    return source


def _require_one_model(source: Source) -> None:
    """Refuse a variant that fits no GGUF model or several, and a repository of GGUF models that is given none."""
    name, copy = source.name, source.copy
    offered = gguf_models(copy.listing or ())
    if not isinstance(copy, GgufCopy):
        has_weights = any(file.endswith((".safetensors", ".bin")) for file in copy.listing or ())
        if offered and Part.MODEL in copy.parts and not has_weights:
            raise CheckpointError(f"{name} holds GGUF files; choose one, as in {name}:Q4_K_M, of {_some(offered, 30)}")
    elif len(models := copy.models()) > 1:
        raise CheckpointError(f"{name}:{copy.variant} fits {_some(models, 30)}; give one's whole name after the colon")
    elif not models:
        raise CheckpointError(f"{name} has no GGUF file for {copy.variant}; it has {_some(offered, 30) or 'none'}")


def _find_on_hub(name: str, wanted: Wanted, revision: str) -> Source:
    commit = CachedRepository(name).commit_of(revision)
    cached = _cached(name, wanted, commit) if commit else None
    if cached and cached.copy.listing is not None and not cached.copy.missing():
        return cached
    try:
        source = _ask_hub(name, wanted, revision, cached)
        if cached and cached.commit == source.commit:
            cached = source  # it has the listing now, even if the cache could not store it
        _fetch_settings(source)
    except HubError as error:
        return _without_hub(name, wanted, revision, cached, error)
    return source


def _cached(name: str, wanted: Wanted, commit: str) -> Source:
    cache = CachedRepository(name)
    return Source(name, wanted(cache.snapshot(commit), listing=cache.listing(commit)), commit)


def _ask_hub(name: str, wanted: Wanted, revision: str, cached: Source | None) -> Source:
    seconds = _SECONDS_WITH_A_COPY if cached and not cached.copy.missing() else constants.HF_HUB_ETAG_TIMEOUT
    commit, listing = look_up(name, revision, seconds)
    # Weights that are here stay in use though the branch has moved, as they would if their copy were whole.
    if cached and cached.commit and cached.commit != commit and _holds_weights(cached.copy):
        with contextlib.suppress(HubError):  # the hub no longer has that commit
            commit, listing = look_up(name, cached.commit, seconds)
    cache = CachedRepository(name)
    cache.set_listing(commit, listing)
    return Source(name, wanted(cache.snapshot(commit), listing=listing), commit, revision)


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


def _without_hub(name: str, wanted: Wanted, revision: str, cached: Source | None, error: HubError) -> Source:
    """The best cached copy that is not known to be partial. Only `main` may fall back on another commit."""
    others = CachedRepository(name).unnamed_commits() if revision == _MAIN else []
    candidates = [cached] if cached else []
    candidates += [_cached(name, wanted, commit) for commit in others]
    for source in candidates:
        if source.copy.is_partial():
            continue
        if source is not cached:
            logger.warning("the cache has no whole copy of %s at main, so another commit is used: %s", name, error)
        if source.copy.listing is None and not isinstance(source.copy, GgufCopy):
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


def _some(files: list[str], most: int = 3) -> str:
    return ", ".join(files[:most]) + (f" and {len(files) - most} more" if len(files) > most else "")
