"""Weights, repacked at load into the panels that the kernels read."""

import enum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..machine import host
from ..model import Weight
from .library import Library

_SLAB_BYTES = 256 * 2**20
_HUGE_PAGE = 2 * 2**20


class Format(enum.IntEnum):
    """`Format` of tile.h."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    BFLOAT16_PAIRS = 4


class Panels(NamedTuple):
    """`Panels` of panels.h."""

    data: NDArray[Any]
    outputs: int
    inputs: int
    format: Format
    scales: NDArray[np.float32] | None = None


class Packer:
    """Packs matrices end to end on huge pages, so that a pass over them rarely misses the TLB."""

    def __init__(self, library: Library, dtype: np.dtype[Any] | None, converted: Format | None = None) -> None:
        """With no `dtype`, weights keep the one they are stored in. `converted` is a format to round them to."""
        self._library = library
        self._dtype = dtype
        self._converted = converted
        self._free = np.zeros(0, np.uint8)

    @property
    def weight_dtype(self) -> str:
        """What `pack` holds a float32 matrix in."""
        if self._converted is not None:
            return "int8" if self._converted is Format.INT8 else "bfloat16"
        return "float32" if self._dtype is None else self._dtype.name

    def pack(self, weight: Weight) -> Panels:
        weight = np.ascontiguousarray(weight, self._dtype)
        if self._converted is None:
            return self._as_floats(weight, self.reserve(self._size(weight, weight.itemsize)))
        size = self._size(weight, 1) if self._converted is Format.INT8 else self._size(weight, 2, 2)
        scales = np.zeros(len(weight) + self._library.panel, np.float32) if self._converted is Format.INT8 else None
        panels = Panels(self.reserve(size), len(weight), weight.shape[1], self._converted, scales)
        self._library.call("quantize", self.pack_exactly(weight), panels)
        return panels

    def pack_exactly(self, weight: Weight) -> Panels:
        """Packs with no rounding, into memory of its own that is given back once the panels are dropped."""
        weight = np.ascontiguousarray(weight)
        room = np.zeros(self._size(weight, weight.itemsize) + 64, np.uint8)
        return self._as_floats(weight, room[-room.ctypes.data % 64 :])

    def _as_floats(self, weight: Weight, room: NDArray[np.uint8]) -> Panels:
        panels = Panels(room, len(weight), weight.shape[1], Format[weight.dtype.name.upper()])
        self._library.call("pack_weights", weight, panels)
        return panels

    def _size(self, weight: Weight, itemsize: int, inputs_per_word: int = 1) -> int:
        inputs = padded(weight.shape[1], self._library.chunk * inputs_per_word)
        return padded(len(weight), self._library.panel) * inputs * itemsize

    def reserve(self, size: int) -> NDArray[np.uint8]:
        """Zeroed memory that lasts as long as any of its neighbours."""
        if size > len(self._free):
            slab = host.untouched((max(size, _SLAB_BYTES) + _HUGE_PAGE,), np.uint8, huge_pages=True)
            self._free = slab[-slab.ctypes.data % _HUGE_PAGE :]
        reserved, self._free = self._free[:size], self._free[size:]
        return reserved


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
