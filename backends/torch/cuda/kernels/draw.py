"""Temperature, the floors and the Gumbel-max draw, in two kernels. `sampling/` states what they must give.

`summarize` reads the logits once, spread over the whole GPU. It notes each tile's winner, which settles a row that has
no floor, and the largest logit of each group of 64 tokens. `choose` then has one program for each row. To apply a
floor it lists the groups that reach it, and reads only those again.

The nucleus is never measured out. A token is in it if the tokens above it weigh less than `top_p`, which one pass
tells. If the winner is not, the floor rises past it and the same noise picks among the rest. That ends at the token
which the nucleus itself would give, on average after less than 1 + ln(1 / top_p) rounds.
"""

import triton
import triton.language as tl

from .....sampling import arrays, noise

MASKED = tl.constexpr(arrays.MASKED)
HASH_TO_UNIT = tl.constexpr(noise.HASH_TO_UNIT)
FIRST_MULTIPLIER = tl.constexpr(noise.MIX_MULTIPLIERS[0])
SECOND_MULTIPLIER = tl.constexpr(noise.MIX_MULTIPLIERS[1])
INFINITY = tl.constexpr(float("inf"))
GROUP = tl.constexpr(64)  # tokens
TILE = tl.constexpr(16)  # groups that a program of `summarize` reads
CHUNK = tl.constexpr(64)  # groups that `choose` reads at a time
NO_TOKEN = tl.constexpr(2**30)


@triton.jit
def _read_draw(draws, row, temperatures):
    """A row's slot, its temperature and the two keys of its noise. `draws` holds (slot, length, key, key)."""
    slot = tl.load(draws + 4 * row)
    keys = (tl.load(draws + 4 * row + 2).to(tl.uint32), tl.load(draws + 4 * row + 3).to(tl.uint32))
    return slot, tl.load(temperatures + slot), keys


@triton.jit
def _scaled(logits, tokens, real, temperature):
    """Logits over the temperature. NaN becomes infinity, so that it wins and the sampler reports the row."""
    values = tl.load(logits + tokens, mask=real, other=-INFINITY)
    values = tl.math.div_rn(values, tl.where(temperature > 0, temperature, 1.0))
    return tl.where(values == values, values, INFINITY)


@triton.jit
def _mix(value):
    value = (value ^ (value >> 16)) * FIRST_MULTIPLIER
    value = (value ^ (value >> 15)) * SECOND_MULTIPLIER
    return value ^ (value >> 15)


@triton.jit
def gumbel(tokens, keys):
    """The noise of `Arrays.gumbel`."""
    hashes = _mix(_mix(tokens.to(tl.uint32) ^ keys[0]) + keys[1])
    unit = (hashes.to(tl.float32) + 0.5) * HASH_TO_UNIT
    # -log1p(-unit), which Triton lacks. The ratio undoes the rounding of `rest`.
    rest = 1.0 - unit
    return -tl.log(tl.where(rest == 1.0, unit, tl.log(rest) * (unit / (rest - 1.0))))


@triton.jit
def _winner(scores, tokens):
    """The best score, and the lowest token that has it."""
    best = tl.max(scores)
    return best, tl.min(tl.where(scores == best, tokens, NO_TOKEN))


@triton.jit
def summarize(logits, stride, draws, temperatures, group_maxima, tile_summaries, vocab_size: tl.constexpr):
    """A tile's summary is its best score, that score's token, its largest logit, and its weight relative to that."""
    row = tl.program_id(0).to(tl.int64)
    tile = row * tl.num_programs(1) + tl.program_id(1)
    _, temperature, keys = _read_draw(draws, row, temperatures)
    tokens = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    values = _scaled(logits + row * stride, tokens, tokens < vocab_size, temperature)

    scores = values
    if temperature > 0:
        scores += gumbel(tokens, keys)
    score, token = _winner(scores, tokens)
    maxima = tl.max(values, axis=1)
    largest = tl.maximum(tl.max(maxima), MASKED)
    tl.store(group_maxima + tile * TILE + tl.arange(0, TILE), maxima)
    tl.store(tile_summaries + 4 * tile, score)
    tl.store(tile_summaries + 4 * tile + 1, token.to(tl.float32))
    tl.store(tile_summaries + 4 * tile + 2, largest)
    tl.store(tile_summaries + 4 * tile + 3, tl.sum(tl.exp(values - largest)))


@triton.jit
def _list_groups(listing, maxima, floor):
    """Write to `listing` the groups that reach `floor`, in order, and return how many they are."""
    reaches = (maxima >= floor).to(tl.int32)
    tl.debug_barrier()  # the last listing has been read
    tl.store(listing + tl.cumsum(reaches, 0) - 1, tl.arange(0, maxima.shape[0]), mask=reaches > 0)
    tl.debug_barrier()
    return tl.sum(reaches)


@triton.jit
def _read_listed(source, first, listed):
    """The tokens and scaled logits of a chunk of the listed groups. Padding is minus infinity."""
    logits, temperature, listing, vocab_size = source
    places = first + tl.arange(0, CHUNK)
    groups = tl.load(listing + places, mask=places < listed, other=0)
    tokens = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return tokens, _scaled(logits, tokens, (places < listed)[:, None] & (tokens < vocab_size), temperature)


