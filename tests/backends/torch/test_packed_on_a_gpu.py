"""Packed weights and the FP8 cache at real sizes, and with the other features. Nothing may fall back, or be widened."""

import pytest
import torch

from slotserve.backends import LoadConfig, Speculation
from slotserve.backends.model import AttentionShape
from slotserve.server.contract import verify_backend
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny

from .helpers import backend, triton_ops
from .kernel_cases import assert_attention_after_context
from .packed_cases import LAYOUTS, assert_experts_match, assert_product_matches, random_experts, random_matrix
from .stand_in import HAS_GPU
from .test_on_a_gpu import nothing_falls_back  # noqa: F401

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")

TOKENS = (1, 16, 50, 256, 2048)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout(kernel_device, layout):
    assert_product_matches(kernel_device, random_matrix(layout, 6144, 4096), "bfloat16", TOKENS, bias=True)


@pytest.mark.parametrize("layout", ["fp8 by rows", "fp8 blocks"])
def test_fp8_products(kernel_device, layout):
    assert_product_matches(kernel_device, random_matrix(layout, 2048, 14336), "bfloat16", TOKENS, fp8=True)


@pytest.mark.parametrize("layout", ["act-order", "mxfp4", "fp8 blocks"])
def test_experts_of_qwen3_30b_a3b(kernel_device, layout):
    ops = triton_ops(kernel_device, "bfloat16", processors=132)
    ops.packing.fp8_products = torch.cuda.get_device_capability() >= (8, 9)
    weights = random_experts([layout] * 3, range(8, 24), 2048, 768)
    assert_experts_match(ops, weights, "silu", 32, 8, (1, 50, 600), 0.08 if layout == "fp8 blocks" else 0.02)


@pytest.mark.parametrize(
    ("family", "quantization", "feature"),
    [
        ("qwen3_moe", "int4", "graphs"),
        ("qwen3_moe", "int8", "weight streaming"),
        ("llama", "int8", "adapters"),
        ("llama", "int4", "speculation"),
    ],
)
async def test_the_contract_when_quantized_at_load(tmp_path, family, quantization, feature):
    save_tiny(model := tmp_path / "model", family, **FAMILIES[family])
    if feature == "adapters":
        save_adapter(tmp_path / "adapter", model, 0)
    settings = {
        "adapters": {"adapters": {"a": tmp_path / "adapter"}},
        "speculation": {"speculation": Speculation("draft", model)},
        "weight streaming": {"gpu_weights_percent": 0.25},
    }
    config = LoadConfig(model=model, dtype="bfloat16", quantization=quantization, **settings.get(feature, {}))
    assert (await verify_backend(backend("cuda"), config)).failures == []


@pytest.mark.parametrize("ranks", [1, 2])
async def test_a_checkpoint_against_transformers(tmp_path, ranks):
    if torch.cuda.device_count() < ranks:
        pytest.skip("needs two GPUs")
    pytest.importorskip("compressed_tensors")
    from tests.support.quantized import save_awq

    saved = save_awq(tmp_path, family="qwen2")
    served = backend("cuda", cuda_graphs=True)
    await assert_matches_transformers(served, saved.folder, saved.oracle(), dtype="float32", tensor_parallel_size=ranks)


@pytest.mark.parametrize("chunks", [[(30_000, 2048), (0, 300), (31_000, 1)], [(32_000, 1)]])
def test_an_fp8_cache_after_a_long_context(kernel_device, chunks):
    shape = AttentionShape(heads=32, kv_heads=8, head_size=128, scale=0.4, group=0, window=None, fp8_cache=True)
    assert_attention_after_context(kernel_device, shape, chunks, "bfloat16", processors=132)


async def test_the_contract_with_an_fp8_cache(tmp_path):
    save_tiny(tmp_path, "llama", dtype="bfloat16")
    served = backend("cuda", kv_dtype="fp8", cuda_graphs=True)
    assert (await verify_backend(served, LoadConfig(model=tmp_path))).failures == []
