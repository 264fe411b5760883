"""CUDA graphs: which steps get one, that a replay equals the portable step, and each way that they fall back."""

import gc
import itertools
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from slotserve.backends import Speculation
from slotserve.backends.runtime.graphs import NO_ENTRY
from slotserve.backends.runtime.lora import AdaptedPass
from slotserve.backends.runtime.runner import Runner
from slotserve.backends.runtime.synthetic import synthetic_batch, trial_batch
from slotserve.backends.torch.cuda import graphs
from slotserve.backends.torch.cuda.buckets import Bucket, Buckets
from slotserve.backends.torch.cuda.buffers import StepBuffers
from slotserve.backends.torch.cuda.graphs import GraphRunner
from slotserve.backends.torch.cuda.recorder import Recorder
from slotserve.backends.torch.ops import TorchOps
from slotserve.backends.torch.runner import AcceleratorRunner
from tests.support.adapters import save_adapter
from tests.support.checkpoints import FAMILIES, oracle_logprobs, save_tiny
from tests.support.engines import generate, running_engine
from tests.support.quantized import save_gptq

from .helpers import backend, download, load_decoder, triton_ops
from .stand_in import HAS_GPU, skip_kernel_checks

LENGTH = 48
ONE_SPARSE_LAYER = {"num_hidden_layers": 1, "num_key_value_heads": 1, "mlp_only_layers": [], "decoder_sparse_step": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("llama"), "llama", num_hidden_layers=1, num_key_value_heads=1)
    return folder


@pytest.fixture(autouse=True)
def unchecked_kernels(monkeypatch):
    skip_kernel_checks(monkeypatch)


def graph_runner(folder, device, tokens=4, sequences=4):
    return GraphRunner(load_decoder(folder, triton_ops(device, processors=1), LENGTH), tokens, sequences)


def portable_twin(runner, folder, blocks):
    """A runner of the portable ops. Both caches are filled with the same noise."""
    twin = Runner(load_decoder(folder, TorchOps(runner.device, "float32"), LENGTH), runner.max_tokens, 1)
    twin.allocate([blocks])
    for ours, theirs in zip(caches(runner), caches(twin), strict=True):
        theirs.copy_(ours.normal_())
    return twin


def caches(runner):
    return [cache for _, attention in runner.model.attentions for cache in (attention.keys, attention.values)]


def assert_same_step(ours, theirs):
    """Each is the hidden states and then the caches."""
    for pair in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(*map(download, pair), atol=1e-4, rtol=1e-5, equal_nan=False)


def batch_of(chunks, adapters=()):
    batch = trial_batch(chunks, 16)
    return replace(batch, tokens=batch.positions + 5, adapters=np.array(adapters, np.int32))


@pytest.fixture
def replayed(monkeypatch):
    """The bucket of each replay."""
    buckets = []
    replay = Recorder.replay
    monkeypatch.setattr(Recorder, "replay", lambda *args: buckets.append(args[2]) or replay(*args))
    return buckets


@pytest.fixture
def captured(monkeypatch):
    """The graphs that are still alive."""
    alive = weakref.WeakSet()
    capture = Recorder.capture
    monkeypatch.setattr(Recorder, "capture", lambda *args: alive.add(graph := capture(*args)) or graph)
    return alive


@given(
    counts=st.lists(st.integers(1, 3) | st.integers(1, 300), min_size=1, max_size=40),
    sizes=st.sampled_from([(4, 16), (2, 9), (16, 128), (1, 1), (1, 2)]),
)
def test_any_batch_fits_its_bucket_and_each_row_is_in_one_tile(counts, sizes):
    batch = synthetic_batch([(0, count) for count in counts], np.zeros((len(counts), 1)), 1)
    buckets = Buckets(2048, 64)
    bucket = buckets.holding(batch)
    assert (bucket in buckets.decoding + buckets.mixed) == (sum(counts) <= 2048)
    if bucket:
        assert 0 <= bucket.tokens - sum(counts) < min(max(sum(counts), 8), 128)
        tiles = bucket.tiles(batch, *sizes)
        assert (tiles[:, 2] <= np.repeat(sizes, bucket.tile_counts(*sizes))).all()
        owners = [*batch.token_sequences.tolist(), *[0] * (bucket.tokens - sum(counts))]
        rows = sorted((first + i, owner) for owner, first, count in tiles.tolist() for i in range(count))
        assert rows == list(enumerate(owners))


def test_the_number_of_graphs_is_bounded():
    buckets = Buckets(10**6, 10**4)
    assert (len(buckets.decoding), len(buckets.mixed)) == (28, 61)


