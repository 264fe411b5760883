"""The convolution and the scans of `model/recurrence.py`, over the rows of a `ChunkTable`.

A scan is the delta rule where it has `strengths`, and else the selective scan. States are laid out as the portable
ones are. A source may be its own target, so the program that reads a part of a state is the one that writes it.
"""

import triton
import triton.language as tl

from ....batch import EMPTY_STATE
from ....model.recurrence import L2_EPS
from ..chunks import COLUMNS

_COLUMNS = tl.constexpr(COLUMNS)
_EMPTY_STATE = tl.constexpr(EMPTY_STATE)
_L2_EPS = tl.constexpr(L2_EPS)
_VARYING = ["table", "steps", "strengths"]


@triton.jit
def _chunk(table, index):
    row = table + index * _COLUMNS
    first, source, target = tl.load(row).to(tl.int64), tl.load(row + 2).to(tl.int64), tl.load(row + 3).to(tl.int64)
    return first, tl.load(row + 1), source, target, tl.load(row + 4)


@triton.jit
def _history(inputs, stride, state, at, wanted, channels: tl.constexpr, held: tl.constexpr):
    """A sequence's inputs `at` those tokens. Negative ones lie before this step, and so in its state."""
    new = tl.load(inputs + at[:, None].to(tl.int64) * stride, mask=wanted & (at >= 0)[:, None], other=0.0)
    return new.to(tl.float32) + tl.load(
        state + (at + held)[:, None] * channels, mask=wanted & (at < 0)[:, None], other=0.0
    )


@triton.jit(do_not_specialize=["table"])
def convolve(
    output,
    inputs,
    stride,
    weight,
    bias,
    states,
    table,
    channels: tl.constexpr,
    held: tl.constexpr,
    padded_held: tl.constexpr,
    silu: tl.constexpr,
    tile_tokens: tl.constexpr,
    tile_width: tl.constexpr,
):
    """A chunk is longer than a state, so only a sequence's first one meets it."""
    first, count, source, target, offset = _chunk(table, tl.program_id(0))
    if count == 0:
        return
    columns = (tl.program_id(1) * tile_width + tl.arange(0, tile_width))[None, :]
    real = columns < channels
    own, state = inputs + first * stride + columns, states + source * (held * channels) + columns
    tokens = offset + tl.arange(0, tile_tokens)
    wanted = (tokens < count)[:, None] & real
    total = tl.zeros((tile_tokens, tile_width), tl.float32) + tl.load(bias + columns, mask=real, other=0.0)
    for tap in tl.static_range(held + 1):
        factors = tl.load(weight + tap * channels + columns, mask=real, other=0.0)
        total += factors * _history(own, stride, state, tokens + (tap - held), wanted, channels, held)
    if silu:
        total *= _sigmoid(total)
    tl.store(output + (first + tokens[:, None]) * channels + columns, total.to(output.dtype.element_ty), mask=wanted)

    if offset == 0 and target != _EMPTY_STATE:
        rows = tl.arange(0, padded_held)
        kept = (rows < held)[:, None] & real
        last = _history(own, stride, state, count - held + rows, kept, channels, held)
        tl.debug_barrier()  # other threads may still have to read what this one overwrites
        tl.store(states + (target * held + rows[:, None]) * channels + columns, last, mask=kept)


@triton.jit
def _sigmoid(x):
    return 1.0 / (1.0 + tl.exp(tl.minimum(-x, 80.0)))


