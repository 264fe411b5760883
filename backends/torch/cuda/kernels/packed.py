"""Products with packed weights. `_weights` decodes a tile of any format, and is compiled for the one at hand.

The weights are the left side of each `tl.dot`, which tensor cores take from registers, so they are never written out.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .fp8 import from_e4m3

# What stored numbers stand for. They are integers since Triton 3.6 cannot pass on a tuple that holds a string.
PLAIN, SIGNED, E2M1, E4M3, E8M0, LEVELS = map(tl.constexpr, range(6))
_TWO_TO_23 = tl.constexpr(8388608.0)


class Runs(NamedTuple):
    numbers: Any  # [runs, outputs], or None where the format has none
    length: tl.constexpr  # 0 for the whole row
    coding: tl.constexpr


class Scales(NamedTuple):
    fine: Runs
    coarse: Runs
    divide: tl.constexpr


class Matrix(NamedTuple):
    """A `PackedMatrix`, as the kernels take it. The rows of a layer's experts follow each other in one."""

    outputs: int
    inputs: int
    codes: Any
    code_bytes: int  # in a row
    high_bits: Any
    high_bytes: int
    scales: Scales
    zeros: Runs
    offsets: Scales
    bits: tl.constexpr
    coding: tl.constexpr
    zero: tl.constexpr  # of integers: the unsigned code that stands for 0
    levels: tuple[tl.constexpr, ...]  # of `LEVELS`: the table's 16 signed bytes, in four words
    span: tl.constexpr  # a power of two: so many inputs, from any multiple of it, lie in one group


