"""Integer weights that stay packed."""

from functools import cache, partial

import numpy as np
import pytest
import torch

from slotserve.backends.ascend import AscendOptions
from slotserve.backends.ascend.experts import GroupedExperts
from slotserve.backends.ascend.ops import AscendOps
from slotserve.backends.ascend.vendor import open_npu
from slotserve.backends.checkpoint import open_weights
from slotserve.backends.checkpoint.quantized import cut, join
from slotserve.backends.checkpoint.quantized.rounding import round_to_int4
from slotserve.backends.model import QuantizedExperts, Routing
from slotserve.backends.model.reference import NumpyOps
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import save_tiny
from tests.support.contract import assert_contract
from tests.support.quantized import save_awq, save_compressed, save_gptq, save_modelslim, scheme
from tests.support.rounded import rounded_oracle

from .conftest import FUSABLE
from .test_chips import Watched
from .test_faults import first_argument_flipped

SHAPE = {**FUSABLE, "intermediate_size": 128, "num_hidden_layers": 1}
EXPERTS = {**SHAPE, "family": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
SERVED = {"lengths": [9], "dtype": "float16", "max_num_seqs": 1, "max_model_len": 64}
STATIC, DYNAMIC = {"npu_quantize", "npu_quant_matmul"}, {"npu_dynamic_quant", "npu_quant_matmul"}
WEIGHT_ONLY, GROUPED = {"npu_weight_quant_batchmatmul"}, {"npu_grouped_matmul"}
O_PROJ = "model.layers.0.self_attn.o_proj"


def static_scheme():
    from compressed_tensors.quantization import QuantizationArgs

    result = scheme("W8A8")
    result.input_activations = QuantizationArgs(num_bits=8, strategy="tensor", symmetric=False)
    return result


CHECKPOINTS = {
    "modelslim": partial(save_modelslim, float16=True, **SHAPE),
    "modelslim mix": partial(save_modelslim, schemes=("W8A8_MIX", "W8A16"), **SHAPE),
    "dynamic": lambda folder: save_compressed(folder, {"": scheme("W8A8")}, **SHAPE),
    "static": lambda folder: save_compressed(folder, {"": static_scheme()}, **SHAPE),
    "awq": partial(save_awq, **SHAPE | {"family": "qwen2"}),
    "act-order": partial(save_gptq, bits=8, desc_act=True, **SHAPE),
    "dynamic experts": lambda folder: save_compressed(folder, {"": scheme("W8A8")}, **EXPERTS),
    "awq experts": partial(save_awq, **EXPERTS),
    "act-order experts": partial(save_gptq, desc_act=True, **EXPERTS),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return cache(lambda name: CHECKPOINTS[name](tmp_path_factory.mktemp("packed")))


def operators(npu):
    return {name for name in npu.calls if "quant" in name or name in GROUPED}


def create_ops(dtype="float16", **settings):
    return AscendOps(open_npu(0), dtype, 200, AscendOptions(sampler="host"), **settings)


@pytest.mark.parametrize(
    ("chip", "name", "expected"),
    [
        ("A2", "modelslim", STATIC | DYNAMIC),
        ("310P", "modelslim", STATIC | WEIGHT_ONLY),
        ("A2", "modelslim mix", DYNAMIC | WEIGHT_ONLY),
        ("A2", "awq", WEIGHT_ONLY),
        ("310P", "act-order", WEIGHT_ONLY),
        ("A2", "dynamic experts", DYNAMIC | GROUPED),
        ("310P", "dynamic experts", WEIGHT_ONLY | {"npu_quant_grouped_matmul_dequant"}),
        ("A2", "awq experts", WEIGHT_ONLY | GROUPED),
        ("A2", "act-order experts", WEIGHT_ONLY),
    ],
)
async def test_a_checkpoint_stays_packed(npu, saved, name, expected, caplog):
    """The wider tolerance is for the rounding of activations."""
    rounds = bool(expected - WEIGHT_ONLY - GROUPED)
    model = saved(name)
    await assert_matches_transformers(
        Watched(npu), model.folder, model.oracle(), tolerance=0.5 if rounds else 0.1, **SERVED
    )
    assert operators(npu) == expected
    assert bool(npu.npu.replays) == (name != "act-order experts")  # which go one by one
    assert "widened" not in caplog.text
    assert "instead" not in caplog.text


@pytest.mark.parametrize(("chip", "dtype"), [("A2", "bfloat16"), ("A2", "float16"), ("310P", "float16")])
@pytest.mark.parametrize("name", ["modelslim", "static"])
def test_static_products_of_any_cut_round_as_compressed_tensors_does(npu, saved, name, dtype):
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize

    ops, weight = create_ops(dtype), saved(name).weights[f"{O_PROJ}.weight"]
    with open_weights(saved(name).folder) as weights:
        matrix = weights.matrix(f"{O_PROJ}.weight", *weight.shape)
    inputs = (torch.randn(5, 256, generator=torch.Generator().manual_seed(0)) * 4).to(ops.dtype)  # many are clipped
    rounded = fake_quantize(
        inputs.float(), torch.tensor([2.0**-5]), torch.tensor([-7]), static_scheme().input_activations
    )
    for columns in (slice(0, 256), slice(0, 64), slice(64, 256)):
        result = ops.quantized_linear(cut(matrix, (slice(None), columns)))(inputs[:, columns])
        torch.testing.assert_close(result.float(), rounded[:, columns] @ weight[:, columns].T, rtol=0.01, atol=0.01)
    assert ops.coarsest_precision == "int8"


def test_joined_matrices_whose_scales_differ_take_each_tokens_own(saved):
    matrices = {}
    for name in ("static", "dynamic"):
        with open_weights(saved(name).folder) as weights:
            matrices[name] = weights.matrix(f"{O_PROJ}.weight", 64, 256)
    assert join([matrices["static"]] * 2).activations == (2**-5, -7)
    assert join(list(matrices.values())).activations == (None, 0)


@pytest.mark.parametrize(("chip", "quantization"), [("A2", "int8"), ("A2", "int4"), ("310P", "int8")])
async def test_weights_are_rounded_at_load(npu, tmp_path, quantization, caplog):
    oracle = rounded_oracle(save_tiny(tmp_path, **EXPERTS), quantization)
    await assert_matches_transformers(
        Watched(npu), tmp_path, oracle, tolerance=0.1, quantization=quantization, **SERVED
    )
    assert operators(npu) == WEIGHT_ONLY | (GROUPED if npu.chip == "A2" else set())
    assert "widened" not in caplog.text


@pytest.mark.parametrize("held", [range(3), range(3, 4)], ids=str)
def test_a_share_of_the_experts_with_biases(npu, held, fallbacks):
    rng = np.random.default_rng(0)
    stacks = [[round_to_int4(rng.standard_normal((rows, 64)) / 8, 32) for _ in held] for rows in (128, 64)]
    biases = tuple(rng.standard_normal((len(held), rows), np.float32) / 4 for rows in (128, 64))
    weights, routing = QuantizedExperts(*stacks, held, biases), Routing(experts=5, per_token=2, normalise=True)
    ops, reference = create_ops(expert_parallel=True), NumpyOps(16)
    experts = ops.quantized_experts(weights, "silu")
    hidden, logits = rng.standard_normal((9, 64), np.float32), rng.permuted(np.tile(np.arange(5.0), (9, 1)), axis=1)
    result = experts(ops.weight(hidden), ops.router(routing)(ops.weight(logits)))
    expected = reference.quantized_experts(weights, "silu")(hidden, reference.router(routing)(logits))
    np.testing.assert_allclose(result.float().numpy(), expected, atol=0.01)
    assert (isinstance(experts, GroupedExperts), ops.widened_weights, fallbacks()) == (True, 0, [])


def test_a_head_that_is_too_long_for_one_call(npu):
    ops, matrix = create_ops(), round_to_int4(np.random.default_rng(0).standard_normal((65600, 32), np.float32), 32)
    result = ops.quantized_linear(matrix)(ops.weight(np.eye(32, dtype=np.float32)))
    np.testing.assert_allclose(result.float().numpy().T, matrix.dense(), rtol=1e-3)
    assert ops.widened_weights == 0


async def test_the_contract_with_an_adapter(npu, saved, tmp_path):
    save_adapter(tmp_path, saved("dynamic").plain, 1)
    config = {"dtype": "bfloat16", "max_num_seqs": 4, "max_model_len": 256}
    await assert_contract(Watched(npu), saved("dynamic").folder, adapters={"a": tmp_path}, **config)
    assert operators(npu) == DYNAMIC


@pytest.mark.parametrize(
    ("chip", "name", "operator"),
    [
        ("A2", "modelslim", "npu_quant_matmul"),
        ("A2", "awq", "npu_weight_quant_batchmatmul"),
        ("310P", "dynamic experts", "npu_quant_grouped_matmul_dequant"),
    ],
)
async def test_a_bad_operator_is_not_used(npu, saved, name, operator, fallbacks):
    npu.kernels[operator] = first_argument_flipped(npu.kernels[operator])
    await assert_matches_transformers(Watched(npu), saved(name).folder, saved(name).oracle(), tolerance=0.1, **SERVED)
    assert fallbacks()
    assert all(operator in warning for warning in fallbacks())
    assert not npu.calls[operator]


@pytest.mark.parametrize(("chip", "fused"), [("310P", True), ("A2", False)])
async def test_without_an_operator_the_log_says_what_it_costs(npu, saved, fused, caplog):
    model = saved("awq experts")
    await assert_matches_transformers(Watched(npu, fused=fused), model.folder, model.oracle(), tolerance=0.1, **SERVED)
    assert operators(npu) == (GROUPED if fused else set())
    assert "widened to float16" in caplog.text
