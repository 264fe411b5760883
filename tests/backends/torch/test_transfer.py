"""KV in and out of torch's caches."""

import numpy as np
import pytest

from slotserve.backends.torch.runner import AcceleratorRunner
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.engines import cpu
from tests.support.plain import save_plain
from tests.support.transfer import PREFIX, assert_exchanges, assert_same_bits, driving, expected_logprobs

from .helpers import backend
from .stand_in import skip_kernel_checks


@pytest.mark.parametrize(
    ("options", "dtype", "of_cache", "tolerance"),
    [
        ({}, "float32", "float32", 1e-4),
        ({}, "float16", "float16", 3e-3),
        ({}, "bfloat16", "bfloat16", 3e-2),
        ({"kv_dtype": "fp8"}, "float32", "float8_e4m3fn", 0.1),
    ],
)
async def test_each_dtype(plain_model, options, dtype, of_cache, tolerance):
    await assert_exchanges(backend(**options), plain_model, dtype=dtype, dtype_of_cache=of_cache, tolerance=tolerance)


@pytest.mark.parametrize("family", ["gemma4_text", "deepseek_v3", "qwen3_next"])
async def test_each_kind_of_layer(tmp_path, family):
    save_tiny(tmp_path, family, **FAMILIES[family])
    await assert_exchanges(backend(), tmp_path, dtype="float32")


async def test_streamed_weights_with_a_window_and_sinks(plain_model):
    await assert_exchanges(backend(), plain_model, gpu_weights_percent=0.0, attention_window=40, sink_tokens=3)


async def test_torch_and_the_c_kernels_feed_each_other(plain_model):
    async with driving(backend(), plain_model) as torch, driving(cpu(), plain_model) as kernels:
        assert torch.limits.cache_identity == kernels.limits.cache_identity
        for source, target in ((torch, kernels), (kernels, torch)):
            logprobs = await target.go_on_from(await source.prefill())
            np.testing.assert_allclose(logprobs, expected_logprobs(plain_model), atol=1e-3)


async def test_cuda_graphs_see_what_is_written(tmp_path, cuda, monkeypatch, warnings):
    skip_kernel_checks(monkeypatch)
    model = save_plain(tmp_path, num_hidden_layers=1, num_key_value_heads=1)
    async with driving(cpu(isa="numpy"), model) as reference:
        kv = await reference.prefill()
    async with driving(backend("cuda"), model, dtype="float32", max_num_batched_tokens=1, max_num_seqs=1) as ours:
        monkeypatch.setattr(AcceleratorRunner, "forward", None)  # so only a graph can run the step
        await ours.write(kv)
        np.testing.assert_allclose(await ours.step(PREFIX, PREFIX + 1), expected_logprobs(model)[:1], atol=1e-3)
        assert_same_bits(await ours.read(), kv)
    assert warnings() == []
