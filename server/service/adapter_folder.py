"""The folder that a client names as an adapter, held inside --lora-dir."""

import os
import re
from pathlib import Path

from ...backends.checkpoint.adapters import CONFIG, WEIGHTS
from ...sampling import InvalidParameterError

MAX_PATH_CHARACTERS = 4096
MAX_WEIGHTS_BYTES = 8 * 2**30
_MAX_MESSAGE_CHARACTERS = 500  # a message may quote the files


class AdapterFolder:
    """A client's `lora_path`, checked to lie inside the root. All but `without_paths` touch the disk."""

    def __init__(self, root: Path, path: str) -> None:
        if len(path) > MAX_PATH_CHARACTERS:
            raise _refusal(f"lora_path is over the limit of {MAX_PATH_CHARACTERS} characters")
        try:
            self._root = root.resolve()
            self.path = (self._root / path).resolve()
            inside = self.path.is_relative_to(self._root)
        except (ValueError, OSError, RuntimeError):
            inside = False
        if not inside:
            raise _refusal("lora_path must lie inside the server's --lora-dir")
        self._versions = [self._version(name) for name in (CONFIG, WEIGHTS)]

    def check_unchanged(self) -> None:
        """Refuse files that changed while they were read, as their digest may not be that of the loaded weights."""
        if self._versions != [self._version(name) for name in (CONFIG, WEIGHTS)]:
            raise _refusal("the adapter's files changed while they were being loaded")

    def without_paths(self, message: str) -> str:
        """A backend's message as a client may see it, with files by their names alone."""
        message = message.replace(f"{self.path}/", "").replace(str(self.path), "lora_path")
        return re.sub(r"(?<![\w/])/(?:[^\s/]+/)+", "", message[:_MAX_MESSAGE_CHARACTERS])

    def _version(self, name: str) -> tuple[int, ...]:
        """What changes when a file does: its inode, size and time. Refuses a link that leads outside the root."""
        file = self.path / name
        try:
            target = Path(os.path.realpath(file))
            if not (target.is_relative_to(self._root) or self._is_hub_link(file, target)):
                raise _refusal(f"{name}: is a link, and must stay inside the server's --lora-dir")
            status = file.stat()
        except OSError as error:
            raise _refusal(f"{name}: {error.strerror}") from None
        if name == WEIGHTS and status.st_size > MAX_WEIGHTS_BYTES:
            raise _refusal(f"{name}: is over the limit of {MAX_WEIGHTS_BYTES >> 30} GiB")
        return status.st_ino, status.st_size, status.st_mtime_ns

    def _is_hub_link(self, file: Path, target: Path) -> bool:
        """Whether a file links to a blob of its own repository in the Hugging Face cache, or on to a shared one."""
        folders = (self._root, *self._root.parents)
        repository = next((folder for folder in folders if folder.name.startswith("models--")), None)
        if repository is None:
            return False
        first_hop = file.parent / file.readlink()
        if Path(os.path.realpath(first_hop.parent)) != repository / "blobs":
            return False
        return target.parent == repository / "blobs" or target.is_relative_to(repository.parent / "blobs")


def _refusal(message: str) -> InvalidParameterError:
    return InvalidParameterError("lora_path", message)