@triton.jit
def _gates(steps, step_stride, strengths, strength_stride, heads_table, head, tokens, real, low, high):
    """The logarithm of each token's decay, and how much of its value it adds. Both are 0 where it is not `real`."""
    raw = tl.load(steps + tokens * step_stride + head, mask=real, other=0.0).to(tl.float32)
    raw += tl.load(heads_table + 3 * head + 1)
    small = tl.exp(-tl.abs(raw))  # added to 1 it would lose its digits, and Triton has no log1p of its own
    step = tl.maximum(raw, 0.0) + tl.where(small < 1e-2, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    if strengths is None:
        step = tl.minimum(tl.maximum(step, low), high)
        strength = step
    else:
        strength = _sigmoid(tl.load(strengths + tokens * strength_stride + head, mask=real, other=0.0).to(tl.float32))
    return tl.where(real, -tl.load(heads_table + 3 * head) * step, 0.0), tl.where(real, strength, 0.0)


@triton.jit
def _load_keys(places, mask, axis: tl.constexpr, unit: tl.constexpr):
    """Or queries. Their features lie along `axis`."""
    keys = tl.load(places, mask=mask, other=0.0).to(tl.float32)
    if unit:
        keys *= tl.rsqrt(tl.sum(keys * keys, axis=axis, keep_dims=True) + _L2_EPS)
    return keys


@triton.jit
def _keys(tensor, stride, key_head, tokens, real, size: tl.constexpr, width: tl.constexpr, unit: tl.constexpr):
    """A chunk's, as `[tokens, width]`."""
    features = tl.arange(0, width)[None, :]
    places = tensor + tokens[:, None] * stride + key_head * size + features
    return _load_keys(places, real[:, None] & (features < size), 1, unit)


@triton.jit
def _spans(log_decays, chunk: tl.constexpr):
    """Summed down a column, the logarithm of the decay since that column's token."""
    order = tl.arange(0, chunk)
    return tl.where(order[:, None] > order[None, :], log_decays[:, None], 0.0)


@triton.jit(do_not_specialize=_VARYING)
def scan_token(
    output,
    queries,
    keys,
    values,
    steps,
    strengths,
    query_stride,
    key_stride,
    value_stride,
    step_stride,
    strength_stride,
    heads_table,
    states,
    table,
    low,
    high,
    heads: tl.constexpr,
    sharing: tl.constexpr,
    key_size: tl.constexpr,
    key_width: tl.constexpr,
    value_size: tl.constexpr,
    tile_width: tl.constexpr,
):
    """For sequences of one token. It reads and writes each state once, which is nearly all of its time."""
    first, count, source, target, _ = _chunk(table, tl.program_id(2))
    if count == 0:
        return
    is_delta: tl.constexpr = strengths is not None
    head, columns = tl.program_id(1), tl.program_id(0) * tile_width + tl.arange(0, tile_width)
    features = tl.arange(0, key_width)[:, None]
    places, inside = (head * key_size + features) * value_size + columns[None, :], features < key_size
    inside &= columns[None, :] < value_size
    state = tl.load(states + source * (heads * key_size * value_size) + places, mask=inside, other=0.0)

    log_decay, strength = _gates(
        steps, step_stride, strengths, strength_stride, heads_table, head, first, True, low, high
    )
    shared = head // sharing * key_size + features
    query = _load_keys(queries + first * query_stride + shared, features < key_size, 0, is_delta)
    key = _load_keys(keys + first * key_stride + shared, features < key_size, 0, is_delta)
    own = head * value_size + columns
    value = tl.load(values + first * value_stride + own, mask=columns < value_size, other=0.0).to(tl.float32)

    state *= tl.exp(log_decay)
    change = value - tl.sum(key * state, axis=0) if is_delta else value
    state += key * (strength * change)[None, :]
    result = tl.sum(query * state, axis=0)
    result = result * key_size**-0.5 if is_delta else result + tl.load(heads_table + 3 * head + 2) * value
    tl.store(output + first * (heads * value_size) + own, result.to(output.dtype.element_ty), mask=columns < value_size)
    if target != _EMPTY_STATE:
        tl.store(states + target * (heads * key_size * value_size) + places, state, mask=inside)


@triton.jit(do_not_specialize=_VARYING)
def invert_chunks(
    inverses,
    keys,
    steps,
    strengths,
    key_stride,
    step_stride,
    strength_stride,
    heads_table,
    table,
    heads: tl.constexpr,
    sharing: tl.constexpr,
    key_size: tl.constexpr,
    key_width: tl.constexpr,
    levels: tl.constexpr,
    precision: tl.constexpr,
):
    """The part of the delta rule that needs no state, so that all chunks can do it at once. It is as `_inverse`."""
    chunk: tl.constexpr = 1 << levels
    first, count, _, _, offset = _chunk(table, tl.program_id(0))
    if count == 0:
        return
    head, order = tl.program_id(1), tl.arange(0, chunk)
    tokens, real = first + offset + order, offset + order < count
    log_decays, strength = _gates(steps, step_stride, strengths, strength_stride, heads_table, head, tokens, real, 0, 0)
    key = _keys(keys, key_stride, head // sharing, tokens, real, key_size, key_width, True)
    decays = tl.exp(tl.cumsum(_spans(log_decays, chunk), axis=0))
    overlaps = strength[:, None] * decays * tl.dot(key, tl.trans(key), input_precision=precision)
    apart = tl.where(order[:, None] >= order[None, :], order[:, None] ^ order[None, :], -1)
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -overlaps, 0.0))
    for level in range(1, levels):
        joined = tl.dot(inverse, tl.where(apart >> level == 1, overlaps, 0.0), input_precision=precision)
        inverse -= tl.dot(joined, inverse, input_precision=precision)
    tl.store(inverses + (tokens[:, None] * heads + head) * chunk + order[None, :], inverse, mask=real[:, None])


