"""The memory of the KV cache."""

import numpy as np
from numpy.typing import NDArray

from ..machine import host


class CacheMemory:
    """A cache group's blocks, each with all its layers side by side.

    Blocks are first used in order, so the cache grows at one place, and can take huge pages without leaving one partly
    empty for each layer.
    """

    def __init__(self) -> None:
        self._block_bytes = 0
        self._pages = np.zeros((0, 0), np.uint8)

    def reserve(self, size: int) -> slice:
        """The columns of `pages` that one more layer is to use."""
        self._block_bytes += size
        return slice(self._block_bytes - size, self._block_bytes)

    def pages(self, blocks: int) -> NDArray[np.uint8]:
        if self._pages.shape != (blocks, self._block_bytes):
            self._pages = host.untouched((blocks, self._block_bytes), np.uint8, huge_pages=True)
        return self._pages
