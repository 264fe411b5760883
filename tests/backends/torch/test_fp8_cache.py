"""`kv_dtype=fp8`."""

import numpy as np
import pytest
import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from slotserve.backends.model import AttentionShape, RotaryShape
from slotserve.backends.runtime.context_share import ContextShare
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.backends.torch.ops import TorchOps
from tests.support.checkpoints import oracle_logprobs, save_tiny
from tests.support.engines import generate, running_engine

from .helpers import backend, download, triton_ops
from .kernel_cases import PRECISIONS, assert_attention_after_context
from .stand_in import skip_kernel_checks

SIZES = {"heads": 2, "kv_heads": 1, "head_size": 16, "scale": 0.3, "window": None, "group": 0}


def rounding_attention(module, queries, keys, values, mask, **others):
    keys, values = (each.to(torch.float8_e4m3fn).float() for each in (keys, values))
    return sdpa_attention_forward(module, queries, keys, values, mask, **others)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
async def test_a_model_follows_transformers_with_rounded_keys_and_values(tmp_path, cuda, monkeypatch, device, warnings):
    """By the mean error, since a value that lies between two codes may go either way."""
    skip_kernel_checks(monkeypatch)
    oracle = save_tiny(tmp_path, "llama", num_hidden_layers=1, num_key_value_heads=1)
    sizes = {"max_num_batched_tokens": 3, "max_num_seqs": 1, "max_model_len": 16, "kv_cache_tokens": 64}
    async with running_engine(backend(device, kv_dtype="fp8"), tmp_path, dtype="float32", **sizes) as engine:
        output = await generate(engine, range(5, 10), max_tokens=2, seed=0, logprobs=0, prompt_logprobs=True)
        assert engine.limits.precision == "int8"
    tokens = [*range(5, 10), *output.tokens]
    ours = [entry.logprob for entry in (*output.prompt_logprobs, *output.logprobs)]

    def error():
        return np.abs(oracle_logprobs(oracle, tokens)[range(6), tokens[1:]] - ours).mean()

    unrounded = error()
    monkeypatch.setitem(AttentionInterface._global_mapping, "sdpa", rounding_attention)
    oracle.set_attn_implementation("sdpa")
    assert error() < unrounded / 10
    assert warnings() == []


@pytest.mark.parametrize("options", [{}, {"head_size": 40, "value_size": 32}], ids=["plain", "latent"])
def test_attention(kernel_device, options):
    shape = AttentionShape(**SIZES | options, fp8_cache=True)
    assert_attention_after_context(kernel_device, shape, [(140, 9), (70, 1)], PRECISIONS[-1], processors=4)


def test_the_kernels_pass_their_checks_and_the_cache_is_half_the_size(kernel_device, warnings):
    ops, shape = triton_ops(kernel_device, "float16"), AttentionShape(**SIZES)
    plain = TorchOps.attention(ops, shape)
    ops.fp8_cache = True
    attention = ops.attention(shape)
    angles = np.random.default_rng(0).uniform(-1, 1, (20, 16)).astype(np.float32)
    ops.rotary_attention(ops.rotary(angles, RotaryShape(2, 1, 16)), attention)
    ops.share_context(ContextShare(rank=0, ranks=2, interleave=1))
    assert attention.block_bytes == ops.partial_attention(shape).block_bytes == plain.block_bytes / 2
    assert (ops.graph_obstacle, warnings()) == (None, [])


def test_what_is_out_of_range_saturates(kernel_device, monkeypatch):
    skip_kernel_checks(monkeypatch)
    values = np.float32([[1e4, -1e4, 465, np.inf, 2**-9, 2**-11, *range(10)]])
    for ops in (triton_ops(kernel_device), TorchOps(kernel_device, "float32")):
        ops.fp8_cache = True
        attention = ops.attention(AttentionShape(**SIZES | {"heads": 1}))
        attention.allocate(4)
        zeros, step = ops.weight(np.zeros_like(values)), ops.prepare(trial_batch([(0, 1)], 16))
        result = download(attention(zeros, zeros, ops.weight(values), step))
        assert result.tolist() == [[448, -448, 448, 448, 2**-9, 0, *range(10)]]
