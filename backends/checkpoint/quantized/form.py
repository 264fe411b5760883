"""A quantized matrix, whatever file it came from: `weight = (table[code] - zero) * scale + offset`."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

E2M1: Floats = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
E4M3: Floats = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)
IQ4: Floats = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.float32)

_WIDENED_AT_ONCE = 2**18  # weights, so that the temporaries stay in the processor's cache
_WORDS_AT_ONCE = 2**16  # likewise


class SplitGroupError(ValueError):
    """A cut by columns would part weights that share a scale."""


def integers(bits: int, zero: int | None = 0) -> Floats:
    """The table in which a code stands for `code - zero`, or for its two's complement if `zero` is None."""
    codes = np.arange(2**bits, dtype=np.float32)
    return np.roll(codes - 2 ** (bits - 1), 2 ** (bits - 1)) if zero is None else codes - np.float32(zero)


def pack_bits(values: Bytes, bits: int) -> Bytes:
    """Packs values of 1, 2, 4 or 8 bits along the last axis. A byte fills from its low bits."""
    per_byte = 8 // bits
    packed = values[..., ::per_byte].copy()
    for place in range(1, per_byte):
        column = values[..., place::per_byte]
        packed[..., : column.shape[-1]] |= column << (place * bits)
    return packed


def unpack_bits(packed: Bytes, bits: int) -> Bytes:
    """The inverse of `pack_bits`, with the padding of the last byte."""
    if bits == 8:
        return packed
    per_byte = 8 // bits
    values = np.empty((*packed.shape[:-1], packed.shape[-1] * per_byte), np.uint8)
    for place in range(per_byte):
        values[..., place::per_byte] = (packed >> (place * bits)) & (2**bits - 1)
    return values


