"""`--quantization`, against transformers on weights that were rounded alike."""

import pytest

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
