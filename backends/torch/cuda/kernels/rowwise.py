"""Kernels that treat each token by itself. Arithmetic is float32, whatever is stored."""

import triton
import triton.language as tl

from .fp8 import to_e4m3


@triton.jit
def _store(places, values, mask):
    """Places that are bytes belong to an FP8 cache."""
    tl.store(places, to_e4m3(values) if places.dtype.element_ty == tl.uint8 else values, mask=mask)


@triton.jit(do_not_specialize=["entries"])
def store_kv(
    key_cache,
    value_cache,  # None where only keys are stored
    keys,
    values,
    entries,
    key_stride,
    value_stride,
    width: tl.constexpr,
    tile_width: tl.constexpr,
):
    """A negative entry marks a padding row, which writes nothing."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    entry = tl.load(entries + token).to(tl.int64)
    real = columns < tl.where(entry >= 0, width, 0)
    places = entry * width + columns
    _store(key_cache + places, tl.load(keys + token * key_stride + columns, mask=real), mask=real)
    if value_cache is not None:
        _store(value_cache + places, tl.load(values + token * value_stride + columns, mask=real), mask=real)


@triton.jit
def _turn(output, source, angles, columns, real, head_size: tl.constexpr, pairs: tl.constexpr):
    features = columns % head_size
    turns, leads = real & (features < 2 * pairs), features < pairs
    own = tl.load(source + columns, mask=real, other=0.0).to(tl.float32)
    partner = tl.load(source + tl.where(leads, columns + pairs, columns - pairs), mask=turns, other=0.0).to(tl.float32)
    cos = tl.load(angles + features % pairs, mask=turns, other=1.0).to(tl.float32)
    sin = tl.load(angles + pairs + features % pairs, mask=turns, other=0.0).to(tl.float32)
    turned = own * cos + tl.where(leads, -partner, partner) * sin
    _store(output + columns, turned.to(source.dtype.element_ty), mask=real)


@triton.jit(do_not_specialize=["positions"])
def rotate(
    new_queries,
    new_keys,
    queries,
    keys,
    table,
    positions,
    query_stride,
    key_stride,
    query_width: tl.constexpr,
    key_width: tl.constexpr,
    head_size: tl.constexpr,
    pairs: tl.constexpr,
    tile_width: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    angles = table + tl.load(positions + token).to(tl.int64) * (2 * pairs)
    query, key = queries + token * query_stride, keys + token * key_stride
    _turn(new_queries + token * query_width, query, angles, columns, columns < query_width, head_size, pairs)
    _turn(new_keys + token * key_width, key, angles, columns, columns < key_width, head_size, pairs)


@triton.jit(do_not_specialize=["positions", "entries"])
def rotate_and_store(
    new_queries,
    key_cache,
    value_cache,
    queries,
    keys,
    values,
    table,
    positions,
    entries,
    query_stride,
    key_stride,
    value_stride,
    query_width: tl.constexpr,
    key_width: tl.constexpr,
    head_size: tl.constexpr,
    pairs: tl.constexpr,
    tile_width: tl.constexpr,
):
    """`rotate` and `store_kv` in one launch."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    angles = table + tl.load(positions + token).to(tl.int64) * (2 * pairs)
    query, key = queries + token * query_stride, keys + token * key_stride
    _turn(new_queries + token * query_width, query, angles, columns, columns < query_width, head_size, pairs)

    entry = tl.load(entries + token).to(tl.int64)
    stored = columns < tl.where(entry >= 0, key_width, 0)
    _turn(key_cache + entry * key_width, key, angles, columns, stored, head_size, pairs)
    value = tl.load(values + token * value_stride + columns, mask=stored)
    _store(value_cache + entry * key_width + columns, value, mask=stored)


@triton.jit
def add_norm(normed, total, left, right, weight, eps, width: tl.constexpr, padded_width: tl.constexpr):
    """The norm is of the sum as it is stored, so that it is the same as that of a separate `add`."""
    columns = tl.arange(0, padded_width)
    places, real = tl.program_id(0).to(tl.int64) * width + columns, columns < width
    summed = tl.load(left + places, mask=real, other=0.0).to(tl.float32)
    summed += tl.load(right + places, mask=real, other=0.0).to(tl.float32)
    rounded = summed.to(total.dtype.element_ty)
    tl.store(total + places, rounded, mask=real)
    row = rounded.to(tl.float32)
    scale = tl.load(weight + columns, mask=real, other=0.0).to(tl.float32)
    result = row / tl.sqrt(tl.sum(row * row, axis=0) / width + eps) * scale
    tl.store(normed + places, result.to(normed.dtype.element_ty), mask=real)


@triton.jit
def activate(x, activation: tl.constexpr):
    if activation == "gelu":
        result = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif activation == "sigmoid":
        result = 1.0 / (1.0 + tl.exp(-x))
    elif activation == "tanh":
        result = 2.0 / (1.0 + tl.exp(-2.0 * x)) - 1.0
    else:
        # Both of the others are x * sigmoid(f(x)). The factor is 2 * sqrt(2 / pi).
        logit = x if activation == "silu" else 1.5957691216057308 * (x + 0.044715 * x * x * x)
        result = x / (1.0 + tl.exp(-logit))
    return result


@triton.jit
def gate(output, gate_up, stride, width, activation: tl.constexpr, tile_width: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    real = columns < width
    opening = tl.load(gate_up + token * stride + columns, mask=real, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * stride + width + columns, mask=real, other=0.0).to(tl.float32)
    gated = activate(opening, activation) * up
    tl.store(output + token * width + columns, gated.to(output.dtype.element_ty), mask=real)