def deinterleave(field: Bytes, bits: int, run: int) -> Bytes:
    """Values in the order of `pack_bits`, from ggml's: `run` bytes give their lowest `bits`, then their next, and on.

    A `run` of 0 means that they are in order already. The values for one new byte lie in neighbouring bytes, and a
    product gathers them in the top byte of that word.
    """
    rows = np.ascontiguousarray(field).reshape(len(field), -1)
    if not run:
        return rows
    per_byte = 8 // bits
    word = np.dtype(f"<u{per_byte}")
    mask = word.type(sum((2**bits - 1) << 8 * place for place in range(per_byte)))
    gather = word.type(sum(1 << 8 * (per_byte - 1 - place) + bits * place for place in range(per_byte)))
    words = rows.view(word).reshape(-1, run // per_byte)
    stretch = np.dtype(f"V{words.shape[1]}")  # NumPy copies one of these far faster than its few bytes
    ordered = np.empty((len(words), per_byte), stretch)
    step = _WORDS_AT_ONCE // words.shape[1]
    for first in range(0, len(words), step):
        for place in range(per_byte):
            values = words[first : first + step] >> word.type(bits * place)
            values &= mask
            values *= gather
            values >>= word.type(8 * (per_byte - 1))
            ordered[first : first + step, place] = values.astype(np.uint8).view(stretch)[:, 0]
    return ordered.view(np.uint8).reshape(len(field), -1)


@dataclass(frozen=True, eq=False)
class Runs:
    """A number for each run of `length` inputs in each row. A row's last run may be short."""

    values: NDArray[Any]  # [outputs, runs], in any dtype that converts to float32 exactly, such as E8M0
    length: int

    def spread(self, length: int, inputs: int) -> Floats:
        """In float32, for the shorter runs of `length`."""
        values = self.values.astype(np.float32)
        if values.shape[1] > 1 and length != self.length:
            return values.repeat(self.length // length, axis=1)[:, : math.ceil(inputs / length)]
        return values

    def columns(self, start: int, stop: int) -> "Runs":
        """If the cut starts inside a run, the runs become shorter."""
        if self.values.shape[1] == 1:
            return Runs(self.values, stop - start)
        length = math.gcd(self.length, start)
        return Runs(self.values[:, np.arange(start, stop, length) // self.length], length)


@dataclass(frozen=True, eq=False)
class Scales:
    """A number for each group of inputs, in one level or two: `fine * coarse`, computed in float32."""

    fine: Runs
    coarse: Runs | None = None  # its runs are whole groups, or the whole row
    divide: bool = False  # `fine / coarse` instead

    def values(self, inputs: int) -> Floats:
        """`[outputs, groups]`."""
        fine = self.fine.values.astype(np.float32)
        if self.coarse is None:
            return fine
        coarse = self.coarse.spread(self.fine.length, inputs)
        return fine / coarse if self.divide else fine * coarse

    def map(self, change: Callable[[Runs], Runs]) -> "Scales":
        return Scales(change(self.fine), self.coarse and change(self.coarse), self.divide)


class Int8Activations(NamedTuple):
    """How a W8A8 checkpoint means a matrix's inputs to be rounded: `level = round(input / scale) + zero`."""

    scale: float | None = None  # None if each token takes its own, from its largest input
    zero: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantized:
    """A matrix of `[outputs, inputs]`. Its scales, zeros and offsets all have the same groups.

    Its arrays may be read-only, and need not be contiguous.
    """

    inputs: int
    table: Floats  # what each code stands for: 16, 32, 64 or 256 entries
    codes: Bytes  # [outputs, bytes]: 8-bit codes, or else each code's low four bits, by `pack_bits`
    high_bits: Bytes | None = None  # the one or two further bits of 5-bit and 6-bit codes, by `pack_bits`
    scales: Scales
    zeros: Runs | None = None  # integers
    offsets: Scales | None = None
    input_order: NDArray[np.int32] | None = None  # GPTQ's act-order: column j is for input `input_order[j]`
    activations: Int8Activations | None = None  # a backend may ignore it
    # Only from `Weights.view`: `codes` and `high_bits` are still `[outputs, blocks, bytes]`, with these runs for
    # `deinterleave`.
    interleaving: tuple[int, int] | None = None

    @classmethod
    def from_codes(cls, codes: Bytes, table: Floats, scales: Scales, **others: Any) -> "Quantized":
        """From a byte for each weight."""
        low, high = _planes(codes, len(table).bit_length() - 1)
        return cls(inputs=codes.shape[1], table=table, codes=low, high_bits=high, scales=scales, **others)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.inputs

    @property
    def bits(self) -> int:
        return len(self.table).bit_length() - 1

    @property
    def group_size(self) -> int:
        return self.scales.fine.length

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._arrays())

    @property
    def layout(self) -> Hashable:
        """Equal for matrices whose rows can be joined."""
        levels = [
            scales and (scales.fine.length, scales.coarse and scales.coarse.length, scales.divide)
            for scales in (self.scales, self.offsets)
        ]
        order = None if self.input_order is None else self.input_order.tobytes()
        dtypes = [array.dtype for array in self._arrays()]
        return self.inputs, self.table.tobytes(), *levels, order, self.interleaving, *dtypes

    def detached(self) -> "Quantized":
        """With no `interleaving`, in contiguous arrays that are no views of a file."""
        low_run, high_run = self.interleaving or (0, 0)
        codes = deinterleave(self.codes, 4, low_run)
        high_bits = None if self.high_bits is None else deinterleave(self.high_bits, self.bits - 4, high_run)
        ordered = replace(self, codes=codes, high_bits=high_bits, interleaving=None)
        return ordered._map(lambda array: np.require(array, requirements=["C", "W"]))

    def unpacked(self) -> Bytes:
        """A byte for each weight's code."""
        if self.interleaving:
            return self.detached().unpacked()
        codes = unpack_bits(self.codes, 8 if self.bits == 8 else 4)[:, : self.inputs]
        if self.high_bits is None:
            return codes
        return codes | (unpack_bits(self.high_bits, self.bits - 4)[:, : self.inputs] << np.uint8(4))

    def dense(self) -> Floats:
        """The weights in float32. This is the reference for every kernel that reads them packed."""
        weights = np.empty(self.shape, np.float32)
        columns = slice(None) if self.input_order is None else np.argsort(self.input_order)
        step = max(1, _WIDENED_AT_ONCE // self.inputs)
        for first in range(0, len(weights), step):
            weights[first : first + step] = self.rows(slice(first, first + step))._decode()[:, columns]
        return weights

    def rows(self, index: slice | NDArray[np.integer[Any]]) -> "Quantized":
        return self._map(lambda array: array[index])

    def columns(self, start: int, stop: int) -> "Quantized":
        """Raises `SplitGroupError` unless the cut is at the edges of groups, or each row is one group."""
        if (start, stop) == (0, self.inputs):
            return self
        if self.input_order is not None:
            raise SplitGroupError(f"act-order scatters its groups of {self.group_size} over all its inputs")
        for edge in (start, stop):
            if self.group_size < self.inputs and edge % self.group_size and edge != self.inputs:
                raise SplitGroupError(f"input {edge} lies inside a group of {self.group_size} that share a scale")
        low, high = _planes(self.unpacked()[:, start:stop], self.bits)
        narrowed = self._map_runs(lambda runs: runs.columns(start, stop))
        return replace(narrowed, inputs=stop - start, codes=low, high_bits=high, interleaving=None)

    @staticmethod
    def concatenate(matrices: Sequence["Quantized"]) -> "Quantized":
        """The rows of matrices that have one `layout`. Static activations whose scales differ become dynamic."""
        rules = {matrix.activations for matrix in matrices}
        rule = None if None in rules else rules.pop() if len(rules) == 1 else Int8Activations()
        joined = map(np.concatenate, zip(*(matrix._arrays() for matrix in matrices), strict=True))
        return replace(matrices[0]._map(lambda _: next(joined)), activations=rule)

    def _decode(self) -> Floats:
        size = min(self.group_size, self.inputs)
        codes = self.unpacked()
        if self.inputs % size:
            codes = np.pad(codes, ((0, 0), (0, -self.inputs % size)))
        groups = self.table.take(codes).reshape(len(codes), -1, size)
        if self.zeros is not None:
            groups -= self.zeros.values.astype(np.float32)[..., None]
        groups *= self.scales.values(self.inputs)[..., None]
        if self.offsets is not None:
            groups += self.offsets.values(self.inputs)[..., None]
        return groups.reshape(len(codes), -1)[:, : self.inputs]

    def _map_runs(self, change: Callable[[Runs], Runs]) -> "Quantized":
        return replace(
            self,
            scales=self.scales.map(change),
            zeros=self.zeros and change(self.zeros),
            offsets=self.offsets and self.offsets.map(change),
        )

    def _map(self, change: Callable[[NDArray[Any]], NDArray[Any]]) -> "Quantized":
        """Changes every array that has a row for each output, always in the same order."""
        changed = self._map_runs(lambda runs: Runs(change(runs.values), runs.length))
        high_bits = None if self.high_bits is None else change(self.high_bits)
        return replace(changed, codes=change(self.codes), high_bits=high_bits)

    def _arrays(self) -> list[NDArray[Any]]:
        """In the order of `_map`."""
        arrays = []

        def note(array: NDArray[Any]) -> NDArray[Any]:
            arrays.append(array)
            return array

        self._map(note)
        return arrays


def _planes(codes: Bytes, bits: int) -> tuple[Bytes, Bytes | None]:
    """`Quantized.codes` and `high_bits`."""
    if bits in (4, 8):
        return pack_bits(codes, bits), None
    return pack_bits(codes & np.uint8(15), 4), pack_bits(codes >> np.uint8(4), bits - 4)
