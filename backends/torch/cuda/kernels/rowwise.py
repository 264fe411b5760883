"""Kernels that treat each token by itself. Arithmetic is float32, whatever is stored."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["entries"])
def store_kv(
    key_cache,
    value_cache,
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
    tl.store(key_cache + places, tl.load(keys + token * key_stride + columns, mask=real), mask=real)
    tl.store(value_cache + places, tl.load(values + token * value_stride + columns, mask=real), mask=real)


@triton.jit
def _turn(output, source, angles, columns, width: tl.constexpr, head_size: tl.constexpr, pairs: tl.constexpr):
    real = columns < width
    features = columns % head_size
    turns, leads = real & (features < 2 * pairs), features < pairs
    own = tl.load(source + columns, mask=real, other=0.0).to(tl.float32)
    partner = tl.load(source + tl.where(leads, columns + pairs, columns - pairs), mask=turns, other=0.0).to(tl.float32)
    cos = tl.load(angles + features % pairs, mask=turns, other=1.0).to(tl.float32)
    sin = tl.load(angles + pairs + features % pairs, mask=turns, other=0.0).to(tl.float32)
    turned = own * cos + tl.where(leads, -partner, partner) * sin
    tl.store(output + columns, turned.to(output.dtype.element_ty), mask=real)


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
    _turn(new_queries + token * query_width, query, angles, columns, query_width, head_size, pairs)
    _turn(new_keys + token * key_width, key, angles, columns, key_width, head_size, pairs)


@triton.jit
def gate(output, gate_up, stride, width, gelu: tl.constexpr, tile_width: tl.constexpr):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    real = columns < width
    opening = tl.load(gate_up + token * stride + columns, mask=real, other=0.0).to(tl.float32)
    up = tl.load(gate_up + token * stride + width + columns, mask=real, other=0.0).to(tl.float32)
    # Both activations are x * sigmoid(f(x)). The factor is 2 * sqrt(2 / pi).
    logit = 1.5957691216057308 * (opening + 0.044715 * opening * opening * opening) if gelu else opening
    gated = opening / (1.0 + tl.exp(-logit)) * up
    tl.store(output + token * width + columns, gated.to(output.dtype.element_ty), mask=real)
