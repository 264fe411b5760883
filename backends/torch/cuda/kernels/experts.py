"""A mixture of experts, with no launch whose size depends on the router's choices.

A pair is a token and one of its experts, numbered `token * per_token + choice`. `group_pairs` sorts the pairs by expert
and cuts each expert's into tiles. `multiply` takes every tile through its expert's matrix, once for the gate and up
projections and once for the down projection. `combine` adds up each token's results. Every sum has a fixed order.
"""

import triton
import triton.language as tl

from .rowwise import activate


@triton.jit(do_not_specialize=["tokens"])
def route(
    choices,  # [tokens, per_token]
    shares,
    logits,  # [tokens, experts]
    tokens,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    per_token: tl.constexpr,
    padded_per_token: tl.constexpr,
    normalise: tl.constexpr,
    tile_rows: tl.constexpr,
):
    """Of equal logits, the lower expert's comes first."""
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    numbers, ranks = tl.arange(0, padded_experts)[None, :], tl.arange(0, padded_per_token)[None, :]
    places = tl.minimum(rows, tokens - 1) * experts + numbers
    left = tl.load(logits + places, mask=numbers < experts, other=float("-inf")).to(tl.float32)
    largest = tl.max(left, axis=1)[:, None]
    total = tl.sum(tl.exp(left - largest), axis=1)[:, None]

    chosen = tl.full([tile_rows, padded_per_token], 0, tl.int32)
    weights = tl.full([tile_rows, padded_per_token], 0.0, tl.float32)
    for rank in range(per_token):
        best = tl.max(left, axis=1)[:, None]
        expert = tl.min(tl.where(left == best, numbers, experts - 1), axis=1)[:, None]  # a real one, even among NaN
        chosen = tl.where(ranks == rank, expert, chosen)
        weights = tl.where(ranks == rank, tl.exp(best - largest), weights)
        left = tl.where(numbers == expert, float("-inf"), left)

    if normalise:
        total = tl.sum(weights, axis=1)[:, None]
    real = (rows < tokens) & (ranks < per_token)
    tl.store(choices + rows * per_token + ranks, chosen.to(tl.int64), mask=real)
    tl.store(shares + rows * per_token + ranks, weights / total, mask=real)


@triton.jit
def _most_tiles(pairs, experts, tile_rows):
    """The most tiles that so many pairs of so many experts can need. One more expert always adds enough for itself."""
    return tl.minimum(pairs, pairs // tile_rows + experts)


@triton.jit(do_not_specialize=["pairs", "first_held", "tile_count", "tile_rows"])
def group_pairs(
    order,  # [pairs], which gets the held experts' pairs
    tiles,  # [tile_count, 3]: the expert counted from `first_held`, the first place in `order`, and the pairs
    choices,
    pairs,
    first_held,
    tile_count,
    tile_rows,
    chunk: tl.constexpr,
):
    """One program for each held expert. It leaves room for the most tiles that those before it can need.

    So no program needs another's result. Tiles that are left over get no pairs.
    """
    expert, each = tl.program_id(0), tl.arange(0, chunk)
    earlier = tl.full([chunk], 0, tl.int32)
    for start in range(0, pairs, chunk):
        chosen = tl.load(choices + start + each, mask=start + each < pairs, other=-1).to(tl.int32) - first_held
        earlier += ((chosen >= 0) & (chosen < expert)).to(tl.int32)
    first = tl.sum(earlier, axis=0)

    end = first
    for start in range(0, pairs, chunk):
        own = tl.load(choices + start + each, mask=start + each < pairs, other=-1).to(tl.int32) - first_held == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), axis=0) - 1, start + each, mask=own)
        end += tl.sum(own.to(tl.int32), axis=0)

    first_tile = _most_tiles(first, expert, tile_rows)
    end_tile = tl.where(expert + 1 == tl.num_programs(0), tile_count, _most_tiles(end, expert + 1, tile_rows))
    for start in range(first_tile, end_tile, chunk):
        tile = start + each
        place = first + (tile - first_tile) * tile_rows
        tl.store(tiles + tile * 3, expert, mask=tile < end_tile)
        tl.store(tiles + tile * 3 + 1, place, mask=tile < end_tile)
        tl.store(tiles + tile * 3 + 2, tl.minimum(tl.maximum(end - place, 0), tile_rows), mask=tile < end_tile)


