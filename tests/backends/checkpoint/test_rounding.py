"""`--quantization` on the backends that round into the shared form."""

import gguf
import ml_dtypes
import numpy as np
import pytest

from slotserve.backends.checkpoint.quantized.rounding import round_to_int4, round_to_int8
from slotserve.backends.torch.ops import TorchOps
from tests.backends.torch.helpers import backend as torch_backend
from tests.backends.torch.parallel import test_shards
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import save_tiny
from tests.support.contract import assert_contract
from tests.support.rounded import rounded_oracle

EXPERTS = {
    "hidden_size": 64,
    "head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "intermediate_size": 96,
}


@pytest.fixture
def weight(monkeypatch):
    monkeypatch.setattr("slotserve.backends.checkpoint.quantized.rounding._ROUNDED_AT_ONCE", 500)
    values = np.random.default_rng(0).standard_normal((13, 96)).astype(ml_dtypes.bfloat16)
    values[3] = 0
    return values


@pytest.mark.parametrize("inputs", [96, 75, 1])
def test_each_weight_is_within_a_step_however_the_inputs_are_cut(weight, inputs):
    part = weight[:, -inputs:]
    largest = np.abs(weight.astype(np.float32)).max(1, keepdims=True)
    assert (np.abs(round_to_int8(part).dense() - part) <= largest / 253.9).all()
    assert (np.abs(round_to_int4(part, 32).dense() - part) <= largest / 7.99).all()


def test_int4_is_as_close_as_q4_0(weight):
    plain, kind = weight.astype(np.float32), gguf.GGMLQuantizationType.Q4_0
    theirs, ours = gguf.dequantize(gguf.quantize(plain, kind), kind), round_to_int4(weight, 32)
    np.testing.assert_allclose(np.abs(ours.dense() - plain), np.abs(theirs - plain), atol=1e-6)
    assert ours.nbytes == weight.size * 4.5 / 8


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_weight_that_is_no_number_is_not_hidden(weight, value):
    weight[5, 7] = value
    with np.errstate(invalid="ignore"):
        for matrix in (round_to_int8(weight), round_to_int4(weight, 32)):
            assert np.flatnonzero(~np.isfinite(matrix.dense()).all(1)).tolist() == [5]


@pytest.mark.parametrize("quantization", ["int8", "int4"])
async def test_torch_serves_the_rounded_weights_and_keeps_them_packed(tmp_path, quantization, caplog):
    oracle = rounded_oracle(save_tiny(tmp_path, "qwen3_moe", **EXPERTS), quantization)
    await assert_matches_transformers(torch_backend(), tmp_path, oracle, lengths=[20], quantization=quantization)
    assert "widened" not in caplog.text


async def test_the_contract_takes_the_bounds_of_int8(tmp_path):
    save_tiny(tmp_path, "llama")
    await assert_contract(torch_backend(), tmp_path, quantization="int8", max_model_len=256)


@pytest.mark.parametrize("whole_experts", [False, True])
def test_ranks_that_are_cut_between_groups_round_as_one_device_does(tmp_path, monkeypatch, whole_experts):
    monkeypatch.setattr(TorchOps, "quantization", "int4")
    monkeypatch.setattr(TorchOps, "packed_weights", True)
    shape = {**EXPERTS, "intermediate_size": 128}
    test_shards.assert_agrees(
        tmp_path, rounded_oracle(save_tiny(tmp_path, "qwen3_moe", **shape), "int4"), 2, 1, whole_experts
    )
