"""Weights, repacked at load into the panels that the kernels read."""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from .. import host
from ..model import Weight
from .library import Library

FORMATS = (np.dtype(np.float32), np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))  # as `Format` in tile.h

_SLAB_BYTES = 256 * 2**20
_HUGE_PAGE = 2 * 2**20


class Panels(NamedTuple):
    """`Panels` of panels.h."""

    data: NDArray[Any]
    outputs: int
    inputs: int
    format: int


class Packer:
    """Packs matrices end to end on huge pages, so that a pass over them rarely misses the TLB."""

    def __init__(self, library: Library, dtype: np.dtype[Any] | None) -> None:
        """With no `dtype`, weights keep the one they are stored in."""
        self._library, self._dtype = library, dtype
        self._free = np.zeros(0, np.uint8)

    def pack(self, weight: Weight) -> Panels:
        weight = np.ascontiguousarray(weight, self._dtype)
        outputs, inputs = weight.shape
        size = padded(outputs, self._library.panel_group) * padded(inputs, self._library.chunk) * weight.itemsize
        panels = Panels(self._reserve(size), outputs, inputs, FORMATS.index(weight.dtype))
        self._library.call("pack_weights", weight, panels)
        return panels

    def _reserve(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._free):
            slab = host.untouched((max(size, _SLAB_BYTES) + _HUGE_PAGE,), np.uint8, huge_pages=True)
            self._free = slab[-slab.ctypes.data % _HUGE_PAGE :]
        reserved, self._free = self._free[:size], self._free[size:]
        return reserved


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
