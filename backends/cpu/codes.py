"""Quantized matrices, rearranged at load as the kernels read them. They stay packed."""

import enum
from collections.abc import Sequence
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ..checkpoint.quantized import E4M3, IQ4, Quantized, Runs, Scales, integers
from ..model import Weight
from .library import Library
from .panels import Packer, Rows, padded, rows_of

GROUP = 32  # of bytes.h
_INT4_UNIT = 1 / 16  # so that the scales of small weights stay within float16's range
_CACHE_LINE = 64
_STAGGER = 9 * _CACHE_LINE  # between planes, which would otherwise compete for the same few sets of the cache
_RUN_TYPES = [np.dtype(each) for each in (np.float32, np.float16, ml_dtypes.bfloat16, np.int8, np.uint8)]  # `RunType`
# The narrowest of those that holds each other type exactly.
_HELD_AS = {"float8_e4m3fn": np.float16, "float8_e8m0fnu": ml_dtypes.bfloat16}


class Coding(enum.IntEnum):
    """`Coding` of codes.h."""

    BITS4 = 0
    BITS5 = 1
    BITS6 = 2
    BITS8 = 3
    TABLE4 = 4
    E4M3 = 5


class PanelRuns(NamedTuple):
    """`Runs` of codes.h."""

    data: NDArray[Any] | None = None
    type: int = 0
    length: int = 0
    panel_bytes: int = 0


class Codes(NamedTuple):
    """`Codes` of codes.h."""

    planes: NDArray[np.uint8]
    plane_bytes: int
    outputs: int
    inputs: int
    coding: Coding
    span: int
    zero: int
    unit: float
    table: NDArray[np.uint8] | None
    scales: PanelRuns
    coarse_scales: PanelRuns = PanelRuns()
    zeros: PanelRuns = PanelRuns()
    offsets: PanelRuns = PanelRuns()
    coarse_offsets: PanelRuns = PanelRuns()
    order: NDArray[np.int32] | None = None


class _Levels(NamedTuple):
    """A matrix's table as the kernels see it: a code stands for `(level - zero) * unit`."""

    coding: Coding
    zero: int = 0
    unit: float = 1.0
    table: NDArray[np.uint8] | None = None  # each code's level
    flip: int = 0  # the bits that differ between a code and its level


