"""Reads a file's tensors where they lie in the page cache, with no copy."""

import mmap
import weakref
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..errors import CheckpointError


class MappedFile:
    """Mapped pages count as the process's memory, so each part is held only while an array refers to it."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def view(self, name: str, position: int, size: int) -> NDArray[np.uint8]:
        """Read-only bytes of the tensor `name`. They change if the file does, so copy whatever is to be kept."""
        try:
            mapping = self._mapping
            if position + size > min(len(mapping), mapping.size()):
                raise CheckpointError(f"{self.path}: tensor {name} was cut short while it was read")
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{self.path}: tensor {name} cannot be read: {error}") from None
        data = np.frombuffer(mapping, np.uint8, size, position)  # every view of it keeps this array alive
        if size:
            before = position % mmap.PAGESIZE
            weakref.finalize(data, mapping.madvise, mmap.MADV_DONTNEED, position - before, before + size)
        return data

    @cached_property
    def _mapping(self) -> mmap.mmap:
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
