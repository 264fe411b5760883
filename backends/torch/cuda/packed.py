"""Products with packed weights through the Triton kernels: chooses tile sizes, and launches."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from triton import next_power_of_2
from triton.language import constexpr

from ...checkpoint.quantized import E2M1, E4M3, Quantized, integers
from ...checkpoint.quantized.form import Floats
from ..packed import PackedMatrix, PackedProduct, PackedRuns, PackedScales, side_by_side
from .experts import BAND
from .kernels import fp8, packed


class Tiling(NamedTuple):
    """How `multiply_packed` is compiled. Each fits the 99 KiB of shared memory that the smaller GPUs give a program."""

    rows: int  # tokens
    columns: int  # outputs
    chunk: int  # inputs
    warps: int
    stages: int
    programs: int  # that a multiprocessor can hold at once


_TILINGS_BY_ITEM_SIZE = {  # of the activations
    1: (Tiling(16, 64, 128, 4, 4, 4), Tiling(64, 64, 128, 4, 4, 2), Tiling(128, 128, 128, 8, 3, 1)),
    2: (Tiling(16, 64, 128, 4, 4, 4), Tiling(64, 64, 64, 4, 3, 3), Tiling(128, 128, 64, 8, 3, 1)),
    4: (Tiling(16, 32, 32, 4, 2, 4),),
}
# Each tile of tokens decodes the weights again. Beyond this many, writing them out once for cuBLAS should cost less.
_MOST_FUSED_TOKENS = 256
_WIDENED_AT_ONCE = 2**27  # weights
_LONGEST_SPAN = 128
_MOST_SPLITS = 8
_LEAST_SPLIT = 512  # inputs
_WIDEN_ROWS = 32
_ADD_WIDTH = 256
_BYTE_CODINGS = {"float8_e4m3fn": packed.E4M3, "float8_e8m0fnu": packed.E8M0}


class Coding(NamedTuple):
    """A table as arithmetic, which is faster than looking it up. The fields are those of the kernels' `Matrix`."""

    coding: constexpr
    zero: int = 0
    levels: tuple[int, ...] = ()

    @classmethod
    def of(cls, table: Floats) -> "Coding":
        bits, zero = len(table).bit_length() - 1, -round(float(table[0]))
        known = [
            (cls(packed.PLAIN, zero), integers(bits, zero)),
            (cls(packed.SIGNED, 2 ** (bits - 1)), integers(bits, None)),
            (cls(packed.E2M1), E2M1),
            (cls(packed.E4M3), E4M3),
        ]
        for coding, its_table in known:
            if np.array_equal(table, its_table, equal_nan=True):
                return coding
        if bits == 4 and np.array_equal(table, levels := table.astype(np.int8)):
            return cls(packed.LEVELS, levels=tuple(levels.view(np.int32).tolist()))
        raise ValueError("no kernel reads this table of codes")


class Grouped(NamedTuple):
    """Pairs of a token and an expert, as `group_pairs` has sorted them into tiles."""

    order: Tensor
    tiles: Tensor
    tile_rows: int
    experts: int