@triton.jit
def _load(pointers, mask, whole: tl.constexpr):
    return tl.load(pointers) if whole else tl.load(pointers, mask=mask, other=0.0)


@triton.jit(do_not_specialize=["pairs_per_input"])
def multiply(
    output,  # [pairs, output_width]
    inputs,  # [pairs / pairs_per_input, input_width]
    matrices,  # [experts, output_width, input_width]. With an activation, each is a gate's matrix and then an up's
    order,
    tiles,
    pairs_per_input,
    input_width: tl.constexpr,
    output_width: tl.constexpr,
    activation: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_columns: tl.constexpr,
    chunk: tl.constexpr,
):
    """The grid runs over a band of tiles, the columns, and the bands. So programs that run together share reads."""
    tile = tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)
    count = tl.load(tiles + tile * 3 + 2)
    if count == 0:
        return
    expert = tl.load(tiles + tile * 3).to(tl.int64)
    rows, features = tl.arange(0, tile_rows), tl.arange(0, chunk)
    columns = tl.program_id(1) * tile_columns + tl.arange(0, tile_columns)

    # Rows and columns past the end repeat the last real one, so that the loop needs no masks for them.
    pair = tl.load(order + tl.load(tiles + tile * 3 + 1) + tl.minimum(rows, count - 1))
    matrix_rows = expert * (output_width if activation is None else 2 * output_width)
    matrix_rows += tl.minimum(columns, output_width - 1)
    lefts = inputs + (pair // pairs_per_input).to(tl.int64)[:, None] * input_width + features[None, :]
    rights = matrices + matrix_rows[None, :] * input_width + features[:, None]
    ups = matrices + (matrix_rows + output_width)[None, :] * input_width + features[:, None]

    whole: tl.constexpr = input_width % chunk == 0
    product = tl.full([tile_rows, tile_columns], 0.0, tl.float32)
    up = tl.full([tile_rows, tile_columns], 0.0, tl.float32)
    for start in range(0, input_width, chunk):
        real = start + features < input_width
        left = _load(lefts + start, real[None, :], whole)
        product = tl.dot(left, _load(rights + start, real[:, None], whole), product, input_precision="ieee")
        if activation is not None:
            up = tl.dot(left, _load(ups + start, real[:, None], whole), up, input_precision="ieee")
    if activation is not None:
        product = activate(product, activation) * up

    places = pair.to(tl.int64)[:, None] * output_width + columns[None, :]
    wanted = (rows < count)[:, None] & (columns < output_width)[None, :]
    tl.store(output + places, product.to(output.dtype.element_ty), mask=wanted)


@triton.jit(do_not_specialize=["per_token", "first_held", "end_held"])
def combine(
    output,  # [tokens, width]
    terms,  # [pairs, width], in which the rows of experts that are not held were never written
    choices,
    shares,
    per_token,
    first_held,
    end_held,
    width: tl.constexpr,
    tile_width: tl.constexpr,
    chunk: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * tile_width + tl.arange(0, tile_width)
    total = tl.full([chunk, tile_width], 0.0, tl.float32)
    for start in range(0, per_token, chunk):
        ranks = start + tl.arange(0, chunk)
        pair = token * per_token + ranks
        expert = tl.load(choices + pair, mask=ranks < per_token, other=-1)
        held = (expert >= first_held) & (expert < end_held)
        wanted = held[:, None] & (columns < width)[None, :]
        term = tl.load(terms + pair[:, None] * width + columns[None, :], mask=wanted, other=0.0)
        total += term.to(tl.float32) * tl.load(shares + pair, mask=held, other=0.0)[:, None]
    tl.store(output + token * width + columns, tl.sum(total, axis=0).to(output.dtype.element_ty), mask=columns < width)
