"""Comparisons of a kernel with a reference, which run at small sizes in the interpreter and at real ones on a GPU."""

import numpy as np
import torch

from slotserve.backends.runtime.synthetic import trial_batch

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


def assert_attention_after_context(device, shape, chunks, precision, processors):
    """Every entry behind the window or past the end holds NaN, and so does every block of another cache group."""
    from slotserve.backends.torch.cuda.attention import TritonAttention
    from slotserve.backends.torch.cuda.step import KernelStep

    dtype, rng = getattr(torch, precision), np.random.default_rng(0)
    batch = trial_batch(chunks, 16, groups=shape.group + 1)
    batch.block_tables[: shape.group] = 0
    ours = TritonAttention(shape, 16, device, dtype, processors)
    ours.allocate(batch.block_tables.max() + 1)
    ours.keys.fill_(torch.nan)
    ours.values.fill_(torch.nan)

    def random(*size):
        return torch.from_numpy(rng.standard_normal(size, np.float32)).to(device, dtype)

    new_keys, new_values, expected = [], [], []
    queries = random(len(batch.tokens), shape.heads, shape.head_size)
    for (first, count), table, start in zip(chunks, batch.block_tables[shape.group], batch.starts, strict=False):
        keys, values = random(2, first + count, shape.kv_heads, shape.head_size)
        seen = np.flatnonzero(shape.sees(first, np.arange(first)))
        entries = torch.from_numpy(table[seen // 16] * 16 + seen % 16)
        ours.keys.flatten(0, 1)[entries] = keys[seen]
        ours.values.flatten(0, 1)[entries] = values[seen]
        new_keys.append(keys[first:])
        new_values.append(values[first:])
        expected.append(dense_attention(shape, queries[start : start + count], keys, values))

    inputs = (each.flatten(1) for each in (queries, torch.cat(new_keys), torch.cat(new_values)))
    result = ours(*inputs, KernelStep(batch, device, 16))
    torch.testing.assert_close(result.float(), torch.cat(expected).flatten(1), atol=TOLERANCES[precision], rtol=0)


def dense_attention(shape, queries, keys, values):
    """Of a sequence's last tokens, in float32, a head at a time."""
    positions = torch.arange(len(keys), device=keys.device)
    hidden = ~shape.sees(positions[-len(queries) :, None], positions)
    heads = []
    for head in range(shape.heads):
        kv_head = head * shape.kv_heads // shape.heads
        scores = queries[:, head].float() @ keys[:, kv_head].float().T * shape.scale
        heads.append(scores.masked_fill(hidden, -torch.inf).softmax(1) @ values[:, kv_head].float())
    return torch.stack(heads, dim=1)
