"""The Triton kernels of a mixture of experts."""

import numpy as np
import pytest
import torch

from slotserve.backends.model import ExpertWeights, Routing
from slotserve.backends.model.reference import NumpyOps
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny
from tests.support.waits import waits_per_step

from .helpers import backend, download, triton_ops
from .kernel_cases import PRECISIONS, assert_experts_match, beyond_int32, random_choices, random_experts

SMALL = {
    "dtype": "float32",
    "max_num_batched_tokens": 4,
    "max_num_seqs": 1,
    "max_model_len": 24,
    "kv_cache_tokens": 160,
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_moe")
    sizes = {"num_hidden_layers": 1, "mlp_only_layers": [], "num_key_value_heads": 1}
    return folder, save_tiny(folder, "qwen3_moe", **{**FAMILIES["qwen3_moe"], **sizes})


async def test_a_model_with_graphs(model, cuda, warnings):
    await assert_matches_transformers(backend("cuda", cuda_graphs=True), *model, lengths=(5,), **SMALL)
    assert warnings() == []


async def test_bad_fused_kernels_fall_back(model, cuda, monkeypatch, warnings):
    from slotserve.backends.torch.cuda import experts, rowwise

    route, store, add_norm = experts.route, rowwise.TritonRotary.store, rowwise.add_norm
    monkeypatch.setattr(rowwise.TritonRotary, "store", lambda self, q, k, v, *rest: store(self, q, v, k, *rest))
    monkeypatch.setattr(experts, "route", lambda routing, logits, **_: route(routing, logits.flip(1)))
    monkeypatch.setattr(experts, "_COMBINE_WIDTH", 3)  # which does not compile
    monkeypatch.setattr(rowwise, "add_norm", lambda *arguments: add_norm(*arguments)[::-1])
    await assert_matches_transformers(backend("cuda"), *model, lengths=(5,), **SMALL)
    assert [text.split(" failed")[0] for text in warnings()] == [
        "Triton rotary with the cache write",
        "Triton router",
        "Triton experts with silu",
        "Triton add and norm",
    ]


@pytest.mark.parametrize(("options", "waits"), [({"cuda_graphs": False}, 1), ({"triton": False}, 2)])
async def test_a_sampling_step_waits_for_the_host_once(model, cuda, options, waits, warnings):
    """Without graphs, whose capture fails on any wait. The portable experts show that a wait would be counted."""
    assert await waits_per_step(backend("cuda", **options), model[0], **SMALL) == waits
    assert warnings() == []


@pytest.mark.parametrize(
    ("tokens", "experts", "per_token", "held", "hidden_size", "inner_size", "activation"),
    [
        (1, 12, 9, range(12), 24, 8, "silu"),  # more choices than `combine` takes at once
        (3, 4, 2, range(4), 530, 40, "gelu_tanh"),  # several programs to a row, and ragged ends
        (2, 2, 1, range(2), 128, 128, "gelu"),  # no ragged ends, so loads without masks
        (30, 6, 2, range(2, 5), 24, 8, "silu"),
        (70, 3, 2, range(1, 3), 24, 8, "silu"),
    ],
)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_experts(kernel_device, precision, tokens, experts, per_token, held, hidden_size, inner_size, activation):
    weights = random_experts(kernel_device, precision, held, hidden_size, inner_size)
    assert_experts_match(*weights, held, activation, random_choices(tokens, experts, per_token))


def test_tokens_none_of_whose_experts_are_held_get_zeros(kernel_device):
    weights = random_experts(kernel_device, "float32", range(2, 4), 24, 8)
    assert not assert_experts_match(*weights, range(2, 4), "silu", [[0, 1], [4, 1]]).any()


@pytest.mark.parametrize("seed", range(12))
def test_every_held_pair_is_in_one_tile_of_its_expert(kernel_device, seed):
    """However skewed the choices are. Some cases have more pairs than the kernel reads at once."""
    from slotserve.backends.torch.cuda.experts import TritonExperts

    rng = np.random.default_rng(seed)
    held = range(first := int(rng.integers(3)), first + int(rng.integers(1, 7)))
    chosen = rng.choice(9, size=(int(4 ** (seed % 7)) + seed, 1), p=rng.dirichlet(np.full(9, 0.3)))
    weights = random_experts(kernel_device, "float16" if seed % 2 else "float32", held, 1, 1)
    order, tiles, tiling = TritonExperts(*weights, held, "silu")._group(torch.from_numpy(chosen).to(kernel_device))
    listed = [
        (held[expert], pair) for expert, start, count in tiles.tolist() for pair in order[start:][:count].tolist()
    ]
    assert listed == sorted((expert, pair) for pair, [expert] in enumerate(chosen.tolist()) if expert in held)
    assert 0 <= tiles[:, 2].min() <= tiles[:, 2].max() <= tiling.rows


def test_stacks_of_more_than_2_31_elements(kernel_device):
    """An offset in 32 bits would wrap before the last expert."""
    from slotserve.backends.torch.cuda.experts import _TILINGS_BY_ITEM_SIZE, _Groups, _multiply

    last = 2**31 // (16 * 16)
    matrices = beyond_int32(kernel_device, (last + 1) * 16 * 16).view(-1, 16, 16)
    matrices[last] = torch.eye(16)
    order, tiles = (torch.tensor(each, dtype=torch.int32, device=kernel_device) for each in ([0], [[last, 0, 1]]))
    groups, inputs = _Groups(order, tiles, _TILINGS_BY_ITEM_SIZE[2][0]), torch.arange(16).to(matrices)[None]
    assert torch.equal(_multiply(inputs, matrices, None, groups, None), inputs)
    gated = torch.nn.functional.silu(inputs[:, :8]) * inputs[:, 8:]
    torch.testing.assert_close(_multiply(inputs, matrices, None, groups, "silu"), gated)


@pytest.mark.parametrize("count", [1, 2, 128])
def test_the_check_at_load_runs_every_tiling(kernel_device, monkeypatch, count):
    """One that it missed would be compiled while serving, and never compared."""
    from slotserve.backends.torch.cuda import experts

    used, group = set(), experts.TritonExperts._group

    def only_group(self, hidden, choices):
        used.add(group(self, choices.experts).tiling)
        return hidden

    monkeypatch.setattr(experts.TritonExperts, "__call__", only_group)
    ops = triton_ops(kernel_device, "float16")
    ops.experts(ExpertWeights(np.ones((count, 4, 2), "f"), np.ones((count, 2, 2), "f"), range(count)), "silu")
    assert used == set(experts._TILINGS_BY_ITEM_SIZE[2])
    assert ops.graph_obstacle == "the portable experts are grouped on the host"  # since these gave wrong results


@pytest.mark.parametrize(
    ("experts", "per_token", "normalise"), [(128, 8, True), (60, 3, False), (2, 2, True), (5, 1, False)]
)
def test_router(kernel_device, experts, per_token, normalise, warnings):
    ops, routing = triton_ops(kernel_device), Routing(experts=experts, per_token=per_token, normalise=normalise)
    logits = np.random.default_rng(1).standard_normal((6, experts), np.float32) * 3 + np.float32([[-200], [200]] * 3)
    ours, theirs = ops.router(routing)(ops.weight(logits)), NumpyOps().router(routing)(logits)
    assert ours.experts.tolist() == np.argsort(-logits)[:, :per_token].tolist()
    np.testing.assert_allclose(download(ours.shares), -np.sort(-theirs.shares), atol=1e-6)
    assert warnings() == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy meets the NaN
def test_the_router_breaks_ties_by_number_and_keeps_nan_to_its_row(kernel_device):
    ops = triton_ops(kernel_device)
    logits = ops.weight(np.float32([[1, 2, 1, 2, 1], [np.nan] * 5]))
    experts, shares = ops.router(Routing(experts=5, per_token=3, normalise=True))(logits)
    assert experts[0].tolist() == [1, 3, 0]
    assert set(experts[1].tolist()) <= set(range(5))
    assert shares.isnan().any(dim=1).tolist() == [False, True]