class CodesPacker:
    def __init__(self, library: Library, packer: Packer) -> None:
        self._library = library
        self._packer = packer

    def pack(self, *pieces: Quantized) -> Codes | None:
        """The rows of `pieces`, which have one layout. All but the last must be whole panels.

        None if no kernel takes their table, or their groups are no multiple of 16.
        """
        if pieces[0].zeros and len(pieces) > 1:  # how these are held depends on all of them
            pieces = (Quantized.concatenate(pieces),)
        matrix = pieces[0]
        outputs, inputs = sum(piece.shape[0] for piece in pieces), matrix.inputs
        table = matrix.table
        zeros = matrix.zeros
        if zeros and zeros.values.min() == zeros.values.max():  # as symmetric GPTQ stores them
            table = table - np.float32(zeros.values[0, 0])
            zeros = None
        levels = _levels(table)
        group_size = GROUP if matrix.group_size >= inputs else matrix.group_size
        if levels is None or group_size % 16 or (zeros and levels.unit != 1):
            return None
        if levels.coding is Coding.E4M3 and (zeros or matrix.offsets):
            return None
        codes = Codes(
            *self._planes(outputs, inputs, matrix.bits),
            outputs,
            inputs,
            levels.coding,
            16 if group_size % GROUP else GROUP,
            levels.zero,
            levels.unit,
            levels.table,
            *self._both_levels([piece.scales for piece in pieces], inputs),
            self._runs([_narrowed(zeros)] if zeros else [], inputs),
            *self._both_levels([piece.offsets for piece in pieces if piece.offsets], inputs),
            None if matrix.input_order is None else np.array(matrix.input_order, np.int32),
        )
        low_run, high_run = matrix.interleaving or (0, 0)
        for piece, first_panel in zip(pieces, self._packer.first_panels(pieces), strict=True):
            low, high = _bit_rows(piece.codes, inputs, low_run), _bit_rows(piece.high_bits, inputs, high_run)
            self._library.call("pack_codes", low, high, first_panel, levels.flip, codes)
        return codes

    def quantize_int4(self, *pieces: Weight) -> Codes:
        outputs, inputs = sum(map(len, pieces)), pieces[0].shape[1]
        scales = self._empty_runs(outputs, inputs, GROUP, np.dtype(np.float16))
        planes, zero = self._planes(outputs, inputs, 4), -int(IQ4[0])
        table = (IQ4 + zero).astype(np.uint8)
        codes = Codes(*planes, outputs, inputs, Coding.TABLE4, GROUP, zero, _INT4_UNIT, table, scales)
        self._packer.fill("quantize_int4", pieces, codes)
        return codes

    def _planes(self, outputs: int, inputs: int, bits: int) -> tuple[NDArray[np.uint8], int]:
        plane_bytes = padded(padded(outputs, self._library.panel) * padded(inputs, GROUP) // 8, _CACHE_LINE) + _STAGGER
        return self._packer.reserve(bits * plane_bytes), plane_bytes

    def _both_levels(self, pieces: Sequence[Scales], inputs: int) -> tuple[PanelRuns, PanelRuns]:
        coarse = [scales.coarse for scales in pieces if scales.coarse]
        if coarse and pieces[0].divide:
            coarse = [Runs(1 / runs.values.astype(np.float32), runs.length) for runs in coarse]
        return self._runs([scales.fine for scales in pieces], inputs), self._runs(coarse, inputs)

    def _runs(self, pieces: Sequence[Runs], inputs: int) -> PanelRuns:
        if not pieces:
            return PanelRuns()
        arrays = [runs.values for runs in pieces]
        dtype = arrays[0].dtype
        if dtype not in _RUN_TYPES:
            dtype = np.dtype(_HELD_AS.get(dtype.name, np.float32))
            arrays = [values.astype(np.float32).astype(dtype) for values in arrays]
        length = padded(inputs, GROUP) if arrays[0].shape[1] == 1 else pieces[0].length
        packed = self._empty_runs(sum(map(len, arrays)), inputs, length, dtype)
        for values, first_panel in zip(arrays, self._packer.first_panels(arrays), strict=True):
            self._library.call("pack_runs", values, values.strides, values.shape, dtype.itemsize, first_panel, packed)
        return packed

    def _empty_runs(self, outputs: int, inputs: int, length: int, dtype: np.dtype[Any]) -> PanelRuns:
        panel = self._library.panel
        panel_bytes = -(-padded(inputs, GROUP) // length) * panel * dtype.itemsize
        size = -(-outputs // panel) * panel_bytes
        data = self._packer.reserve(padded(size, _CACHE_LINE))[:size]
        return PanelRuns(data, _RUN_TYPES.index(dtype), length, panel_bytes)


def _levels(table: NDArray[np.float32]) -> _Levels | None:
    bits = len(table).bit_length() - 1
    zero = -float(table[0])
    if zero.is_integer() and np.array_equal(table, integers(bits, int(zero))):
        return _Levels(Coding[f"BITS{bits}"], int(zero))
    if np.array_equal(table, integers(8, None)):
        return _Levels(Coding.BITS8, 128, flip=128)
    if np.array_equal(table, E4M3, equal_nan=True):
        return _Levels(Coding.E4M3)
    for unit in (1.0, 0.5):
        steps = table / unit
        if bits == 4 and np.array_equal(steps, steps.round()) and np.ptp(steps) < 256:
            return _Levels(Coding.TABLE4, int(-steps.min()), unit, (steps - steps.min()).astype(np.uint8))
    return None


def _narrowed(zeros: Runs) -> Runs:
    """In a byte each, if they fit."""
    narrow = zeros.values.astype(np.int8 if zeros.values.min() < 0 else np.uint8)
    return Runs(narrow, zeros.length) if np.array_equal(narrow, zeros.values) else zeros


def _bit_rows(fields: NDArray[np.uint8] | None, inputs: int, run: int) -> tuple[Rows, int, int, int]:
    """`BitRows` of codes.c."""
    if fields is None:
        return Rows(), 0, 0, 0
    rows = rows_of(fields if fields.ndim == 3 else fields[:, None])
    assert rows.data is not None
    return rows, rows.data.strides[1], padded(inputs, GROUP) // GROUP // rows.data.shape[1], run
