"""One repository's place in the Hugging Face cache.

The layout is read directly, because the library's own readers import its HTTP client, which would slow every start.
A snapshot's folder does not show whether it is whole. That takes a listing of the commit's files.
"""

import contextlib
import fcntl
import re
import secrets
from pathlib import Path

import msgspec
from huggingface_hub import constants

COMMIT = re.compile(r"[0-9a-f]{40}")

_LISTING_VERSION = 1
_TREE_VERSION = 1


class _Listing(msgspec.Struct):
    """Our record of a commit's files. The library keeps none in older releases, nor when it fetches single files."""

    version: int
    files: list[str]


class _Tree(msgspec.Struct):
    """The library's record of a commit's files, which `hf download` leaves."""

    format_version: int
    files: dict[str, msgspec.Raw]


class CachedRepository:
    """Reads and writes a repository's refs and listings. A write may fail without harm, as on a read-only volume."""

    def __init__(self, name: str) -> None:
        self._root = Path(constants.HF_HUB_CACHE).expanduser().resolve() / f"models--{name.replace('/', '--')}"

    def snapshot(self, commit: str) -> Path:
        return self._root / "snapshots" / commit

    def commit_of(self, revision: str) -> str | None:
        return revision if COMMIT.fullmatch(revision) else _read_ref(self._root / "refs" / revision)

    def set_commit(self, revision: str, commit: str) -> None:
        if self.commit_of(revision) != commit:
            _replace(self._root / "refs" / revision, commit.encode())

    def unnamed_commits(self) -> list[str]:
        """The commits with a snapshot that no branch or tag points at, the last written first."""
        named = {_read_ref(ref) for ref in self._root.glob("refs/**/*")}
        folders = [folder for folder in self._root.glob("snapshots/*") if COMMIT.fullmatch(folder.name)]
        folders.sort(key=lambda folder: folder.stat().st_mtime, reverse=True)
        return [folder.name for folder in folders if folder.name not in named]

    def listing(self, commit: str) -> frozenset[str] | None:
        """Every file of the commit, if that is on record in a version that is understood."""
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            ours = msgspec.json.decode(self._listing_file(commit).read_bytes(), type=_Listing)
            if ours.version == _LISTING_VERSION:
                return frozenset(ours.files)
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            tree = msgspec.json.decode((self._root / "trees" / f"{commit}.json").read_bytes(), type=_Tree)
            if tree.format_version == _TREE_VERSION:
                return frozenset(tree.files)
        return None

    def set_listing(self, commit: str, files: frozenset[str]) -> None:
        _replace(self._listing_file(commit), msgspec.json.encode(_Listing(_LISTING_VERSION, sorted(files))))

    def remove_abandoned_downloads(self) -> None:
        """Delete each BLOB.RANDOM.incomplete that a stopped process left. The library never resumes or removes one."""
        for file in self._root.glob("blobs/*.*.incomplete"):
            lock = self._root.parent / ".locks" / self._root.name / f"{file.name.partition('.')[0]}.lock"
            with contextlib.suppress(OSError), lock.open("a") as held:
                fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)  # fails while another process fetches that blob
                file.unlink()

    def _listing_file(self, commit: str) -> Path:
        return self._root / "slotserve" / f"{commit}.json"


def _read_ref(file: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        if COMMIT.fullmatch(commit := file.read_text().strip()):
            return commit
    return None


def _replace(file: Path, content: bytes) -> None:
    """Write a file atomically, since several servers may share the cache."""
    temporary = file.with_name(f"{file.name}.{secrets.token_hex(4)}.tmp")
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        try:
            temporary.write_bytes(content)
            temporary.replace(file)
        finally:
            temporary.unlink(missing_ok=True)