class TritonProduct(NamedTuple):
    """A `PackedProduct` through the kernels."""

    matrix: PackedMatrix
    bias: Tensor | None
    dtype: torch.dtype
    fp8: bool
    coding: Coding
    processors: int  # the GPU's multiprocessors

    def __call__(self, tensor: Tensor) -> Tensor:
        tensor, bias = self.matrix.in_order(tensor), self.bias
        if self.fp8 or len(tensor) <= _MOST_FUSED_TOKENS:
            return self.multiply(tensor)
        results = [
            functional.linear(tensor, self._widen(None, rows), None if bias is None else bias[rows])
            for rows in self.matrix.pieces(_WIDENED_AT_ONCE)
        ]
        return side_by_side(results)

    def rows(self, chosen: Tensor) -> Tensor:
        return self._widen(chosen.int(), slice(0, len(chosen)))

    def tiling(self, rows: int) -> Tiling:
        *smaller, largest = tilings(self)
        return next((each for each in smaller if rows <= each.rows), largest)

    def multiply(self, inputs: Tensor, grouped: Grouped | None = None) -> Tensor:
        """Gives a row for each token or, if they are `grouped`, for each pair. `inputs` has one for either."""
        if grouped:
            pairs, width = len(grouped.order), self.matrix.outputs // grouped.experts
            tiling, tiles = self.tiling(grouped.tile_rows), len(grouped.tiles)
        else:
            pairs, width, tiling = len(inputs), self.matrix.outputs, self.tiling(len(inputs))
            tiles = math.ceil(pairs / tiling.rows)
        columns, band = math.ceil(width / tiling.columns), min(tiles, BAND)
        # Few tiles would leave too few reads in flight to fill the memory's bandwidth, so the inputs are split.
        wanted = tiling.programs * self.processors // (tiles * columns)
        splits = max(min(wanted, self.matrix.inputs // _LEAST_SPLIT, _MOST_SPLITS), 1)
        output = inputs.new_empty(pairs, width)
        parts = inputs.new_empty(splits * pairs * width if splits > 1 else 1, dtype=torch.float32)
        matrix, inputs, input_scales = _argument(self.matrix, self.coding), inputs.contiguous(), None
        if self.fp8:
            inputs, input_scales = _round_activations(inputs)
            matrix = matrix._replace(codes=matrix.codes.view(torch.float8_e4m3fn))
        packed.multiply_packed[band, columns * splits, math.ceil(tiles / band)](
            output,
            parts,
            inputs,
            input_scales,
            matrix,
            self.bias,
            grouped and grouped.order,
            grouped and grouped.tiles,
            pairs,
            pairs // len(inputs),
            width,
            splits,
            tile_rows=tiling.rows,
            tile_columns=tiling.columns,
            chunk=tiling.chunk,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        if splits > 1:
            size = output.numel()
            packed.add_parts[(math.ceil(size / _ADD_WIDTH),)](output, parts, size, splits, _MOST_SPLITS, _ADD_WIDTH)
        return output

    def _widen(self, chosen: Tensor | None, rows: slice) -> Tensor:
        count, inputs = rows.stop - rows.start, self.matrix.inputs
        output = self.matrix.codes.new_empty((count, inputs), dtype=self.dtype)
        packed.widen[math.ceil(count / _WIDEN_ROWS), math.ceil(inputs / _LONGEST_SPAN)](
            output,
            _argument(self.matrix, self.coding),
            chosen,
            rows.start,
            count,
            tile_rows=_WIDEN_ROWS,
            chunk=_LONGEST_SPAN,
        )
        return output


def tilings(product: PackedProduct | TritonProduct) -> tuple[Tiling, ...]:
    return _TILINGS_BY_ITEM_SIZE[1 if product.fp8 else product.dtype.itemsize]


def trial_tokens(product: PackedProduct) -> list[int]:
    """Numbers that come to each tiling, and to widening."""
    return [1, *(tiling.rows + 1 for tiling in tilings(product)[:-1]), _MOST_FUSED_TOKENS + 1]


def suits_fp8_products(matrix: Quantized) -> bool:
    """E4M3 with a scale for the matrix, each row or each block, and so only one for a chunk of inputs."""
    is_coarse = matrix.group_size >= matrix.inputs or matrix.group_size % _LONGEST_SPAN == 0
    is_plain = matrix.offsets is None and matrix.zeros is None
    return is_coarse and is_plain and np.array_equal(matrix.table, E4M3, equal_nan=True)


def _argument(matrix: PackedMatrix, coding: Coding) -> packed.Matrix:
    return packed.Matrix(
        outputs=matrix.outputs,
        inputs=matrix.inputs,
        codes=matrix.codes,
        code_bytes=matrix.codes.shape[1],
        high_bits=matrix.high_bits,
        high_bytes=0 if matrix.high_bits is None else matrix.high_bits.shape[1],
        scales=_scales(matrix.scales),
        zeros=_runs(matrix.zeros),
        offsets=_scales(matrix.offsets),
        bits=constexpr(matrix.bits),
        coding=coding.coding,
        zero=constexpr(coding.zero),
        levels=tuple(map(constexpr, coding.levels or (0,))),
        span=constexpr(math.gcd(_length(matrix.scales.fine), _LONGEST_SPAN)),
    )


def _round_activations(inputs: Tensor) -> tuple[Tensor, Tensor]:
    tokens, width = inputs.shape
    codes, scales = inputs.new_empty(inputs.shape, dtype=torch.uint8), inputs.new_empty(tokens, dtype=torch.float32)
    padded_width = next_power_of_2(width)
    warps = 4 if padded_width <= 2048 else 16
    fp8.round_activations[(tokens,)](codes, scales, inputs, width, padded_width, num_warps=warps)
    return codes.view(torch.float8_e4m3fn), scales


def _length(runs: PackedRuns) -> int:
    return runs.length if len(runs.values) > 1 else 0


def _runs(runs: PackedRuns | None) -> packed.Runs:
    if runs is None:
        return packed.Runs(None, constexpr(0), packed.PLAIN)
    return packed.Runs(runs.values, constexpr(_length(runs)), _BYTE_CODINGS.get(runs.dtype, packed.PLAIN))


def _scales(scales: PackedScales | None) -> packed.Scales:
    fine, coarse, divide = scales or (None, None, False)
    return packed.Scales(_runs(fine), _runs(coarse), constexpr(divide))
