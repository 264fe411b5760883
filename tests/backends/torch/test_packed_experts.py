"""Experts whose weights stay packed, and whole models of packed weights on CUDA."""

import pytest
import torch

from slotserve.backends import StartupError
from slotserve.backends.model import ClampedSwiglu
from tests.support.agreement import assert_matches_transformers
from tests.support.engines import running_engine
from tests.support.quantized import save_gptq

from .helpers import backend, triton_ops
from .packed_cases import assert_experts_match, random_experts, random_matrix
from .stand_in import HAS_GPU, skip_kernel_checks

# Rows that no held expert wrote pass through the gate, and are never read.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SMALL = {"dtype": "float32", "max_num_batched_tokens": 4, "max_num_seqs": 1, "max_model_len": 16, "kv_cache_tokens": 64}


def test_gpt_oss_experts_pass_their_check(kernel_device, warnings):
    weights = random_experts(["mxfp4"] * 3, range(1, 3), 64, 32, biased=True)
    assert_experts_match(triton_ops(kernel_device), weights, ClampedSwiglu(2, 1.7), 4, 2, [1, 40], 1e-4)
    assert warnings() == []


@pytest.mark.parametrize(
    ("layouts", "hidden_size", "tokens"),
    [(["q4_k", "q6_k", "nvfp4"], 32, [1, 40, 140]), (["act-order"] * 3, 48, [3]), (["awq"] * 3, 1030, [1])],
    ids=["mixed, in every tiling", "an order for each expert", "split inputs"],
)
def test_experts(kernel_device, monkeypatch, layouts, hidden_size, tokens):
    skip_kernel_checks(monkeypatch)
    weights = random_experts(layouts, range(1, 3), hidden_size, 40, biased=True)
    assert_experts_match(triton_ops(kernel_device, "float16", processors=132), weights, "silu", 3, 2, tokens, 1e-2)


def test_fp8_experts(kernel_device, monkeypatch):
    """The tolerance is for rounding the activations, which the reference does not."""
    if HAS_GPU and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8 products")
    skip_kernel_checks(monkeypatch)
    ops = triton_ops(kernel_device, "float16")
    ops.packing.fp8_products = True
    assert_experts_match(ops, random_experts(["fp8 blocks"] * 3, range(2), 160, 32), "silu", 3, 2, [3], 0.08)
    assert ops.coarsest_precision == "int8"


@pytest.mark.parametrize("packed_weights", [None, True])
def test_experts_of_several_formats_fall_back(kernel_device, monkeypatch, packed_weights):
    skip_kernel_checks(monkeypatch)
    ops = triton_ops(kernel_device)
    ops.packed_weights = packed_weights
    weights = random_experts(["awq"] * 3, range(2), 32, 32)
    ops.quantized_experts(weights._replace(down=[weights.down[0], random_matrix("q6_k", 32, 32)]), "silu")
    assert (ops.widened_weights > 0, ops.graph_obstacle is None) == (not packed_weights,) * 2


def test_wrong_kernels_for_experts_are_not_used(kernel_device, monkeypatch, warnings):
    from slotserve.backends.torch.cuda import packed_experts

    call = packed_experts.Stack.__call__
    monkeypatch.setattr(packed_experts.Stack, "__call__", lambda self, *rest: call(self._replace(orders=None), *rest))
    ops = triton_ops(kernel_device)
    ops.quantized_experts(random_experts(["awq", "awq", "act-order"], range(2), 32, 32), "silu")
    assert [text.split(" failed")[0] for text in warnings()] == ["Triton 4-bit experts"]
    assert ops.widened_weights == 2 * 3 * 32 * 32


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    shape = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1, "hidden_size": 32}
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 32, "mlp_only_layers": []}
    folder = tmp_path_factory.mktemp("gptq")
    return save_gptq(folder, group_size=16, desc_act=True, family="qwen3_moe", **shape, **experts)


async def test_streamed_layers_stay_packed(saved, cuda, monkeypatch, warnings):
    skip_kernel_checks(monkeypatch)
    await assert_matches_transformers(
        backend("cuda"), saved.folder, saved.oracle(), lengths=[3], gpu_weights_percent=0, **SMALL
    )
    assert warnings() == []


async def test_packed_weights_can_be_turned_off(saved, cuda, monkeypatch, warnings):
    skip_kernel_checks(monkeypatch)
    async with running_engine(backend("cuda", packed_weights=False, cuda_graphs=False), saved.folder, **SMALL):
        assert ["widened" in text for text in warnings()] == [True]


@pytest.mark.parametrize(
    ("device", "options", "settings", "message"),
    [
        ("cuda", {"fp8_products": True}, {}, "needs compute capability 8.9, a 16-bit dtype"),
        ("cpu", {"fp8_products": True}, {}, "needs a CUDA device"),
        ("cpu", {"packed_weights": False}, {"quantization": "int8"}, "saves nothing"),
    ],
)
async def test_options_that_cannot_be_honoured(saved, cuda, device, options, settings, message):
    with pytest.raises(StartupError, match=message):
        async with running_engine(backend(device, **options), saved.folder, **SMALL, **settings):
            pass
