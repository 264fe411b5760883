"""The fused kernels of Paddle's GPU build, in NumPy. They lie beneath Paddle's own Python functions, which still run.

Each takes the parameters of its C++ declaration, and refuses what the CUDA source refuses or silently gets wrong.
"""

import ctypes
import math
from collections import Counter
from functools import lru_cache
from itertools import pairwise

import ml_dtypes
import numpy as np
import paddle
from paddle import to_tensor
from paddle._C_ops import weight_quantize

HALVES = (paddle.float16, paddle.bfloat16)
HOST = "in host memory"  # the name of a tensor that was made on the CPU, since here they all are
NAMES = (
    "flash_attn_unpadded",
    "flash_attn_v3_varlen",
    "block_multihead_attention_",
    "fused_rms_norm_quant",
    "fused_rotary_position_embedding",
    "weight_only_linear",
)
_SHARED_KIB = {(8, 0): 163, (8, 6): 99, (8, 9): 99, (9, 0): 227, (10, 0): 227, (12, 0): 99}


def memory(tensor):
    """The tensor's own bytes, as an array."""
    assert tensor.is_contiguous()
    name = str(tensor.dtype).removeprefix("paddle.")
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    raw = (ctypes.c_byte * (math.prod(tensor.shape) * dtype.itemsize)).from_address(tensor.data_ptr())
    return np.frombuffer(raw, dtype).reshape(list(tensor.shape))


def _floats(tensor):
    return memory(tensor).astype(np.float32)


def _like(model, array):
    rounded = np.ascontiguousarray(array.astype(memory(model).dtype))
    return to_tensor(rounded.view(np.uint16) if model.dtype == paddle.bfloat16 else rounded)


