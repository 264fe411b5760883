"""Packed weights on the stand-in's GPU. Their layout is that of Paddle's real CPU `weight_quantize`."""

from functools import partial

import numpy as np
import paddle
import pytest
from paddle.nn.quant import weight_quantize

from slotserve.backends.paddle import PaddleBackend
from slotserve.backends.paddle.gpu import weight_only
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import save_tiny
from tests.support.contract import assert_contract
from tests.support.quantized import save_awq, save_compressed, save_gptq, scheme
from tests.support.rounded import rounded_oracle

from .support import limits_of, warnings_in

SHAPE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "num_attention_heads": 4, "num_hidden_layers": 1}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
MIXED = {
    "v_proj": scheme("W8A16", strategy="channel", group_size=None),
    "k_proj": None,
    "": scheme("W4A16", group_size=64),
}
SERVED = {"tolerance": 0.06, "lengths": [9], "dtype": "float16", "threads": 1, "max_num_seqs": 1, "max_model_len": 64}


@pytest.mark.parametrize("architecture", [75, 80, 86, 89, 90])
@pytest.mark.parametrize("bits", [4, 8])
def test_the_layout_is_paddles_own(architecture, bits):
    largest = 2 ** (bits - 1) - 1
    levels = np.random.default_rng(0).integers(-largest, largest + 1, (192, 128), np.int8)
    levels[:, ::64] = largest
    plain = paddle.to_tensor(np.ascontiguousarray(levels.T, np.float16))
    for group_size, shape in ((-1, [192]), (64, [2, 192])):
        theirs, scales = weight_quantize(plain, f"weight_only_int{bits}", architecture, group_size)
        np.testing.assert_array_equal(weight_only.interleave(levels, bits), theirs.numpy(), strict=True)
        assert list(scales.shape) == shape


@pytest.mark.parametrize(
    "save",
    [
        partial(save_awq, group_size=64, family="qwen2"),
        partial(save_gptq, group_size=64, desc_act=True),
        partial(save_compressed, schemes=MIXED, family="qwen2"),
    ],
    ids=["zeros and biases", "act-order", "mixed"],
)
async def test_a_checkpoint_stays_packed_and_is_replayed(gpu, tmp_path, caplog, save):
    saved = save(tmp_path, **SHAPE)
    await assert_matches_transformers(PaddleBackend(), saved.folder, saved.oracle(), **SERVED)
    assert gpu.kernels.calls["weight_only_int4"]
    assert gpu.graphs.replays > 10
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("quantization", ["int8", "int4"])
async def test_experts_are_rounded_at_load(gpu, tmp_path, caplog, quantization):
    oracle = rounded_oracle(save_tiny(tmp_path, "qwen3_moe", **SHAPE, **EXPERTS), quantization, 64)
    await assert_matches_transformers(PaddleBackend(), tmp_path, oracle, quantization=quantization, **SERVED)
    assert gpu.kernels.calls[f"weight_only_{quantization}"]
    assert warnings_in(caplog) == []


async def test_the_contract_with_an_adapter(gpu, tmp_path):
    saved = save_awq(tmp_path, group_size=64, **SHAPE)
    save_adapter(adapter := tmp_path / "adapter", saved.plain, 1)
    config = {"dtype": "float16", "threads": 1, "max_num_seqs": 4, "max_model_len": 256}
    await assert_contract(PaddleBackend(), saved.folder, adapters={"a": adapter}, **config)


async def test_a_wrong_product_is_not_used(gpu, tmp_path, caplog, monkeypatch):
    interleave = weight_only.interleave
    monkeypatch.setattr(weight_only, "interleave", lambda levels, bits: interleave(levels, bits)[::-1])
    saved = save_awq(tmp_path, group_size=64, **SHAPE)
    await assert_matches_transformers(PaddleBackend(), saved.folder, saved.oracle(), **SERVED)
    *failures, cost = warnings_in(caplog)
    assert {failure.partition(" failed")[0] for failure in failures} == {"weight_only_linear, with 4-bit weights,"}
    assert "widened to float16" in cost


@pytest.mark.parametrize(
    ("capability", "dtype", "options"),
    [((7, 0), "float16", {}), ((9, 0), "float32", {}), ((9, 0), "float16", {"fused_layers": False})],
)
async def test_without_the_operator_the_log_says_what_it_costs(gpu, tmp_path, caplog, capability, dtype, options):
    gpu.capability = capability
    save_tiny(tmp_path, "llama", dtype="float16", **SHAPE)
    await limits_of(tmp_path, options, quantization="int8", dtype=dtype)
    (cost,) = warnings_in(caplog)
    assert f"widened to {dtype}" in cost
