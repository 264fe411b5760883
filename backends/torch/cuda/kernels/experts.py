"""A mixture of experts, with no launch whose size depends on the router's choices.

A pair is a token and one of its experts, numbered `token * per_token + choice`. `group_pairs` sorts the pairs by expert
and cuts each expert's into tiles. `multiply` takes every tile through its expert's matrix, once for the gate and up
projections and once for the down projection. `combine` adds up each token's results. Every sum has a fixed order.
"""

import triton
import triton.language as tl

from .rowwise import activate


@triton.jit
def _best(ranks, numbers, experts: tl.constexpr):
    """Each row's highest rank, and the lowest expert that has it: a real one, even among NaN."""
    highest = tl.max(ranks, axis=1)[:, None]
    return highest, tl.min(tl.where(ranks == highest, numbers, experts - 1), axis=1)[:, None]


@triton.jit
def _drop_groups(ranks, numbers, experts: tl.constexpr, groups: tl.constexpr, kept_groups: tl.constexpr):
    """Puts last the experts outside the groups whose two best rank highest."""
    size: tl.constexpr = experts // groups
    merits = tl.full(ranks.shape, float("-inf"), tl.float32)
    for group in range(groups):
        own = tl.where(numbers // size == group, ranks, float("-inf"))
        first, expert = _best(own, numbers, experts)
        second = tl.max(tl.where(numbers == expert, float("-inf"), own), axis=1)[:, None]
        merits = tl.where(numbers // size == group, first + second, merits)
    kept = tl.full(ranks.shape, float("-inf"), tl.float32)
    for _ in range(kept_groups):
        is_best = numbers // size == _best(merits, numbers, experts)[1] // size
        kept = tl.where(is_best, ranks, kept)
        merits = tl.where(is_best, float("-inf"), merits)
    return kept


@triton.jit(do_not_specialize=["tokens"])
def route(
    choices,  # [tokens, per_token]
    shares,
    logits,  # [tokens, experts]
    bias,  # [experts], or None
    scales,  # likewise
    tokens,
    experts: tl.constexpr,
    padded_experts: tl.constexpr,
    per_token: tl.constexpr,
    padded_per_token: tl.constexpr,
    normalise: tl.constexpr,
    sigmoid: tl.constexpr,
    groups: tl.constexpr,
    kept_groups: tl.constexpr,
    tile_rows: tl.constexpr,
):
    """Of experts that rank alike, the lower comes first."""
    rows = tl.program_id(0).to(tl.int64) * tile_rows + tl.arange(0, tile_rows)[:, None]
    numbers, places = tl.arange(0, padded_experts)[None, :], tl.arange(0, padded_per_token)[None, :]
    exists = numbers < experts
    ranks = tl.load(logits + tl.minimum(rows, tokens - 1) * experts + numbers, mask=exists, other=float("-inf"))
    ranks = ranks.to(tl.float32)
    if sigmoid:
        scores = 1.0 / (1.0 + tl.exp(-ranks))
    else:
        scores = tl.exp(ranks - tl.max(ranks, axis=1)[:, None])
        scores /= tl.sum(scores, axis=1)[:, None]
    if bias is not None:
        ranks = scores + tl.load(bias + numbers, mask=exists, other=float("-inf"))
    elif groups > 1:
        ranks = scores
    if groups > 1:
        ranks = _drop_groups(ranks, numbers, experts, groups, kept_groups)

    chosen = tl.full([tile_rows, padded_per_token], 0, tl.int32)
    weights = tl.full([tile_rows, padded_per_token], 0.0, tl.float32)
    for place in range(per_token):
        expert = _best(ranks, numbers, experts)[1]
        chosen = tl.where(places == place, expert, chosen)
        weights = tl.where(places == place, tl.sum(tl.where(numbers == expert, scores, 0.0), axis=1)[:, None], weights)
        ranks = tl.where(numbers == expert, float("-inf"), ranks)

    if normalise:
        weights /= tl.sum(weights, axis=1)[:, None] + 1e-20
    if scales is not None:
        weights *= tl.load(scales + chosen)
    real = (rows < tokens) & (places < per_token)
    tl.store(choices + rows * per_token + places, chosen.to(tl.int64), mask=real)
    tl.store(shares + rows * per_token + places, weights, mask=real)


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


@triton.jit
def between(product, up, activation: tl.constexpr, limit: tl.constexpr, alpha: tl.constexpr):
    """What `Ops.gate` does. A `limit` is that of `ClampedSwiglu`."""
    if activation == "squared_relu":
        result = tl.where(product < 0, 0.0, product * product)
    elif limit is not None:
        gate = tl.minimum(product, limit)
        result = gate / (1.0 + tl.exp(-alpha * gate)) * (tl.minimum(tl.maximum(up, -limit), limit) + 1.0)
    else:
        result = activate(product, activation) * up
    return result


@triton.jit(do_not_specialize=["pairs_per_input"])
def multiply(
    output,  # [pairs, output_width]
    inputs,  # [pairs / pairs_per_input, input_width]
    matrices,  # [experts, output_width, input_width]. If `gated`, each is a gate's matrix and then an up's
    biases,  # one for each row of those, or None
    order,
    tiles,
    pairs_per_input,
    input_width: tl.constexpr,
    output_width: tl.constexpr,
    gated: tl.constexpr,
    activation: tl.constexpr,
    limit: tl.constexpr,
    alpha: tl.constexpr,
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
    matrix_rows = expert * (2 * output_width if gated else output_width)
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
        if gated:
            up = tl.dot(left, _load(ups + start, real[:, None], whole), up, input_precision="ieee")
    if biases is not None:
        product += tl.load(biases + matrix_rows).to(tl.float32)[None, :]
        if gated:
            up += tl.load(biases + matrix_rows + output_width).to(tl.float32)[None, :]
    if activation is not None:
        product = between(product, up, activation, limit, alpha)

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
