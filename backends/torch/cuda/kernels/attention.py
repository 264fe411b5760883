"""Causal attention over a paged cache, with an online softmax in base 2.

A tile is a few consecutive queries of one sequence. A program takes one tile and one KV head, and its matrix rows are
every pair of a query and a head that shares that KV head, so each key and value is read once for all of them.
Where that many wide heads would not fit in registers, they are cut into sets, and a program takes one set.

Where the values are the keys' last features, those are read once for both products. The features before them, the
lead, get a product of their own.

Under context parallelism the cache holds only this rank's keys, so a key's position is its index among those, and each
head's result is followed by the log-sum-exp of its scores.
"""

import triton
import triton.language as tl

from .fp8 import from_e4m3

_LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def _held(position, rank, ranks: tl.constexpr, interleave: tl.constexpr):
    """`ContextShare.count_before`."""
    if ranks > 1:
        in_last_round = tl.minimum(tl.maximum(position % (ranks * interleave) - rank * interleave, 0), interleave)
        position = position // (ranks * interleave) * interleave + in_last_round
    return position


@triton.jit
def _load_heads(starts, real_rows, size: tl.constexpr, width: tl.constexpr):
    """`size` features from each of `starts`, padded to `width`. With no `real_rows`, all are."""
    features = tl.arange(0, width)[None, :]
    real = features < size
    if real_rows is not None:
        real = real & real_rows[:, None]
    return tl.load(starts[:, None] + features, mask=real, other=0.0)


@triton.jit
def _load_cached(starts, needed, size: tl.constexpr, width: tl.constexpr, dtype: tl.constexpr):
    """A cache of bytes holds E4M3, which every `dtype` holds exactly."""
    heads = _load_heads(starts, needed, size, width)
    return from_e4m3(heads).to(dtype) if heads.dtype == tl.uint8 else heads


@triton.jit
def _score(
    query,
    lead_query,
    key_cache,
    value_cache,
    offsets,
    needed,
    scale,
    soft_cap,
    lead_size: tl.constexpr,
    lead_width: tl.constexpr,
    value_size: tl.constexpr,
    value_width: tl.constexpr,
):
    """The scores of the keys at `offsets`, and their values."""
    key = _load_cached(key_cache + offsets + lead_size, needed, value_size, value_width, query.dtype)
    value = key
    if value_cache is not None:
        value = _load_cached(value_cache + offsets, needed, value_size, value_width, query.dtype)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee")
    if lead_size > 0:
        lead_key = _load_cached(key_cache + offsets, needed, lead_size, lead_width, query.dtype)
        scores = tl.dot(lead_query, tl.trans(lead_key), scores, input_precision="ieee")
    scores *= scale
    if soft_cap is not None:
        scores = soft_cap - 2 * soft_cap / (tl.exp(tl.minimum(2 * scores / soft_cap, 80.0)) + 1)  # by tanh
    return scores, value


@triton.jit
def _mix(scores, value, best, total, mixed):
    """Takes one more chunk of keys into the softmax."""
    new_best = tl.maximum(best, tl.max(scores, axis=1))
    weights, decay = tl.exp2(scores - new_best[:, None]), tl.exp2(best - new_best)
    total = total * decay + tl.sum(weights, axis=1)
    mixed = tl.dot(weights.to(value.dtype), value, mixed * decay[:, None], input_precision="ieee")
    return new_best, total, mixed


