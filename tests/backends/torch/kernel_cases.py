"""Comparisons of a kernel with a reference, which run at small sizes in the interpreter and at real ones on a GPU."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.nn import functional

from slotserve.backends.machine.host import untouched
from slotserve.backends.model import Choices
from slotserve.backends.runtime.synthetic import trial_batch

from .stand_in import HAS_GPU

TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}
PRECISIONS = list(TOLERANCES)[: 3 if HAS_GPU else 2]  # the interpreter has no bfloat16 arithmetic
ACTIVATIONS = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


def assert_attention_after_context(device, shape, chunks, precision, processors):
    """Every entry behind the window or past the end holds NaN, and so does every block of another cache group."""
    from slotserve.backends.torch.cuda.attention import TritonAttention
    from slotserve.backends.torch.cuda.step import KernelStep

    dtype, rng = getattr(torch, precision), np.random.default_rng(0)
    batch = trial_batch(chunks, 16, groups=shape.group + 1)
    batch.block_tables[: shape.group] = 0
    ours = TritonAttention(shape, 16, device, dtype, processors)
    ours.allocate(batch.block_tables.max() + 1)
    for cache in ours.caches:
        cache.copy_(ours.encode(torch.tensor(torch.nan)))

    def random(*size):
        return torch.from_numpy(rng.standard_normal(size, np.float32)).to(device, dtype)

    new_keys, new_values, expected = [], [], []
    queries = random(len(batch.tokens), shape.heads, shape.head_size)
    for (first, count), table, start in zip(chunks, batch.block_tables[shape.group], batch.starts, strict=False):
        keys, values = random(2, first + count, shape.kv_heads, shape.head_size)
        seen = np.flatnonzero(shape.sees(first, np.arange(first)))
        entries = torch.from_numpy(table[seen // 16] * 16 + seen % 16)
        values = keys[..., -shape.value_size :] if shape.value_size else values
        ours.keys.flatten(0, 1)[entries] = ours.encode(keys[seen])
        ours.values.flatten(0, 1)[entries] = ours.encode(values[seen])
        new_keys.append(keys[first:])
        new_values.append(values[first:])
        if shape.fp8_cache:
            keys, values = (each.to(torch.float8_e4m3fn).float() for each in (keys, values))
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
        scores = (scores / shape.soft_cap).tanh() * shape.soft_cap if shape.soft_cap else scores
        sink = shape.sink_logits[head] if shape.sink_logits else -torch.inf
        weights = functional.pad(scores.masked_fill(hidden, -torch.inf), (0, 1), value=sink).softmax(1)
        heads.append(weights[:, :-1] @ values[:, kv_head].float())
    return torch.stack(heads, dim=1)


def random_experts(device, precision, held, hidden_size, inner_size):
    """Stacked weights with which outputs are of the order of 1."""
    generator, dtype = torch.Generator(device).manual_seed(0), getattr(torch, precision)
    sizes = [(len(held), 2 * inner_size, hidden_size), (len(held), hidden_size, inner_size)]
    return [torch.randn(size, generator=generator, device=device, dtype=dtype).div_(size[2] ** 0.5) for size in sizes]


def assert_experts_match(gate_up, down, held, activation, chosen):
    """Against a loop over the experts in float32. `chosen` is `[tokens, per_token]`. Gives the result."""
    from slotserve.backends.torch.cuda.experts import TritonExperts

    device, generator = down.device, torch.Generator().manual_seed(1)
    chosen = torch.as_tensor(chosen).to(device)
    hidden = torch.randn(len(chosen), down.shape[1], generator=generator).to(device, down.dtype)
    shares = torch.rand(chosen.shape, generator=generator).softmax(1).to(device)
    expected = torch.zeros(hidden.shape, device=device)
    for expert in set(chosen.flatten().tolist()).intersection(held):
        tokens, ranks = torch.where(chosen == expert)
        gate, up = (hidden[tokens].float() @ gate_up[expert - held.start].float().T).chunk(2, dim=1)
        term = (ACTIVATIONS[activation](gate) * up) @ down[expert - held.start].float().T
        expected.index_add_(0, tokens, term * shares[tokens, ranks, None])
    result = TritonExperts(gate_up, down, held, activation)(hidden, Choices(chosen, shares))
    tolerance = TOLERANCES[str(down.dtype).removeprefix("torch.")]
    torch.testing.assert_close(result.float(), expected, atol=tolerance, rtol=0)
    return result


def random_choices(tokens, experts, per_token):
    return np.random.default_rng(tokens).random((tokens, experts)).argsort(axis=1)[:, :per_token]


def beyond_int32(device, count):
    """Zeros in float16. Without a GPU, only the pages that are written take memory."""
    if HAS_GPU:
        if torch.cuda.mem_get_info()[0] < 3 * count:
            pytest.skip("needs 11 GiB of GPU memory")
        return torch.zeros(count, dtype=torch.float16, device=device)
    return torch.from_numpy(untouched([count], np.float16))
