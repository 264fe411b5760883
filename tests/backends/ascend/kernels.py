"""CPU kernels for the vendor's operators. Each refuses whatever its documentation rules out, and computes the rest.

Tensors on the CPU have neither a memory format nor a device to tell them apart, so both are marks on their storage.
"""

import itertools

import torch

NZ = 29
HALVES = (torch.float16, torch.bfloat16)
SIDE = 2048


def need(holds, rule):
    if not holds:
        raise RuntimeError(f"the operator requires {rule}")


def mark(tensor, name):
    setattr(tensor.untyped_storage(), name, True)
    return tensor


def marked(tensor, name):
    return getattr(tensor.untyped_storage(), name, False)


def dense(*tensors, dims, dtypes=HALVES):
    need(all(tensor.ndim == dims and tensor.numel() for tensor in tensors), f"{dims} dimensions, none empty")
    need(all(tensor.is_contiguous() for tensor in tensors), "contiguous tensors")
    need(tensors[0].dtype in dtypes and len({tensor.dtype for tensor in tensors}) == 1, f"one dtype of {dtypes}")


def integers(tensor, *, dims, on_device=True):
    dense(tensor, dims=dims, dtypes=[torch.int32])
    need(marked(tensor, "uploaded") == on_device, f"these integers on the {'device' if on_device else 'host'}")
    return tensor.long()


def checked_slots(slots, tokens, capacity):
    slots = integers(slots, dims=1)
    need(len(slots) == tokens == len(slots.unique()), "a different slot for each token")
    need(slots.min() >= 0 and slots.max() < capacity, "slots within the cache")
    return slots


def causal_mask(mask, hides):
    """`hides` tells which entries hide a key. Masks are large and never change, so each is read once."""
    if not marked(mask, "causal"):
        hidden = hides(mask)
        need(hidden.shape == (SIDE, SIDE), f"a mask of {SIDE} by {SIDE}")
        future = torch.ones(SIDE, SIDE, dtype=torch.bool).triu(1)
        need(torch.equal(hidden, future) and mask.count_nonzero() == future.sum(), "a mask of the future alone")
        mark(mask, "causal")