@triton.jit(
    do_not_specialize=["positions", "tiles", "tables", "table_stride", "window", "sink_tokens", "splits", "rank"]
)
def attend(
    output,  # [tokens, heads, output_size]
    parts,  # [tiles, sets, tile_rows, splits, value_width], written instead of `output` if a tile has several parts
    part_weights,  # [tiles, sets, tile_rows, splits], the log of each part's softmax denominator
    part_counts,  # [tiles], how many of the splits each tile has used
    queries,
    key_cache,  # [entries, kv_heads, head_size]
    value_cache,  # None where the values are part of the keys
    sink_logits,  # [heads], or None
    positions,
    tiles,  # [tiles, 3]: sequence, first token, tokens. One of no tokens is padding
    tables,
    query_stride,
    table_stride,
    scale,
    soft_cap,  # in base 2, as `scale` makes the scores; or None
    window,
    sink_tokens,  # that this rank holds
    splits,
    rank,
    ranks: tl.constexpr,
    interleave: tl.constexpr,
    kv_heads: tl.constexpr,
    sets: tl.constexpr,  # of heads, in all
    group: tl.constexpr,  # the heads in a set
    lead_size: tl.constexpr,
    lead_width: tl.constexpr,  # a width is its size, padded to a power of two
    value_size: tl.constexpr,
    value_width: tl.constexpr,
    output_size: tl.constexpr,  # of a head
    block_size: tl.constexpr,
    tile_rows: tl.constexpr,
    chunk_keys: tl.constexpr,
    least_chunks: tl.constexpr,  # that are worth a part of their own
    unmasked_loop: tl.constexpr,  # whether the chunks that every row sees whole get a loop without masks
):
    tile, head_set, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_head, head_size = head_set // (sets // kv_heads), lead_size + value_size
    table = tables + tl.load(tiles + tile * 3).to(tl.int64) * table_stride
    first_token = tl.load(tiles + tile * 3 + 1).to(tl.int64)
    count = tl.load(tiles + tile * 3 + 2)
    first_position = tl.load(positions + first_token, mask=count > 0, other=0).to(tl.int32)

    # The chunks between the sink tokens and the window are skipped, and the parts share the rest evenly.
    oldest = _held(tl.maximum(first_position - window + 1, 0), rank, ranks, interleave)
    end = _held(first_position + count, rank, ranks, interleave)
    sink_chunks = (sink_tokens + chunk_keys - 1) // chunk_keys
    skipped = tl.maximum(oldest // chunk_keys - sink_chunks, 0)
    chunks = (end + chunk_keys - 1) // chunk_keys - skipped
    if ranks > 1:  # a tile that sees none of this rank's keys must still say so
        chunks = tl.maximum(chunks, tl.minimum(count, 1))
    part_count = tl.minimum((chunks + least_chunks - 1) // least_chunks, splits)
    tl.store(part_counts + tile, part_count, mask=(head_set == 0) & (split == 0))
    if split >= part_count:
        return
    share = (chunks + part_count - 1) // part_count
    first_chunk = tl.minimum(split * share, chunks)
    end_chunk = tl.minimum(first_chunk + share, chunks)

    rows, features = tl.arange(0, tile_rows), tl.arange(0, value_width)
    real_rows, heads = rows // group < count, head_set * group + rows % group
    tokens, query_positions = first_token + rows // group, first_position + rows // group
    query_starts = queries + tokens * query_stride + heads * head_size
    query = _load_heads(query_starts + lead_size, real_rows, value_size, value_width)
    lead_query = _load_heads(query_starts, real_rows, lead_size, lead_width) if lead_size > 0 else query

    best = tl.full([tile_rows], -1e30, tl.float32)  # finite, so that a row which has seen no key yet gives no NaN
    total = tl.full([tile_rows], 0.0, tl.float32)
    mixed = tl.full([tile_rows, value_width], 0.0, tl.float32)
    if sink_logits is not None:  # a key of the first part, whose value is zero
        best = tl.where(split == 0, tl.load(sink_logits + heads) / _LN_2, best)
        total = tl.where(split == 0, total + 1, total)

    first_whole, end_whole = end_chunk, end_chunk
    if unmasked_loop:
        # From the start of the last query's window up to the first query. That is nearly all of a long context.
        first_common = _held(tl.maximum(first_position + count - window, 0), rank, ranks, interleave)
        end_common = _held(first_position + 1, rank, ranks, interleave)
        first_whole = (first_common + chunk_keys - 1) // chunk_keys - skipped
        first_whole = tl.minimum(tl.maximum(first_whole, first_chunk), end_chunk)
        end_whole = tl.minimum(tl.maximum(end_common // chunk_keys - skipped, first_whole), end_chunk)
        for whole in range(first_whole + skipped, end_whole + skipped):
            key_positions = whole * chunk_keys + tl.arange(0, chunk_keys)
            blocks = tl.load(table + key_positions // block_size).to(tl.int64)
            entries = blocks * block_size + key_positions % block_size
            offsets = (entries * kv_heads + kv_head) * head_size
            scores, value = _score(
                query,
                lead_query,
                key_cache,
                value_cache,
                offsets,
                None,
                scale,
                soft_cap,
                lead_size,
                lead_width,
                value_size,
                value_width,
            )
            best, total, mixed = _mix(scores, value, best, total, mixed)

    row_oldest = _held(tl.maximum(query_positions - window + 1, 0), rank, ranks, interleave)[:, None]
    row_end = _held(query_positions + 1, rank, ranks, interleave)[:, None]
    done = end_whole - first_whole
    for index in range(first_chunk, end_chunk - done):
        chunk = index + tl.where(index >= first_whole, done, 0)
        key_positions = (chunk + tl.where(chunk >= sink_chunks, skipped, 0)) * chunk_keys + tl.arange(0, chunk_keys)
        is_sink = key_positions < sink_tokens
        # An entry that no query sees may hold anything, and NaN survives a weight of zero: it must not be read.
        needed = (key_positions < end) & ((key_positions >= oldest) | is_sink)
        blocks = tl.load(table + key_positions // block_size, mask=needed, other=0).to(tl.int64)
        entries = blocks * block_size + key_positions % block_size
        offsets = (entries * kv_heads + kv_head) * head_size
        scores, value = _score(
            query,
            lead_query,
            key_cache,
            value_cache,
            offsets,
            needed,
            scale,
            soft_cap,
            lead_size,
            lead_width,
            value_size,
            value_width,
        )
        visible = (key_positions[None, :] < row_end) & ((key_positions[None, :] >= row_oldest) | is_sink[None, :])
        scores = tl.where(visible, scores, float("-inf"))
        best, total, mixed = _mix(scores, value, best, total, mixed)

    total = tl.maximum(total, 1e-30)
    mixed = mixed / total[:, None]
    if part_count == 1:
        starts = output + (tokens * sets * group + heads) * output_size
        real = real_rows[:, None] & (features < value_size)[None, :]
        tl.store(starts[:, None] + features[None, :], mixed.to(output.dtype.element_ty), mask=real)
        if output_size > value_size:
            tl.store(starts + value_size, (best + tl.log2(total)) * _LN_2, mask=real_rows)
    else:
        part = ((tile.to(tl.int64) * sets + head_set) * tile_rows + rows) * splits + split
        tl.store(parts + part[:, None] * value_width + features[None, :], mixed, mask=real_rows[:, None])
        tl.store(part_weights + part, best + tl.log2(total), mask=real_rows)


@triton.jit(do_not_specialize=["tiles", "splits", "tile_rows"])
def merge(
    output,
    parts,
    part_weights,
    part_counts,
    tiles,
    splits,
    sets: tl.constexpr,
    group: tl.constexpr,
    value_size: tl.constexpr,
    value_width: tl.constexpr,
    output_size: tl.constexpr,
    tile_rows,
    max_splits: tl.constexpr,
):
    """Joins the parts that `attend` left for one row of one tile."""
    tile, head_set, row = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    part_count = tl.load(part_counts + tile)
    if (part_count > 1) & (row // group < tl.load(tiles + tile * 3 + 2)):
        each, features = tl.arange(0, max_splits), tl.arange(0, value_width)
        part = ((tile.to(tl.int64) * sets + head_set) * tile_rows + row) * splits + each
        used = each < part_count
        logs = tl.load(part_weights + part, mask=used, other=float("-inf"))
        weights = tl.exp2(logs - tl.max(logs, axis=0))
        mixed = tl.load(parts + part[:, None] * value_width + features[None, :], mask=used[:, None], other=0.0)
        joined = tl.sum(mixed * weights[:, None], axis=0) / tl.sum(weights, axis=0)
        token = tl.load(tiles + tile * 3 + 1).to(tl.int64) + row // group
        head = output + ((token * sets + head_set) * group + row % group) * output_size
        tl.store(head + features, joined.to(output.dtype.element_ty), mask=features < value_size)
        if output_size > value_size:
            tl.store(head + value_size, (tl.max(logs, axis=0) + tl.log2(tl.sum(weights, axis=0))) * _LN_2)