@triton.jit(do_not_specialize=[*_VARYING, "sequences"])
def scan_chunks(
    output,
    queries,
    keys,
    values,
    steps,
    strengths,
    query_stride,
    key_stride,
    value_stride,
    step_stride,
    strength_stride,
    heads_table,
    states,
    table,
    low,
    high,
    inverses,
    sequences,
    heads: tl.constexpr,
    sharing: tl.constexpr,
    key_size: tl.constexpr,
    key_width: tl.constexpr,
    value_size: tl.constexpr,
    tile_width: tl.constexpr,
    chunk: tl.constexpr,
    precision: tl.constexpr,
):
    """Takes some columns of a head's state through a sequence's chunks, and holds them in registers meanwhile."""
    is_delta: tl.constexpr = strengths is not None
    head, columns = tl.program_id(1), (tl.program_id(0) * tile_width + tl.arange(0, tile_width))[None, :]
    features, order = tl.arange(0, key_width)[:, None], tl.arange(0, chunk)
    places, inside = (head * key_size + features) * value_size + columns, (features < key_size) & (columns < value_size)
    own = head * value_size + columns
    for sequence in range(tl.program_id(2), sequences, tl.num_programs(2)):
        first, count, source, target, _ = _chunk(table, sequence)
        if count > 0:
            state = tl.load(states + source * (heads * key_size * value_size) + places, mask=inside, other=0.0)
            for offset in range(0, count, chunk):
                tokens, real = first + offset + order, offset + order < count
                wanted = real[:, None] & (columns < value_size)
                log_decays, strength = _gates(
                    steps, step_stride, strengths, strength_stride, heads_table, head, tokens, real, low, high
                )
                spans, since_start = _spans(log_decays, chunk), tl.exp(tl.cumsum(log_decays, axis=0))[:, None]
                key = _keys(keys, key_stride, head // sharing, tokens, real, key_size, key_width, is_delta)
                value = tl.load(values + tokens[:, None] * value_stride + own, mask=wanted, other=0.0).to(tl.float32)
                if is_delta:
                    missing = value - since_start * tl.dot(key, state, input_precision=precision)
                    rows = inverses + (tokens[:, None] * heads + head) * chunk + order[None, :]
                    inverse = tl.load(rows, mask=real[:, None], other=0.0)
                    changes = tl.dot(inverse, strength[:, None] * missing, input_precision=precision)
                else:
                    changes = strength[:, None] * value

                query = _keys(queries, query_stride, head // sharing, tokens, real, key_size, key_width, is_delta)
                result = since_start * tl.dot(query, state, input_precision=precision)
                decays = tl.where(order[:, None] >= order[None, :], tl.exp(tl.cumsum(spans, axis=0)), 0.0)
                scores = decays * tl.dot(query, tl.trans(key), input_precision=precision)
                result = tl.dot(scores, changes, result, input_precision=precision)
                result = result * key_size**-0.5 if is_delta else result + tl.load(heads_table + 3 * head + 2) * value
                stored = output + tokens[:, None] * (heads * value_size) + own
                tl.store(stored, result.to(output.dtype.element_ty), mask=wanted)

                lasting = tl.exp(tl.sum(spans, axis=0))[:, None] * changes
                state = tl.dot(tl.trans(key), lasting, tl.exp(tl.sum(log_decays)) * state, input_precision=precision)
            if target != _EMPTY_STATE:
                tl.store(states + target * (heads * key_size * value_size) + places, state, mask=inside)