def test_replays_equal_portable_steps_and_padding_writes_nothing(folder, kernel_device, cuda, replayed, warnings):
    runner = graph_runner(folder, kernel_device, tokens=14, sequences=4)
    runner.allocate([10])
    twin = portable_twin(runner, folder, 10)
    steps = [
        ([(14, 11), (40, 1)], Bucket(14, 4)),  # a prompt beside decoding
        ([(25, 3), (41, 2), (0, 1)], Bucket(8, 4)),  # drafts
        ([(28, 1), (43, 1), (1, 1)], Bucket(4, 4, only_decodes=True)),
        ([(29, 9)], Bucket(14, 4)),
    ]
    replayed.clear()
    for chunks, _ in steps:
        assert_same_step(*([each.forward(batch_of(chunks)), *caches(each)] for each in (runner, twin)))
    assert replayed == [bucket for _, bucket in steps]
    assert warnings() == []


def test_adapters_get_graphs_that_spare_the_cache_and_go_with_them(
    tmp_path, folder, kernel_device, cuda, replayed, captured, warnings
):
    for seed in (1, 2):
        save_adapter(tmp_path / str(seed), folder, seed)
    runner = graph_runner(folder, kernel_device, tokens=3, sequences=2)
    runner.allocate([10])
    twin = portable_twin(runner, folder, 10)
    passes = {each: AdaptedPass(each) for each in (runner, twin)}
    plain = len(captured)

    def step(chunks, adapters):
        assert_same_step(*([run(batch_of(chunks, adapters)), *caches(each)] for each, run in passes.items()))

    for numbers in ([1, 2], [2]):
        for run in passes.values():
            run.load({number: tmp_path / str(number) for number in numbers})
        assert len(captured) == plain
        step([(20, 2), (9, 1)], [2, 0])
        replays = len(replayed)
        step([(22, 1), (10, 2)], [numbers[0], 2])
        assert (len(captured), len(replayed)) == (plain + 1, replays + 1)
    passes[runner].load({})
    assert len(captured) == plain
    step([(23, 1), (12, 1)], [0, 0])  # the plain graphs have outlived the others
    assert warnings() == []


def test_experts_run_in_graphs(tmp_path, kernel_device, cuda, replayed, warnings):
    save_tiny(tmp_path, "qwen3_moe", **{**FAMILIES["qwen3_moe"], **ONE_SPARSE_LAYER})
    runner = graph_runner(tmp_path, kernel_device, tokens=3, sequences=1)
    runner.allocate([4])
    twin = portable_twin(runner, tmp_path, 4)
    replayed.clear()
    for chunks in ([(0, 2)], [(2, 1)]):
        assert_same_step(*([each.forward(batch_of(chunks)), *caches(each)] for each in (runner, twin)))
    assert (len(replayed), warnings()) == (2, [])


async def test_a_draft_model_and_its_drafts_run_as_graphs(folder, cuda, monkeypatch, replayed, warnings):
    config = {"dtype": "float32", "max_num_batched_tokens": 2, "max_model_len": LENGTH, "kv_cache_tokens": 96}
    async with running_engine(backend(), folder, **config) as engine:
        expected = await generate(engine, [7], temperature=0, max_tokens=5)
    monkeypatch.setattr(AcceleratorRunner, "forward", None)
    monkeypatch.setattr(TorchOps, "step_overhead_tokens", 10_000)
    async with running_engine(backend("cuda"), folder, speculation=Speculation("draft", folder), **config) as engine:
        replayed.clear()
        assert (await generate(engine, [7], temperature=0, max_tokens=5)).tokens == expected.tokens
    assert {bucket.only_decodes for bucket in replayed} == {True, False}
    assert warnings() == []


def add_layer(decoder, function):
    decoder.layers.append(lambda residual, context: residual._replace(pending=function(residual.pending, context.step)))


def frozen_at_capture():
    calls = itertools.count(1)
    return lambda hidden, step: hidden * next(calls)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (frozen_at_capture(), "is off by"),
        (lambda hidden, step: hidden + hidden.sum().item(), "not permitted"),
        (lambda hidden, step: hidden + hidden[hidden > 0].sum(), "not permitted"),
        (lambda hidden, step: hidden + step.upload(np.ones(1, np.float32)), "static buffers"),
    ],
)
def test_a_bad_graph_falls_back(folder, kernel_device, stand_in, fault, said, warnings):
    runner = graph_runner(folder, kernel_device, tokens=2, sequences=1)
    add_layer(runner.model, fault)
    runner.allocate([4])
    runner.allocate([4])
    [warning] = warnings()
    assert "CUDA graphs for decoding" in warning
    assert said in warning
    replays = stand_in.replays
    assert runner.forward(batch_of([(0, 1)])).isfinite().all()
    assert (stand_in.replays, stand_in.current_stream) == (replays, None)


