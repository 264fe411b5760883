import pytest
import torch

from slotserve.backends.torch import TorchBackend
from slotserve.backends.torch.ops import TorchOps
from tests.support.agreement import assert_matches_transformers
from tests.support.attention import VARIANTS, assert_attention_matches
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.contract import assert_contract


@pytest.mark.parametrize("family", FAMILIES)
async def test_family(tmp_path, family):
    await assert_matches_transformers(TorchBackend(), tmp_path, save_tiny(tmp_path, family, **FAMILIES[family]))


@pytest.mark.parametrize("variant", VARIANTS)
def test_attention(variant):
    assert_attention_matches(TorchOps(torch.device("cpu"), "float32"), torch.from_numpy, torch.Tensor.numpy, variant)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
async def test_contract(tmp_path, dtype):
    save_tiny(tmp_path, "llama", dtype="bfloat16")
    await assert_contract(TorchBackend(), tmp_path, dtype=dtype)