def _attend(q, k, v, scale, visible=True):
    """`[queries, heads, size]`, from keys and values of `[keys, kv_heads, size]`."""
    k, v = (np.repeat(each, q.shape[1] // each.shape[1], axis=1).transpose(1, 0, 2) for each in (k, v))
    scores = np.where(visible, q.transpose(1, 0, 2) @ k.transpose(0, 2, 1) * scale, -np.inf)
    weights = np.exp(scores - scores.max(axis=2, keepdims=True))
    return (weights / weights.sum(axis=2, keepdims=True) @ v).transpose(1, 0, 2)


def stored_levels(weight, bits):
    """In the order that they are stored in."""
    raw = weight.view(np.uint8).ravel()
    return (raw if bits == 8 else np.stack([raw & 15, raw >> 4], 1).ravel()).astype(np.int32) - 2 ** (bits - 1)


@lru_cache
def _places(outputs, inputs, bits, arch):
    """Where each weight is stored. Paddle's own CPU `weight_quantize` shows that, given its number digit by digit.

    The first input of each output holds the largest level, which makes every scale 1. Then the last one does.
    """
    numbers, largest = np.arange(outputs * inputs).reshape(outputs, inputs), 2 ** (bits - 1) - 1
    held = np.full(numbers.size, -1)
    for pinned in (0, -1):
        found = np.zeros(numbers.size, np.int64)
        for digit in range(math.ceil(math.log(numbers.size, 7))):
            levels = numbers // 7**digit % 7
            levels[:, pinned] = largest
            weight, _ = weight_quantize(
                to_tensor(np.ascontiguousarray(levels.T, np.float16)), f"weight_only_int{bits}", arch, -1
            )
            stored = stored_levels(memory(weight), bits)
            found += stored * 7**digit
        held = np.where(stored == largest, held, found)
    assert np.array_equal(np.sort(held), numbers.ravel())
    return held.argsort().reshape(outputs, inputs)


class Kernels:
    def __init__(self, gpu):
        self._gpu = gpu
        self.alignment = "top-left"  # of FlashAttention 2's causal mask
        self.largest_offset = 2**31
        self.calls = Counter()  # sequences by operator and kind; for the layers, calls by operator

    def weight_only_linear(self, x, weight, bias, weight_scale, weight_dtype, arch, group_size):
        bits, inputs = {"int8": 8, "int4": 4}[weight_dtype], weight.shape[1]
        outputs = weight.shape[0] * 8 // bits
        assert divmod(arch, 10) == self._gpu.capability
        assert arch in (75, 80, 86, 89, 90)
        assert (x.dtype in HALVES, weight.dtype, weight_scale.dtype) == (True, paddle.int8, x.dtype)
        assert bias is None or (bias.dtype, list(bias.shape)) == (x.dtype, [outputs])
        assert (x.shape[-1], inputs % 64, outputs % 64) == (inputs, 0, 0)
        assert list(weight_scale.shape) == ([outputs] if group_size == -1 else [inputs / group_size, outputs])
        levels = stored_levels(memory(weight), bits)[_places(outputs, inputs, bits, arch)]
        scales = _floats(weight_scale).reshape(-1, outputs).T
        weights = (levels.reshape(*scales.shape, -1) * scales[..., None]).reshape(outputs, inputs)
        self.calls[f"weight_only_{weight_dtype}"] += 1
        return _like(x, _floats(x) @ weights.T + (0 if bias is None else _floats(bias)))

    def flash_attn_unpadded(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, fixed_seed_offset, attn_mask, max_seqlen_q, max_seqlen_k, scale,
        dropout, causal, return_softmax, is_test, rng_name,
    ):  # fmt: skip
        assert self._gpu.capability >= (8, 0)
        assert (fixed_seed_offset, attn_mask, dropout, return_softmax, is_test) == (None, None, 0, False, True)

        def visible(queries, keys):
            diagonal = {"top-left": 0, "bottom-right": keys - queries}[self.alignment]
            return np.tri(queries, keys, diagonal, bool) if causal else True

        return self._flash("flash 2", q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, visible)

    def flash_attn_v3_varlen(
        self, q, k, v, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, qv, q_descale, k_descale, v_descale,
        max_seqlen_q, max_seqlen_k, softmax_scale, causal, window_size_left, window_size_right, softcap, num_splits,
        manual_set_pack_gqa, pack_gqa, sm_margin,
    ):  # fmt: skip
        if self._gpu.capability != (9, 0):
            raise RuntimeError("(Unavailable) FlashAttention-3 only supports Hopper GPUs.")
        assert all(each is None for each in (seqused_q, seqused_k, qv, q_descale, k_descale, v_descale))
        assert (softcap, num_splits, manual_set_pack_gqa, pack_gqa, sm_margin) == (0, 1, False, False, 0)
        right = 0 if causal else window_size_right

        def visible(queries, keys):
            ahead = np.arange(keys) - np.arange(keys - queries, keys)[:, None]
            return ((right < 0) | (ahead <= right)) & ((window_size_left < 0) | (-ahead <= window_size_left))

        lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
        return self._flash("flash 3", q, k, v, *lengths, softmax_scale, visible)

    def _flash(self, name, query, key, value, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, scale, visible):
        assert query.dtype == key.dtype == value.dtype
        assert query.dtype in HALVES
        assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == paddle.int32
        assert [type(each) for each in (max_seqlen_q, max_seqlen_k, scale)] == [int, int, float]
        (tokens, heads, size), (context, kv_heads, key_size) = query.shape, key.shape
        assert key.shape == value.shape
        assert (key_size, size % 8, heads % kv_heads) == (size, 0, 0)
        assert size <= 256
        query_starts, key_starts = memory(cu_seqlens_q), memory(cu_seqlens_k)
        assert (query_starts[0], query_starts[-1], key_starts[0], key_starts[-1]) == (0, tokens, 0, context)
        assert (np.diff(query_starts).max(), np.diff(key_starts).max()) == (max_seqlen_q, max_seqlen_k)

        q, k, v = map(_floats, (query, key, value))
        output = np.empty_like(q)
        for (q0, q1), (k0, k1) in zip(pairwise(query_starts), pairwise(key_starts), strict=True):
            output[q0:q1] = _attend(q[q0:q1], k[k0:k1], v[k0:k1], scale, visible(q1 - q0, k1 - k0))
            self.calls[name, "decode" if q1 - q0 == 1 else "start" if q1 - q0 == k1 - k0 else "continuation"] += 1
        return _like(query, output), None

    def block_multihead_attention_(
        self, qkv, key_cache, value_cache, seq_lens_encoder, seq_lens_decoder, seq_lens_this_time, padding_offsets,
        cum_offsets, cu_seqlens_q, cu_seqlens_k, block_tables, pre_key_cache, pre_value_cache, rope_emb, mask, tgt_mask,
        cache_k_quant_scales, cache_v_quant_scales, cache_k_dequant_scales, cache_v_dequant_scales, qkv_out_scale,
        qkv_bias, out_shift, out_smooth, max_enc_len_this_time, max_dec_len_this_time, max_seq_len, block_size,
        use_neox_style, dynamic_cachekv_quant, quant_round_type, quant_max_bound, quant_min_bound, out_scale,
        compute_dtype, rope_theta,
    ):  # fmt: skip
        """Only its decoding half."""
        assert qkv.dtype == key_cache.dtype == value_cache.dtype
        assert qkv.dtype in HALVES
        assert all(each is None for each in (pre_key_cache, rope_emb, tgt_mask, cache_k_quant_scales, qkv_bias))
        count = cum_offsets.shape[0]
        _, kv_heads, stored_block_size, size = key_cache.shape
        if block_size not in (1, 32, 64, 128) or size not in (32, 64, 96, 128):
            raise NotImplementedError(f"(Unimplemented) block_size = {block_size}, Dim_head = {size} is unsupported!")
        assert (stored_block_size, key_cache.shape) == (block_size, value_cache.shape)
        shapes = [
            *[(each, [count, 1]) for each in (seq_lens_encoder, seq_lens_decoder, seq_lens_this_time)],
            *[(each, [count + 1, 1]) for each in (cu_seqlens_q, cu_seqlens_k)],
            (padding_offsets, [qkv.shape[0]]),
            (cum_offsets, [count]),
            (block_tables, [count, block_tables.shape[1]]),
        ]
        assert all((each.dtype, list(each.shape)) == (paddle.int32, shape) for each, shape in shapes)
        assert all(each.name != HOST for each, _ in shapes)
        assert max_enc_len_this_time.name == max_dec_len_this_time.name == HOST
        assert memory(max_enc_len_this_time).item() == 0
        longest, tables = memory(max_dec_len_this_time).item(), memory(block_tables)
        if 4 * (longest + 1 + tables.shape[1]) + 512 > _SHARED_KIB[self._gpu.capability] * 1024:
            raise RuntimeError("(Unavailable) cudaFuncSetAttribute() returned error invalid argument")

        heads = _floats(qkv).reshape(qkv.shape[0], -1, size)
        q, fresh = heads[:, : -2 * kv_heads], np.split(heads[:, -2 * kv_heads :], 2, axis=1)
        caches = memory(key_cache), memory(value_cache)
        output = np.full_like(q, np.nan)  # a row that is passed over stays as the allocator left it
        writes = []
        for sequence, cached in enumerate(memory(seq_lens_decoder)[:, 0].tolist()):
            if cached == 0 or longest == 0 or self._gpu.graphs.is_capturing:
                continue
            table = tables[sequence, : cached // block_size + 1]
            overflows = (table.max() + 1) * kv_heads * block_size * size > self.largest_offset
            if cached > longest or len(table) * block_size <= cached or overflows:
                self._gpu.die()
            row = sequence * max_seq_len - memory(cum_offsets)[sequence]
            earlier = (each[table].transpose(0, 2, 1, 3).reshape(-1, kv_heads, size)[:cached] for each in caches)
            k, v = (
                np.concatenate([old.astype(np.float32), new[row][None]])
                for old, new in zip(earlier, fresh, strict=True)
            )
            output[row] = _attend(q[row][None], k, v, size**-0.5)[0]
            writes.append((table[-1], cached % block_size, row))
            self.calls["paged", "decode"] += 1
        for block, offset, row in writes:  # sequences run at once, so none can count on another's
            for cache, new in zip(caches, fresh, strict=True):
                cache[block, :, offset] = new[row]
        return _like(qkv, output.reshape(len(output), -1)), qkv, key_cache, value_cache

    def fused_rms_norm_quant(
        self, x, bias, residual, norm_weight, norm_bias, epsilon, begin_norm_axis, quant_scale, quant_round_type,
        quant_max_bound, quant_min_bound,
    ):  # fmt: skip
        assert (bias, norm_bias, quant_scale) == (None, None, -1)
        assert x.dtype == norm_weight.dtype
        assert [math.prod(x.shape[begin_norm_axis:])] == list(norm_weight.shape)
        total = _floats(x)
        if residual is not None:
            assert (residual.dtype, residual.shape) == (x.dtype, x.shape)
            total = total + _floats(residual)
        self.calls["norm" if residual is None else "add_norm"] += 1
        rows = total.reshape(-1, norm_weight.shape[0])
        normalised = rows / np.sqrt((rows * rows).mean(axis=1, keepdims=True) + epsilon) * _floats(norm_weight)
        return _like(x, normalised.reshape(total.shape)), None if residual is None else _like(x, total)

    def fused_rotary_position_embedding(
        self, q, k, v, sin, cos, position_ids, use_neox_rotary_style, time_major, rotary_emb_base
    ):
        assert (v, position_ids, time_major) == (None, None, False)
        assert q.dtype == k.dtype == sin.dtype == cos.dtype
        _, tokens, _, size = q.shape
        assert list(sin.shape) == list(cos.shape) == [1, tokens, 1, size]
        self.calls["rotary"] += 1
        features = np.arange(size)
        partners = features ^ 1 if use_neox_rotary_style else (features + size // 2) % size

        def turn(tensor):
            values = _floats(tensor)
            return _like(q, values * _floats(cos) + values[..., partners] * np.sign(features - partners) * _floats(sin))

        return turn(q), turn(k), None
