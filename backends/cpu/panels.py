"""Weights, repacked at load into the panels that the kernels read."""

import enum
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.quantized import Quantized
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


class Rows(NamedTuple):
    """`Rows` of source.h."""

    data: NDArray[Any] | None = None
    stride: int = 0
    number: int = 0
    bytes: int = 0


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

    def pack(self, *pieces: Weight) -> Panels:
        """The rows of `pieces`, which have one dtype. All but the last must be whole panels."""
        pieces = tuple(np.asarray(piece, self._dtype) for piece in pieces)
        outputs, inputs = sum(map(len, pieces)), pieces[0].shape[1]
        if self._converted is None:
            return self._as_floats(pieces, self.reserve(self._size(outputs, inputs, pieces[0].itemsize)))
        size = self._size(outputs, inputs, 1) if self._converted is Format.INT8 else self._size(outputs, inputs, 2, 2)
        scales = np.zeros(outputs + self._library.panel, np.float32) if self._converted is Format.INT8 else None
        panels = Panels(self.reserve(size), outputs, inputs, self._converted, scales)
        self.fill("quantize", pieces, panels)
        return panels

    def pack_exactly(self, weight: Weight) -> Panels:
        """Packs with no rounding, into memory of its own that is given back once the panels are dropped."""
        room = np.zeros(self._size(len(weight), weight.shape[1], weight.itemsize) + 64, np.uint8)
        return self._as_floats([weight], room[-room.ctypes.data % 64 :])

    def fill(self, kernel: str, pieces: Sequence[Weight], packed: tuple[Any, ...]) -> None:
        """Calls a kernel that takes `FloatRows` of source.h, for each piece."""
        for piece, first_panel in zip(pieces, self.first_panels(pieces), strict=True):
            self._library.call(kernel, rows_of(piece), _format(piece), first_panel, packed)

    def first_panels(self, pieces: Sequence[Weight | Quantized]) -> list[int]:
        return [0, *accumulate(piece.shape[0] // self._library.panel for piece in pieces[:-1])]

    def _as_floats(self, pieces: Sequence[Weight], room: NDArray[np.uint8]) -> Panels:
        panels = Panels(room, sum(map(len, pieces)), pieces[0].shape[1], _format(pieces[0]))
        self.fill("pack_weights", pieces, panels)
        return panels

    def _size(self, outputs: int, inputs: int, itemsize: int, inputs_per_word: int = 1) -> int:
        return padded(outputs, self._library.panel) * padded(inputs, self._library.chunk * inputs_per_word) * itemsize

    def reserve(self, size: int) -> NDArray[np.uint8]:
        """Zeroed memory that lasts as long as any of its neighbours."""
        if size > len(self._free):
            slab = host.untouched((max(size, _SLAB_BYTES) + _HUGE_PAGE,), np.uint8, huge_pages=True)
            self._free = slab[-slab.ctypes.data % _HUGE_PAGE :]
        reserved, self._free = self._free[:size], self._free[size:]
        return reserved


def padded(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def rows_of(array: NDArray[Any]) -> Rows:
    """The array where it lies, unless the items along its last axis are apart."""
    if array.strides[-1] != array.itemsize or min(array.strides[1:]) < 0:
        array = np.ascontiguousarray(array)
    last_item = sum((size - 1) * stride for size, stride in zip(array.shape[1:], array.strides[1:], strict=True))
    return Rows(array, array.strides[0], len(array), last_item + array.itemsize)


def _format(weight: Weight) -> Format:
    return Format[weight.dtype.name.upper()]