@triton.jit
def _runs(runs, matrix, rows, real, inputs):
    """`[rows, inputs]` in float32, or `[rows, 1]`."""
    places = rows[:, None]
    if runs.length > 0:
        places = places + (inputs // runs.length).to(tl.int64)[None, :] * matrix.outputs
    values = tl.load(runs.numbers + places, mask=real[:, None])
    if runs.coding == E4M3:
        values = from_e4m3(values)
    elif runs.coding == E8M0:
        values = tl.maximum(values.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return values.to(tl.float32)


@triton.jit
def _scales(scales, matrix, rows, real, inputs):
    values = _runs(scales.fine, matrix, rows, real, inputs)
    if scales.coarse.numbers is not None:
        coarse = _runs(scales.coarse, matrix, rows, real, inputs)
        values = values * (1.0 / coarse if scales.divide else coarse)
    return values


@triton.jit
def _unpack(packed, row_bytes, rows, real, index, chunk: tl.constexpr, bits: tl.constexpr):
    """`[rows, chunk]` values of 1, 2, 4 or 8 bits."""
    places = index * (chunk * bits // 8) + tl.arange(0, chunk * bits // 8)
    wanted = real[:, None] & (places < row_bytes)[None, :]
    values = tl.load(packed + rows[:, None] * row_bytes + places[None, :], mask=wanted, other=0.0)
    if bits <= 4:
        values = values.to(tl.int32)  # or the compiler would keep packing them into words again
        values = tl.interleave(values & 15, values >> 4)
    if bits <= 2:
        values = tl.interleave(values & 3, values >> 2)
    if bits == 1:
        values = tl.interleave(values & 1, values >> 1)
    return values


@triton.jit
def _weights(matrix, rows, real, index, chunk: tl.constexpr):
    """The chunk of that `index`, in float32, by the steps of `Quantized.dense`. Past the last input it is finite."""
    codes = _unpack(matrix.codes, matrix.code_bytes, rows, real, index, chunk, 8 if matrix.bits == 8 else 4)
    if matrix.high_bits is not None:
        codes |= _unpack(matrix.high_bits, matrix.high_bytes, rows, real, index, chunk, matrix.bits - 4) << 4
    span: tl.constexpr = matrix.span if matrix.span < chunk else chunk
    codes = tl.reshape(codes, [rows.shape[0], chunk // span, span])
    inputs = tl.minimum(index * chunk + tl.arange(0, chunk // span) * span, matrix.inputs - 1)

    zero = 0.0
    if matrix.zeros.numbers is not None:
        zero = _runs(matrix.zeros, matrix, rows, real, inputs)[:, :, None]
    if matrix.coding == PLAIN or matrix.coding == SIGNED:
        # As the last bits of 2**23, since converting an integer is several times slower than adding.
        bits = codes.to(tl.int32) ^ (0x4B000000 + (matrix.zero if matrix.coding == SIGNED else 0))
        values = bits.to(tl.float32, bitcast=True) - (zero + (_TWO_TO_23 + matrix.zero))
    else:
        if matrix.coding == E4M3:
            values = from_e4m3(codes)
        elif matrix.coding == E2M1:
            # The product puts the code at float32's sign, and at its exponent's last bits, whose bias is 126 more.
            values = ((codes * 0x10400000) & ~0x7E3FFFFF).to(tl.float32, bitcast=True) * 2.0**126
        else:
            low = tl.where((codes & 4) == 0, matrix.levels[0], matrix.levels[1])
            high = tl.where((codes & 4) == 0, matrix.levels[2], matrix.levels[3])
            values = (tl.where(codes < 8, low, high) >> ((codes & 3) * 8)).to(tl.int8).to(tl.float32)
        if matrix.zeros.numbers is not None:
            values -= zero

    values *= _scales(matrix.scales, matrix, rows, real, inputs)[:, :, None]
    if matrix.offsets.fine.numbers is not None:
        values += _scales(matrix.offsets, matrix, rows, real, inputs)[:, :, None]
    return tl.reshape(values, [rows.shape[0], chunk])


@triton.jit(do_not_specialize=["chosen", "first", "count"])
def widen(output, matrix, chosen, first, count, tile_rows: tl.constexpr, chunk: tl.constexpr):
    """Writes `count` rows of weights: those from `first` on, or the `chosen` ones."""
    places = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)
    real, index = places < count, tl.program_id(1)
    rows = first + places if chosen is None else tl.load(chosen + places, mask=real, other=0).to(tl.int64)
    weights = _weights(matrix, rows, real, index, chunk).to(output.dtype.element_ty)
    columns = index * chunk + tl.arange(0, chunk)
    wanted = real[:, None] & (columns < matrix.inputs)[None, :]
    tl.store(output + places[:, None] * matrix.inputs + columns[None, :], weights, mask=wanted)


@triton.jit(do_not_specialize=["pairs", "pairs_per_input", "splits"])
def multiply_packed(
    output,  # [pairs, width]
    parts,  # [splits, pairs, width] in float32, written instead of `output` if there are several splits
    inputs,  # [pairs / pairs_per_input, matrix.inputs]
    input_scales,  # None, or what `round_activations` gave with E4M3 `inputs`
    matrix,
    bias,
    order,  # None for a linear layer, whose pairs are just tokens. Else this and `tiles` are from `group_pairs`
    tiles,
    pairs,
    pairs_per_input,
    width,  # the outputs of one expert
    splits,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    chunk: tl.constexpr,
):
    """The grid is that of the experts' `multiply`, with each run of columns once for each split of the inputs."""
    tile, places = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, tile_rows)
    count = pairs - tile * tile_rows if order is None else tl.load(tiles + tile * 3 + 2)
    if count <= 0:
        return
    split = tl.program_id(1) % splits
    columns = tl.program_id(1) // splits * tile_columns + tl.arange(0, tile_columns)
    rows, real, used = columns.to(tl.int64), columns < width, places < count
    if order is None:
        pair = (tile * tile_rows + places).to(tl.int64)
        source = pair
    else:
        pair = tl.load(order + tl.load(tiles + tile * 3 + 1) + places, mask=used, other=0).to(tl.int64)
        source = pair // pairs_per_input
        rows += tl.load(tiles + tile * 3).to(tl.int64) * width

    chunks = tl.cdiv(matrix.inputs, chunk)
    total = tl.full([tile_columns, tile_rows], 0.0, tl.float32)
    for index in range(split * chunks // splits, (split + 1) * chunks // splits):
        start = index * chunk
        features = start + tl.arange(0, chunk)
        wanted = (features < matrix.inputs)[:, None] & used[None, :]
        right = tl.load(inputs + source[None, :] * matrix.inputs + features[:, None], mask=wanted, other=0.0)
        if input_scales is None:
            left = _weights(matrix, rows, real, index, chunk).to(right.dtype)
            total = tl.dot(left, right, total, input_precision="ieee")
        else:
            # Each chunk is summed by itself. That applies its scales, and keeps the error of FP8's short sums small.
            left = _unpack(matrix.codes, matrix.code_bytes, rows, real, index, chunk, 8)
            scale = _scales(matrix.scales, matrix, rows, real, start + tl.arange(0, 1))
            total += tl.dot(left, right) * scale

    if input_scales is not None:
        total *= tl.load(input_scales + source, mask=used, other=0.0)[None, :]
    if bias is not None:
        total += tl.load(bias + rows, mask=columns < tl.where(split == 0, width, 0), other=0.0).to(tl.float32)[:, None]
    targets, wanted = pair[None, :] * width + columns[:, None], real[:, None] & used[None, :]
    if splits == 1:
        tl.store(output + targets, total.to(output.dtype.element_ty), mask=wanted)
    else:
        tl.store(parts + split.to(tl.int64) * pairs * width + targets, total, mask=wanted)


@triton.jit(do_not_specialize=["size", "splits"])
def add_parts(output, parts, size, splits, most_splits: tl.constexpr, tile_width: tl.constexpr):
    """In a fixed order, which atomic sums would not have."""
    places = tl.program_id(0).to(tl.int64) * tile_width + tl.arange(0, tile_width)
    total = tl.full([tile_width], 0.0, tl.float32)
    for split in tl.static_range(most_splits):
        total += tl.load(parts + split * size + places, mask=places < tl.where(split < splits, size, 0), other=0.0)
    tl.store(output + places, total.to(output.dtype.element_ty), mask=places < size)


@triton.jit(do_not_specialize=["pairs_per_input", "first_held", "end_held"])
def reorder(output, inputs, orders, choices, pairs_per_input, first_held, end_held, width, tile_width: tl.constexpr):
    """Gives each pair its inputs in the order of its expert's columns."""
    pair, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    expert = tl.load(choices + pair)
    if (expert >= first_held) & (expert < end_held):
        features = tl.load(orders + (expert - first_held) * width + columns, mask=columns < width, other=0)
        values = tl.load(inputs + pair // pairs_per_input * width + features)
        tl.store(output + pair * width + columns, values, mask=columns < width)