def attend(queries, keys, values, scale, before=None):
    """One sequence, whose last query goes with its last key. A query sees `before` earlier keys, or all."""
    need(0 < len(queries) <= len(keys), "a key for every query")
    grouped = queries.float().unflatten(1, (keys.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys.float()) * scale
    behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
    scores.masked_fill_((behind < 0) | (behind > (len(keys) if before is None else before)), -torch.inf)
    return torch.einsum("hgqk,khd->qhgd", scores.softmax(-1), values.float()).flatten(1, 2).to(queries.dtype)


def attend_paged(query, counts, key_blocks, value_blocks, table, lengths, scale, before=None):
    """Blocks are `[blocks, tokens, ...]`."""
    size = key_blocks.shape[1]
    need(len(table) == len(counts) == len(lengths) and sum(counts) == len(query), "lengths that match the batch")
    need(table.shape[1] * size >= max(lengths), "a table as wide as the longest context")
    need(table.min() >= 0 and table.max() < len(key_blocks), "blocks within the cache")
    outputs = []
    for queries, row, length in zip(query.split(counts), table, lengths, strict=True):
        keys, values = (
            blocks[row[: -(-length // size)]].flatten(0, 1)[:length].reshape(length, -1, query.shape[2])
            for blocks in (key_blocks, value_blocks)
        )
        outputs.append(attend(queries, keys, values, scale, before))
    return torch.cat(outputs)


def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    need(cache_mode == "Norm" and not marked(key_cache, "nz"), "cache_mode Norm for a plain cache")
    dense(key, value, key_cache[0], value_cache[0], dims=3)
    need(key.shape == value.shape and key.shape[1:] == key_cache.shape[2:], "the cache's heads")
    slots = checked_slots(slot_mapping, len(key), key_cache.shape[0] * key_cache.shape[1])
    key_cache.flatten(0, 1)[slots], value_cache.flatten(0, 1)[slots] = key, value


def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask,
    actual_seq_lengths,
    actual_seq_lengths_kv,
    block_table,
    block_size,
    num_heads=1,
    num_key_value_heads=0,
    scale=1.0,
    input_layout="BSH",
    sparse_mode=0,
    pre_tokens=2**31 - 1,
    next_tokens=2**31 - 1,
):
    kv_heads = num_key_value_heads or num_heads
    dense(query, key, value, dims=3)
    need(input_layout == "TND" and query.shape[1] == num_heads, "queries as TND")
    need(query.shape[2] in (64, 128, 192), "a head size of 64, 128 or 192")
    need(num_heads % kv_heads == 0 and num_heads // kv_heads <= 64, "up to 64 query heads to a KV head")
    need(block_size in (128, 256, 384, 512), "a block size that is a multiple of 128, up to 512")
    need(key.shape == value.shape and key.shape[1:] == (block_size, kv_heads * query.shape[2]), "caches as BnBsH")
    need(sparse_mode == 3 or (sparse_mode == 4 and next_tokens == 0), "a causal sparse mode")
    dense(atten_mask, dims=2, dtypes=(torch.int8, torch.uint8, torch.bool))
    causal_mask(atten_mask, lambda mask: mask == 1)
    counts = [end - start for start, end in itertools.pairwise([0, *actual_seq_lengths])]
    need(len(counts) <= 4096 and min(counts) > 0, "up to 4096 cumulative lengths")
    need(sum(-(-length // block_size) for length in actual_seq_lengths_kv) <= len(key), "as many blocks as are listed")
    table, before = integers(block_table, dims=2), pre_tokens if sparse_mode == 4 else None
    return attend_paged(query, counts, key, value, table, actual_seq_lengths_kv, scale, before), torch.empty(0)


def nz_blocks(key_cache, value_cache, kv_heads, head_size):
    """Views of NZ caches as `[blocks, tokens, features / 16, 16]`."""
    dense(key_cache, value_cache, dims=4, dtypes=[torch.float16])
    need(marked(key_cache, "nz") and marked(value_cache, "nz"), "caches in the NZ format")
    _, tiles, size, tile = key_cache.shape
    need(key_cache.shape == value_cache.shape and tile == 16 and tiles * 16 == kv_heads * head_size, "tiles of 16")
    need(size in (64, 128) and size * head_size <= 16384, "kernel blocks of 64 or 128, within 16384 values a head")
    return key_cache.transpose(1, 2), value_cache.transpose(1, 2)


def nnal_queries(query, out, num_heads, num_kv_heads):
    dense(query, out, dims=3, dtypes=[torch.float16])
    need(query.shape == out.shape and query.shape[1] == num_heads and num_heads % num_kv_heads == 0, "matching heads")


def _npu_reshape_and_cache(key, value, key_cache, value_cache, slot_indices):
    dense(key, value, dims=3, dtypes=[torch.float16])
    size = key_cache.shape[2]
    slots = checked_slots(slot_indices, len(key), len(key_cache) * size)
    for blocks, rows in zip(nz_blocks(key_cache, value_cache, *key.shape[1:]), (key, value), strict=True):
        blocks[slots // size, slots % size] = rows.view(len(rows), -1, 16)


def _npu_paged_attention(
    query, key_cache, value_cache, num_kv_heads, num_heads, scale_value, block_table, context_lens, out
):
    nnal_queries(query, out, num_heads, num_kv_heads)
    blocks = nz_blocks(key_cache, value_cache, num_kv_heads, query.shape[2])
    table, lengths = integers(block_table, dims=2), integers(context_lens, dims=1).tolist()
    out.copy_(attend_paged(query, [1] * len(query), *blocks, table, lengths, scale_value))


def _npu_paged_attention_splitfuse_v2(
    query,
    key_cache,
    value_cache,
    block_table,
    context_lens,
    mask,
    seq_len,
    num_kv_heads,
    num_heads,
    scale_value,
    *,
    mask_type=5,
    out,
):
    nnal_queries(query, out, num_heads, num_kv_heads)
    dense(mask, dims=2, dtypes=[torch.float16])
    need(mask_type == 5 and not marked(mask, "nz"), "mask type 5, in the plain format")
    causal_mask(mask, lambda mask: mask == -10000)
    blocks = nz_blocks(key_cache, value_cache, num_kv_heads, query.shape[2])
    table, lengths = integers(block_table, dims=2), integers(context_lens, dims=1).tolist()
    counts = integers(seq_len, dims=1, on_device=False).tolist()
    out.copy_(attend_paged(query, counts, *blocks, table, lengths, scale_value))


def _npu_flash_attention_v3(
    query, key, value, mask, seq_len, scale_value, num_heads, num_kv_heads, *, mask_type=3, out
):
    nnal_queries(query, out, num_heads, num_kv_heads)
    dense(key, value, mask[0], dims=3, dtypes=[torch.float16])
    need(key.shape == value.shape == (len(query), num_kv_heads, query.shape[2]), "a key and a value for each query")
    need(mask_type == 3 and marked(mask, "nz") and mask.shape == (1, 128, SIDE, 16), "mask type 3, in NZ tiles")
    causal_mask(mask, lambda mask: mask[0].transpose(0, 1).flatten(1) <= -60000)
    counts = integers(seq_len, dims=1, on_device=False).tolist()
    need(sum(counts) == len(query), "lengths that sum to the tokens")
    sequences = zip(*(tensor.split(counts) for tensor in (query, key, value)), strict=True)
    out.copy_(torch.cat([attend(*sequence, scale_value) for sequence in sequences]))


def npu_rms_norm(tensor, gamma, epsilon=1e-6):
    dense(tensor, gamma[None], dims=2)
    need(gamma.shape == tensor.shape[1:], "a gamma as wide as the last axis")
    reciprocal = (tensor.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (tensor * reciprocal * gamma).to(tensor.dtype), reciprocal


def npu_rotary_mul(tensor, cos, sin):
    dense(tensor, cos, sin, dims=4)
    batch, tokens, _, size = tensor.shape
    need(cos.shape == sin.shape == (batch, tokens, 1, size), "cos and sin as BS1D")
    need(size % 2 == 0 and size < 896, "an even size below 896")
    first, second = tensor.float().chunk(2, dim=-1)
    return (tensor.float() * cos + torch.cat([-second, first], dim=-1) * sin).to(tensor.dtype)


def npu_apply_rotary_pos_emb(query, key, cos, sin):
    need(query.shape[-1] in (64, 128), "a head size of 64 or 128")
    return query.copy_(npu_rotary_mul(query, cos, sin)), key.copy_(npu_rotary_mul(key, cos, sin))


def npu_swiglu(tensor):
    dense(tensor, dims=2)
    need(tensor.shape[1] % 2 == 0, "an even width")
    gate, up = tensor.float().chunk(2, dim=1)
    return (gate * gate.sigmoid() * up).to(tensor.dtype)


def npu_format_cast(tensor, acl_format):
    need(acl_format == NZ and tensor.dtype == torch.float16 and 1 not in tensor.shape[-2:], "a float16 matrix")
    return mark(tensor.clone(), "nz")


def empty_with_format(size, *, dtype, device, acl_format=2):
    need(acl_format == NZ and dtype == torch.float16, "float16 in the NZ format")
    return mark(torch.full(size, torch.nan, dtype=dtype, device=device), "nz")
