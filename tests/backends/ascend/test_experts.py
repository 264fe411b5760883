"""Experts through the grouped operators."""

import numpy as np
import pytest

from slotserve.backends.ascend import AscendOptions
from slotserve.backends.ascend.experts import GroupedExperts
from slotserve.backends.ascend.ops import AscendOps
from slotserve.backends.ascend.vendor import open_npu
from slotserve.backends.model import ExpertWeights, Routing
from slotserve.backends.model.reference import NumpyOps
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.waits import waits_per_step

from .conftest import FUSABLE_EXPERTS
from .test_chips import Watched, both_chips
from .test_faults import first_argument_flipped

EXPERTS = 8


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """Every token takes every expert, since float16 would flip a close choice between two."""
    folder, count = tmp_path_factory.mktemp("sparse"), FAMILIES["qwen3_moe"]["num_experts"]
    return folder, save_tiny(folder, "qwen3_moe", dtype="float16", num_experts_per_tok=count, **FUSABLE_EXPERTS)


@both_chips
@pytest.mark.parametrize("held", [range(EXPERTS), range(3), range(3, 6), range(7, 8)], ids=str)
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_any_share_of_the_experts_matches_numpy(npu, held, activation, fallbacks):
    rng = np.random.default_rng(held.start)
    gate_up, down = (rng.standard_normal((len(held), *shape), np.float32) / 6 for shape in ((64, 48), (48, 32)))
    weights, routing = ExpertWeights(gate_up, down, held), Routing(experts=EXPERTS, per_token=2, normalise=True)
    ops = AscendOps(open_npu(0), "float16", 200, AscendOptions(sampler="host"), expert_parallel=len(held) < EXPERTS)
    reference = NumpyOps(16)
    experts = ops.experts(weights, activation)
    assert isinstance(experts, GroupedExperts)
    for tokens in (1, 1, 1, 2, 37):  # a lone token may well choose none of those held
        hidden = rng.standard_normal((tokens, 48), np.float32)
        logits = rng.permuted(np.tile(np.arange(EXPERTS, dtype=np.float32), (tokens, 1)), axis=1)
        result = experts(ops.weight(hidden), ops.router(routing)(ops.weight(logits)))
        expected = reference.experts(weights, activation)(hidden, reference.router(routing)(logits))
        np.testing.assert_allclose(result.float().numpy(), expected, atol=0.01)
    assert fallbacks() == []


@both_chips
@pytest.mark.parametrize("graphs", [True, False])
async def test_a_step_with_sampling_waits_for_the_device_once(npu, sparse, graphs, fallbacks):
    assert await waits_per_step(Watched(npu, graphs=graphs), sparse[0], max_num_batched_tokens=4) == 1
    assert npu.calls["npu_grouped_matmul"]
    assert bool(npu.npu.replays) == graphs
    assert fallbacks() == []


async def test_portable_experts_wait_in_every_layer(npu, sparse):
    assert await waits_per_step(Watched(npu, fused=False), sparse[0], max_num_batched_tokens=4) > 1


@pytest.mark.parametrize("operator", ["npu_moe_init_routing_v2", "npu_moe_token_unpermute"])
async def test_a_bad_operator_leaves_portable_experts_and_no_graphs(npu, sparse, operator, fallbacks):
    npu.kernels[operator] = first_argument_flipped(npu.kernels[operator])
    await assert_matches_transformers(Watched(npu), *sparse, tolerance=0.1, lengths=(9,))
    (warning,) = fallbacks()
    assert operator in warning
    assert not npu.calls["npu_grouped_matmul"]
    assert not npu.npu.graphs
