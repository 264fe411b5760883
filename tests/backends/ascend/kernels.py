"""CPU kernels for the vendor's operators. Each refuses whatever its documentation rules out, and computes the rest.

Tensors on the CPU have neither a memory format nor a device to tell them apart, so both are marks on their storage.
"""

import itertools
from functools import partial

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


def attend(queries, keys, values, scale, before=None, causal=True):
    """One sequence, whose last query goes with its last key. A query sees `before` earlier keys, or all."""
    need(0 < (len(queries) if causal else 1) <= len(keys), "a key for every query")
    heads = [tensor.float().transpose(0, 1)[None] for tensor in (queries, keys, values)]
    options = {"is_causal": causal}
    if causal and (before is not None or len(queries) < len(keys)):
        behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        options = {"attn_mask": (behind >= 0) & (behind <= (len(keys) if before is None else before))}
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, scale=scale, enable_gqa=True, **options)
    return mixed[0].transpose(0, 1).to(queries.dtype)


def attend_paged(query, counts, key_blocks, value_blocks, table, lengths, scale):
    sequences = paged_sequences(query, counts, key_blocks, value_blocks, table, lengths)
    return torch.cat([attend(*sequence, scale) for sequence in sequences])


def paged_sequences(query, counts, key_blocks, value_blocks, table, lengths):
    """Each one's queries, keys and values. Blocks are `[blocks, tokens, ...]`."""
    size = key_blocks.shape[1]
    need(len(table) == len(counts) == len(lengths) and sum(counts) == len(query), "lengths that match the batch")
    need(table.shape[1] * size >= max(lengths), "a table as wide as the longest context")
    need(table.min() >= 0 and table.max() < len(key_blocks), "blocks within the cache")
    sequences = []
    for queries, row, length in zip(query.split(counts), table, lengths, strict=True):
        keys, values = (
            blocks[row[: -(-length // size)]].flatten(0, 1)[:length].reshape(length, -1, query.shape[2])
            for blocks in (key_blocks, value_blocks)
        )
        sequences.append((queries, keys, values))
    return sequences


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
    actual_seq_lengths,
    actual_seq_lengths_kv,
    atten_mask=None,
    block_table=None,
    block_size=0,
    num_heads=1,
    num_key_value_heads=0,
    scale=1.0,
    input_layout="BSH",
    sparse_mode=0,
    pre_tokens=2**31 - 1,
    next_tokens=2**31 - 1,
    softmax_lse_flag=False,
    query_rope=None,
    key_rope=None,
):
    kv_heads = num_key_value_heads or num_heads
    dense(query, key, value, dims=3)
    if is_latent := query_rope is not None or key_rope is not None:
        dense(query_rope, key_rope, dims=3, dtypes=(query.dtype,))
        need(query.shape[2] == 512 and key.shape == value.shape and kv_heads == 1, "one latent of 512")
        need(query_rope.shape == (*query.shape[:2], 64) and key_rope.shape == (*key.shape[:2], 64), "ropes of 64")
        need(num_heads in (1, 2, 4, 8, 16, 32, 64, 128), "a power of two of latent heads, up to 128")
        query, key, value = (torch.cat(pair, 2) for pair in ((query, query_rope), (key, key_rope), (value, key_rope)))
    need(input_layout == "TND" and query.shape[1] == num_heads, "queries as TND")
    need(is_latent or query.shape[2] in (64, 128, 192), "a head size of 64, 128 or 192")
    need(is_latent or (num_heads % kv_heads == 0 and num_heads // kv_heads <= 64), "up to 64 query heads to a KV head")
    if sparse_mode == 0:
        need(atten_mask is None, "no mask with sparse mode 0, as TND")
    else:
        need(sparse_mode == 3 or (sparse_mode == 4 and next_tokens == 0), "a causal sparse mode")
        dense(atten_mask, dims=2, dtypes=(torch.int8, torch.uint8, torch.bool))
        causal_mask(atten_mask, lambda mask: mask == 1)
    counts = [end - start for start, end in itertools.pairwise([0, *actual_seq_lengths])]
    need(len(counts) <= 4096 and min(counts) > 0, "up to 4096 cumulative lengths")
    if block_table is None:
        need(key.shape == value.shape == (actual_seq_lengths_kv[-1], kv_heads, query.shape[2]), "keys as TND")
        edges = actual_seq_lengths_kv[:-1]  # without pages, these too are cumulative
        sequences = list(zip(query.split(counts), key.tensor_split(edges), value.tensor_split(edges), strict=True))
    else:
        need(block_size in (128, 256, 384, 512), "a block size that is a multiple of 128, up to 512")
        need(key.shape == value.shape and key.shape[1:] == (block_size, kv_heads * query.shape[2]), "caches as BnBsH")
        listed = sum(-(-length // block_size) for length in actual_seq_lengths_kv)
        need(listed <= len(key), "as many blocks as are listed")
        sequences = paged_sequences(query, counts, key, value, integers(block_table, dims=2), actual_seq_lengths_kv)
    before, causal = pre_tokens if sparse_mode == 4 else None, sparse_mode != 0
    output = torch.cat([attend(*sequence, scale, before, causal) for sequence in sequences])
    output = output[..., :512].contiguous() if is_latent else output
    if not softmax_lse_flag:
        return output, torch.empty(0)
    return output, torch.cat([log_sum_exp(queries, keys, scale, before, causal) for queries, keys, _ in sequences])


def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    actual_seq_qlen,
    actual_seq_kvlen,
    learnable_sink,
    num_query_heads=1,
    softmax_scale=1.0,
    **rest,
):
    dense(learnable_sink, dims=1, dtypes=(torch.bfloat16,))
    need(len(learnable_sink) == num_query_heads and query.shape[2] <= 128, "a sink for each head, of up to 128")
    rest |= {"actual_seq_lengths": actual_seq_qlen, "actual_seq_lengths_kv": actual_seq_kvlen, "scale": softmax_scale}
    output, log_sum = npu_fused_infer_attention_score(
        query, key, value, num_heads=num_query_heads, softmax_lse_flag=True, **rest
    )
    return (output * (log_sum - learnable_sink[:, None]).sigmoid()).to(query.dtype), torch.empty(0)


def log_sum_exp(queries, keys, scale, before, causal):
    """Float32 `[queries, heads, 1]`."""
    scores = torch.einsum("qhgd,khd->qhgk", queries.float().unflatten(1, (keys.shape[1], -1)), keys.float()) * scale
    if causal:
        behind = torch.arange(len(keys) - len(queries), len(keys))[:, None] - torch.arange(len(keys))
        hidden = (behind < 0) | (behind > (len(keys) if before is None else before))
        scores.masked_fill_(hidden[:, None, None], -torch.inf)
    return scores.flatten(1, 2).logsumexp(-1, keepdim=True)


def _npu_fused_infer_attention_score_get_max_workspace(query, key, value, **options):
    return torch.empty(query.numel(), dtype=torch.uint8)


_npu_fused_infer_attention_score_v2_get_max_workspace = _npu_fused_infer_attention_score_get_max_workspace


def into_buffers(attention, query, key, value, *, workspace, out, **options):
    """The `.out` form of the fused `attention`."""
    need(workspace.numel() >= query.numel(), "as large a workspace as was asked for")
    need(out[0].shape == query.shape and out[0].dtype == query.dtype, "an output like the queries")
    out[0].copy_(attention(query, key, value, **options)[0])
    return tuple(out)


def npu_fusion_attention(query, key, value, head_num, input_layout, *options):
    pse, padding_mask, mask, scale, keep_prob, _, _, _, prefix, ends, key_ends = options
    dense(query, key, value, dims=3)
    need(input_layout == "TND" and query.shape[1] == head_num and query.shape[2] <= 768, "queries as TND")
    need(all(option is None for option in (pse, padding_mask, mask, prefix)) and keep_prob == 1, "no mask or dropout")
    need(ends == key_ends and len(ends) <= 1024 and ends[-1] == len(query), "up to 1024 cumulative lengths")
    sequences = zip(*(tensor.tensor_split(ends[:-1]) for tensor in (query, key, value)), strict=True)
    output = torch.cat([attend(*sequence, scale, causal=False) for sequence in sequences])
    statistics = torch.empty(len(query), head_num, 8)
    return output, statistics, statistics.clone(), query.new_empty(0), 0, 0, 0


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
    need(len(counts) <= 2000, "at most 2000 sequences")
    need(num_heads <= 256 and num_heads * query.shape[2] <= 16384, "at most 256 heads, with 16384 values in all")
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


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    need(x1.shape == x2.shape and x1.dtype == x2.dtype, "two tensors alike")
    total = (x1 + x2).contiguous()
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_gelu(tensor, *, approximate="none"):
    need(tensor.dtype in HALVES and approximate in ("none", "tanh"), "half precision, and a known form")
    return torch.ops.aten.gelu(tensor.float(), approximate=approximate).to(tensor.dtype)


def npu_scatter_nd_update_(tensor, indices, updates):
    need(indices.ndim == 2 and indices.shape[1] == 1, "an index of one axis for each update")
    need(updates.shape == (len(indices), *tensor.shape[1:]) and updates.dtype == tensor.dtype, "updates like the rows")
    return tensor.index_copy_(0, checked_slots(indices[:, 0], len(updates), len(tensor)), updates)


def sorted_by_expert(x, expert_idx, active_num, expert_num, held):
    """Each token once for each of its experts in `held`, where each pair went, and each such expert's count."""
    dense(x, dims=2)
    dense(expert_idx, dims=2, dtypes=[torch.int32])
    need(len(x) == len(expert_idx) and active_num in (-1, 0, expert_idx.numel()), "experts for every token")
    need(expert_idx.min() >= 0 and expert_idx.max() < expert_num, "experts below expert_num")
    experts = expert_idx.flatten().long()
    active = (experts >= held.start) & (experts < held.stop)
    order = experts.where(active, expert_num).argsort(stable=True)
    rows = x[order // expert_idx.shape[1]]
    rows[int(active.sum()) :] = torch.nan
    return rows, order.argsort().where(active, -1).int(), experts.bincount(minlength=expert_num)[held.start : held.stop]


def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    active_num,
    expert_num,
    active_expert_range,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
):
    need(expert_tokens_num_flag and 0 <= active_expert_range[0] < active_expert_range[1] <= expert_num, "a range")
    rows, places, counts = sorted_by_expert(x, expert_idx, active_num, expert_num, range(*active_expert_range))
    return rows, places, counts if expert_tokens_num_type == 1 else counts.cumsum(0), torch.empty(len(rows))


def routing_on_310p(x, expert_idx, *, active_num, expert_num, active_expert_range, **ignored):
    """The range only sizes the result, whose counts are always cumulative, and int32."""
    need(x.shape[1] % 16 == 0, "a hidden size that divides by 16")
    need(active_expert_range[1] - active_expert_range[0] == expert_num, "a count for every expert")
    rows, places, counts = sorted_by_expert(x, expert_idx, active_num, expert_num, range(expert_num))
    return rows, places, counts.cumsum(0).int(), torch.empty(expert_num, dtype=torch.int32)


def npu_grouped_matmul(x, weight, *, group_list, split_item=0, group_type=None, group_list_type=0):
    """Rows past the last group are left unwritten."""
    need(len(x) == len(weight) == 1 and split_item in (2, 3) and group_type == 0, "one tensor each, grouped by rows")
    (rows,), (matrices,) = x, weight
    dense(rows, matrices[0], dims=2)
    dense(group_list, dims=1, dtypes=[torch.int64])
    need(len(group_list) == len(matrices) <= 1024, "a size for each of up to 1024 groups")
    need(rows.shape[1] == matrices.shape[1], "weights as [groups, inputs, outputs]")
    need(group_list_type == 0 or len(group_list) > 1, "more than one count")
    ends = (group_list.cumsum(0) if group_list_type == 1 else group_list).tolist()
    need(ends == sorted(ends) and ends[0] >= 0 and ends[-1] <= len(rows), "groups within the rows")
    result = rows.new_full((len(rows), matrices.shape[2]), torch.nan)
    for matrix, (start, end) in zip(matrices, itertools.pairwise([0, *ends]), strict=True):
        result[start:end] = rows[start:end].float() @ matrix.float()
    return [result]


def grouped_matmul_on_310p(x, weight, *, group_list, group_list_type=0, **options):
    need(marked(weight[0], "nz"), "weights in the NZ format")
    need((group_list.sum() if group_list_type == 1 else group_list[-1]) == len(x[0]), "groups that cover every row")
    return npu_grouped_matmul(x, weight, group_list=group_list, group_list_type=group_list_type, **options)


def npu_moe_token_unpermute(permuted_tokens, sorted_indices, probs, *, skips_zeros=True):
    dense(permuted_tokens, probs, dims=2)
    dense(sorted_indices, dims=1, dtypes=[torch.int32])
    need(len(sorted_indices) == probs.numel() and probs.shape[1] <= 512, "a row for each of up to 512 shares a token")
    need(sorted_indices.min() >= 0 and sorted_indices.max() < len(permuted_tokens), "indices within the rows")
    terms = permuted_tokens[sorted_indices].float().unflatten(0, probs.shape) * probs[:, :, None]
    return (terms.where(probs[:, :, None] != 0, 0) if skips_zeros else terms).sum(1).to(probs.dtype)


ON_310P = {
    "npu_moe_init_routing_v2": routing_on_310p,
    "npu_grouped_matmul": grouped_matmul_on_310p,
    "npu_moe_token_unpermute": partial(npu_moe_token_unpermute, skips_zeros=False),  # no source says that it does
}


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
    need(acl_format == NZ and tensor.dtype in (torch.float16, torch.int8), "float16 or int8, to NZ")
    need(1 not in tensor.shape[-2:], "a matrix")
    return mark(tensor.clone(), "nz")


def empty_with_format(size, *, dtype, device, acl_format=2):
    need(acl_format == NZ and dtype == torch.float16, "float16 in the NZ format")
    return mark(torch.full(size, torch.nan, dtype=dtype, device=device), "nz")