def test_a_graph_that_writes_no_cache_fails_though_its_warm_up_did(folder, kernel_device, cuda, monkeypatch, warnings):
    fill = StepBuffers.fill
    monkeypatch.setattr(
        StepBuffers, "fill", lambda self, *args: (fill(self, *args), self.per_token[3:].fill_(NO_ENTRY))
    )
    runner = graph_runner(folder, kernel_device, tokens=1, sequences=1)
    runner.allocate([4])
    assert not runner.graphs
    assert "is off by" in warnings()[0]


def test_decoding_keeps_its_graphs_if_those_for_prompts_fail(folder, kernel_device, stand_in, warnings):
    runner = graph_runner(folder, kernel_device, tokens=2, sequences=1)
    add_layer(runner.model, lambda hidden, step: hidden + (hidden.sum().item() if len(hidden) > 1 else 0))
    runner.allocate([4])
    assert ["for prompts and drafts failed" in warning for warning in warnings()] == [True]
    assert list(runner.graphs) == [Bucket(1, 1, only_decodes=True)]
    gc.collect()  # the graph that failed
    for chunks in ([(0, 2)], [(2, 1)]):
        assert runner.forward(batch_of(chunks)).isfinite().all()


def test_a_bad_graph_for_adapters_is_tried_once(folder, kernel_device, stand_in, warnings):
    runner = graph_runner(folder, kernel_device, tokens=2, sequences=1)
    runner.allocate([4])
    drift = frozen_at_capture()
    run = runner.pass_of({runner.model.linears[-1]: lambda inputs, outputs, step: drift(outputs, step)})
    run(batch_of([(0, 1)], [1]))
    before = (stand_in.captures, stand_in.replays)
    assert run(batch_of([(0, 2)], [1])).isfinite().all()
    assert (stand_in.captures, stand_in.replays) == before
    assert ["for adapters failed" in warning for warning in warnings()] == [True]


def test_capture_stops_at_its_deadline_and_keeps_to_what_was_measured(
    folder, kernel_device, cuda, monkeypatch, warnings
):
    runner = graph_runner(folder, kernel_device, tokens=2, sequences=2)
    with monkeypatch.context() as patch:
        patch.setattr(graphs, "CAPTURE_SECONDS", 0)
        runner.free_memory()
    runner.allocate([4])
    assert warnings() == ["there was time for only 1 of the 2 CUDA graphs for decoding"]
    assert set(runner.graphs) == {Bucket(2, 2, only_decodes=True), Bucket(2, 2)}
    assert runner.forward(batch_of([(0, 1)])).isfinite().all()


def test_graph_memory_is_not_counted_as_free(folder, kernel_device, stand_in):
    graphed = graph_runner(folder, kernel_device, tokens=2, sequences=2)
    add_layer(graphed.model, lambda hidden, step: hidden + hidden.new_zeros(2**18).sum())
    with stand_in.memory:
        without = AcceleratorRunner(graphed.model, 2, 2).free_memory()
        assert without - graphed.free_memory() == pytest.approx(
            3 * 2**20, rel=0.05
        )  # the stand-in's three share no pool


@pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")
def test_a_forward_pass_never_waits_for_the_gpu(folder, kernel_device):
    runner = graph_runner(folder, kernel_device)
    runner.allocate([8])
    torch.cuda.set_sync_debug_mode("error")
    try:
        steps = [[(0, 3), (0, 1)], [(3, 1), (1, 1)], [(4, 9)]]  # the last is too large for any graph
        rows = [len(runner.forward(batch_of(chunks))) for chunks in steps]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rows == [4, 2, 9]


async def test_packed_weights_and_quantized_experts_are_replayed(cuda, tmp_path, replayed, warnings):
    shape = {"num_attention_heads": 2, "num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    saved = save_gptq(tmp_path, desc_act=True, family="qwen3_moe", **ONE_SPARSE_LAYER, **shape)
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 2, "max_model_len": 16, "kv_cache_tokens": 64}
    chosen = backend("cuda")
    async with running_engine(chosen, saved.folder, dtype="float32", **sizes) as engine:
        replayed.clear()
        output = await generate(engine, [5, 6], max_tokens=2, temperature=0, logprobs=0)
    expected = oracle_logprobs(saved.oracle(), [5, 6, *output.tokens])[1:-1].max(1)
    np.testing.assert_allclose([entry.logprob for entry in output.logprobs], expected, atol=5e-4)
    assert replayed
    assert warnings() == []