@triton.jit
def _weight(source, listed, floor, best):
    """The summed probability of the listed tokens at or above `floor`, relative to that of the logit `best`."""
    weights = tl.zeros((CHUNK, GROUP), tl.float32)
    for first in range(0, listed, CHUNK):
        _, values = _read_listed(source, first, listed)
        weights += tl.where(values >= floor, tl.exp(values - best), 0.0)
    return tl.sum(weights)


@triton.jit
def _draw(source, listed, floor, keys):
    """The listed token at or above `floor` that has the best score."""
    best_scores = tl.full((CHUNK, GROUP), -INFINITY, tl.float32)
    best_tokens = tl.zeros((CHUNK, GROUP), tl.int32)
    for first in range(0, listed, CHUNK):
        tokens, values = _read_listed(source, first, listed)
        scores = values + gumbel(tokens, keys)
        better = (values >= floor) & (scores > best_scores)
        best_scores = tl.where(better, scores, best_scores)
        best_tokens = tl.where(better, tokens, best_tokens)
    _, token = _winner(best_scores, best_tokens)
    return token


@triton.jit
def _top_k_floor(source, listing, maxima, top_k, low, high):
    """The k-th largest logit, or `low` if that is higher. Each halving moves a bound onto a logit, so it takes few."""
    while low < high:
        pivot = 0.5 * low + 0.5 * high
        pivot = tl.where(pivot > low, pivot, high)
        listed = _list_groups(listing, maxima, pivot)
        count = listed  # of the logits that reach the pivot. If the groups' maxima are enough, nothing is read
        above = tl.min(tl.where(maxima >= pivot, maxima, INFINITY))
        below = tl.max(tl.where(maxima < pivot, maxima, -INFINITY))
        if listed < top_k:
            count -= listed
            for first in range(0, listed, CHUNK):
                _, values = _read_listed(source, first, listed)
                count += tl.sum((values >= pivot).to(tl.int32))
                above = tl.minimum(above, tl.min(tl.where(values >= pivot, values, INFINITY)))
                below = tl.maximum(below, tl.max(tl.where(values < pivot, values, -INFINITY)))
        low = tl.where(count >= top_k, above, low)
        high = tl.where(count >= top_k, high, below)
    return low


@triton.jit
def _just_above(value):
    """The next float32, near enough."""
    return value + tl.maximum(tl.abs(value) * (1.5 * 2.0**-24), 1e-30)


@triton.jit(do_not_specialize=["context"])
def choose(
    logits,
    stride,
    draws,
    group_maxima,
    tile_summaries,
    listings,
    drawn,
    summary,
    token_ids,
    context,
    temperatures,
    min_ps,
    top_ks,
    top_ps,
    vocab_size: tl.constexpr,
    tiles: tl.constexpr,
    padded_tiles: tl.constexpr,
):
    """Writes the token to `drawn`, to `summary` with its logit, and to the slot buffer's `token_ids`."""
    row = tl.program_id(0).to(tl.int64)
    slot, temperature, keys = _read_draw(draws, row, temperatures)
    logits += row * stride
    real = tl.arange(0, padded_tiles) < tiles
    summaries = tile_summaries + 4 * (row * tiles + tl.arange(0, padded_tiles))
    tile_tokens = tl.load(summaries + 1, mask=real, other=NO_TOKEN).to(tl.int32)
    _, token = _winner(tl.load(summaries, mask=real, other=-INFINITY), tile_tokens)
    tile_maxima = tl.load(summaries + 2, mask=real, other=MASKED)
    best = tl.max(tile_maxima)

    min_p = tl.load(min_ps + slot)
    top_k = tl.load(top_ks + slot)
    top_p = tl.load(top_ps + slot)
    has_top_k = (top_k > 0) & (top_k < vocab_size)
    if (temperature > 0) & (tl.abs(best) < -MASKED) & ((min_p > 0) | has_top_k | (top_p < 1)):
        groups = tl.arange(0, padded_tiles * TILE)
        maxima = tl.load(group_maxima + row * tiles * TILE + groups, mask=groups < tiles * TILE, other=-INFINITY)
        listing = listings + row * tiles * TILE
        source = (logits, temperature, listing, vocab_size)

        floor = tl.where(min_p > 0, best + tl.log(min_p), MASKED)
        if has_top_k:
            floor = _top_k_floor(source, listing, maxima, top_k, floor, best)
        total = tl.sum(tl.load(summaries + 3, mask=real, other=0.0) * tl.exp(tile_maxima - best))
        if floor > MASKED:
            listed = _list_groups(listing, maxima, floor)
            token = _draw(source, listed, floor, keys)
            if top_p < 1:
                total = _weight(source, listed, floor, best)

        value = _scaled(logits, token, True, temperature)
        in_doubt = (top_p < 1) & (value < best)
        while in_doubt:
            floor = tl.minimum(_just_above(value), best)
            higher = _list_groups(listing, maxima, floor)
            outside = _weight(source, higher, floor, best) >= top_p * total
            if outside:
                token = _draw(source, higher, floor, keys)
                value = _scaled(logits, token, True, temperature)
            in_doubt = outside & (value < best)

    length = tl.load(draws + 4 * row + 1)
    tl.store(token_ids + slot * context + length, token, mask=length < context)
    tl.store(drawn + row, token)
    tl.store(summary + row, token.to(tl.float32))
    tl.store(summary + tl.num_programs(0) + row, _scaled(logits, token, True, temperature))
