"""The backend with `device=cuda`: its kernels and graphs together, and each way that they fall back."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from slotserve.backends import BackendError, LoadConfig, StartupError
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.backends.torch.choice import choose_device
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.runner import AcceleratorRunner
from slotserve.sampling import SamplingParams, SlotBuffer
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny

from .helpers import backend, download, load_decoder, triton_ops
from .stand_in import HAS_GPU

SMALL = {"dtype": "float32", "max_num_batched_tokens": 4, "max_model_len": 48, "kv_cache_tokens": 160}
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder, "llama", num_hidden_layers=1, num_key_value_heads=1)


def graph_runner(folder, device, rows=4):
    from slotserve.backends.torch.cuda.graphs import GraphRunner

    return GraphRunner(load_decoder(folder, triton_ops(device, processors=1), 48), rows, rows)


async def test_model_with_kernels_and_graphs(tmp_path, cuda, monkeypatch, warnings):
    """Two cache groups, a window, and three sequences decoding in the graph for four."""
    from slotserve.backends.torch.cuda.graphs import DecodeGraphs

    sizes, replay = [], DecodeGraphs.replay
    monkeypatch.setattr(
        DecodeGraphs, "replay", lambda self, batch: sizes.append(len(batch.slots)) or replay(self, batch)
    )
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "num_key_value_heads": 1}
    oracle = save_tiny(tmp_path, "gemma3_text", **{**FAMILIES["gemma3_text"], **layers})
    await assert_matches_transformers(backend("cuda"), tmp_path, oracle, lengths=(12, 3, 5), **SMALL)
    assert warnings() == []
    assert 3 in sizes


def test_padding_writes_nothing_and_graphs_follow_a_new_cache(model, kernel_device, cuda, warnings):
    runner = graph_runner(model[0], kernel_device)
    eager = load_decoder(model[0], TorchOps(kernel_device, "float32"), 48)
    for blocks in (9, 5):
        runner.allocate([blocks])  # its check leaves the fourth row of the buffers naming a live block
        eager.allocate([blocks])
        ours, theirs = (decoder.attentions[0][1] for decoder in (runner.model, eager))
        theirs.keys.copy_(ours.keys.normal_())
        theirs.values.copy_(ours.values.normal_())
        batch = trial_batch([(7, 1), (15, 1), (2, 1)], 16)
        batch.tokens[:] = [5, 6, blocks]
        result, expected = runner.graphs.replay(batch), eager.forward(eager.ops.prepare(batch), {})
        for pair in ((result, expected), (ours.keys, theirs.keys), (ours.values, theirs.values)):
            np.testing.assert_allclose(*map(download, pair), atol=1e-4, rtol=0)
    assert not runner.graphs.covers(trial_batch([(0, 2), (0, 1)], 16))
    assert warnings() == []


def test_buckets_waste_little_and_reach_the_limit(kernel_device):
    from slotserve.backends.torch.cuda.graphs import bucket_sizes

    assert [bucket_sizes(most) for most in (1, 5, 16, 50)] == [
        [1],
        [1, 2, 4, 5],
        [1, 2, 4, 8, 16],
        [1, 2, 4, 8, 16, 32, 48, 50],
    ]


def add_layer(decoder, function):
    decoder.layers.append(lambda residual, context: residual._replace(pending=function(residual.pending)))


def frozen_at_capture():
    calls = iter(range(1, 100))
    return lambda hidden: hidden * next(calls)


@pytest.mark.parametrize(
    ("fault", "said"),
    [(frozen_at_capture, "is off by"), (lambda: lambda hidden: hidden + hidden.sum().item(), "capture raised")],
)
def test_a_bad_graph_falls_back(model, kernel_device, stand_in, fault, said, warnings):
    runner = graph_runner(model[0], kernel_device, rows=1)
    add_layer(runner.model, fault())
    runner.allocate([4])
    runner.allocate([4])
    [warning] = warnings()
    assert "CUDA graphs" in warning
    assert said in warning
    replays = stand_in.replays
    assert runner.forward(trial_batch([(0, 1)], 16)).isfinite().all()
    assert (stand_in.replays, stand_in.current_stream) == (replays, None)


async def test_bad_kernels_fall_back(model, cuda, monkeypatch, warnings):
    from slotserve.backends.torch.cuda import attention, ops

    def no_compiler(*args):
        raise RuntimeError("Failed to find C compiler")

    gate = ops._gate
    monkeypatch.setattr(attention, "_NO_WINDOW", 40)
    monkeypatch.setattr(ops, "_gate", lambda gate_up, activation: gate(gate_up, activation) * 1.1)
    monkeypatch.setattr(ops, "_rotate", no_compiler)
    await assert_matches_transformers(backend("cuda"), *model, dtype="float32")
    assert [text.split(" failed")[0] for text in warnings()] == [
        "Triton rotary",
        "Triton attention",
        "Triton gate with silu",
    ]
    assert ["is off by" in text for text in warnings()] == [False, True, True]


async def test_without_triton(model, cuda, monkeypatch, warnings):
    await assert_matches_transformers(backend("cuda", triton=False), *model, dtype="float32")
    assert warnings() == []
    monkeypatch.setitem(sys.modules, "slotserve.backends.torch.cuda.ops", None)
    await assert_matches_transformers(backend("cuda"), *model, dtype="float32")
    assert ["pip install triton" in text for text in warnings()] == [True]
    with pytest.raises(StartupError, match="pip install triton"):
        await assert_matches_transformers(backend("cuda", triton=True), *model)


def test_when_graphs_are_left_out(tmp_path, model, kernel_device, cuda):
    def runner(folder, **options):
        device = choose_device(backend("cuda", **options).options)
        ops = device.create_ops("float32")
        return device.create_runner(load_decoder(folder, ops, 48), 4, 4)

    save_tiny(tmp_path, "qwen3_moe", **{**FAMILIES["qwen3_moe"], "num_key_value_heads": 1})
    assert type(runner(model[0], cuda_graphs=False)) is AcceleratorRunner
    assert type(runner(tmp_path)) is AcceleratorRunner
    with pytest.raises(StartupError, match="mixture of experts"):
        runner(tmp_path, cuda_graphs=True)


def test_graph_memory_is_not_counted_as_free(model, kernel_device, stand_in):
    graphed = graph_runner(model[0], kernel_device, rows=2)
    add_layer(graphed.model, lambda hidden: hidden + hidden.new_zeros(2**18).sum())
    with stand_in.memory:
        without = AcceleratorRunner(graphed.model, 2, 2).free_memory()
        assert without - graphed.free_memory() == pytest.approx(2 * 2**20, rel=0.05)  # the stand-in's two share no pool


@pytest.mark.parametrize(("sticky", "raised"), [(None, RuntimeError), ("CUDA error: illegal address", BackendError)])
async def test_only_a_sticky_error_stops_the_server(model, stand_in, sticky, raised):
    def failing(logits, draws):
        stand_in.sticky_error = sticky
        raise RuntimeError(sticky or "CUDA out of memory")

    served = backend("cuda", triton=False)
    await served.load(LoadConfig(model=model[0], logits_processors=[failing], **SMALL))
    slots, batch = SlotBuffer.allocate(1, 48), trial_batch([(0, 1)], 16)
    slots.assign(0, SamplingParams(), [0])
    with pytest.raises(raised, match=sticky or "out of memory"):
        await served.step(replace(batch, draw_at=batch.slots), slots)
    await served.close()


async def test_cache_share(model, stand_in):
    stand_in.memory.total = 2**20
    blocks = []
    for share in (None, 0.3):
        served = backend("cuda", triton=False, cache_share=share)
        limits = await served.load(LoadConfig(model=model[0], dtype="float32", max_num_batched_tokens=4))
        await served.close()
        blocks.append(limits.cache_groups[0].blocks)
    assert blocks == pytest.approx([share * 2**20 / (2 * 16 * 12 * 4) for share in (0.9, 0.3)], abs=2)


@needs_gpu
def test_a_forward_pass_never_waits_for_the_gpu(model, kernel_device):
    runner = graph_runner(model[0], kernel_device)
    runner.allocate([8])
    torch.cuda.set_sync_debug_mode("error")
    try:
        rows = [len(runner.forward(trial_batch(chunks, 16))) for chunks in ([(0, 3), (0, 1)], [(3, 1), (1, 1)])]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rows == [4, 2]
