"""Decode graphs, against a stand-in that replays captured launches. None of this runs a CUDA kernel."""

from dataclasses import replace

import numpy as np
import paddle
import pytest

from slotserve.backends import LoadConfig, Speculation, StartupError
from slotserve.backends.paddle import PaddleBackend, PaddleOptions
from slotserve.backends.paddle.gpu import graphs, paged
from slotserve.backends.paddle.gpu.step import DecodeBuffers
from slotserve.backends.runtime.runner import Runner
from slotserve.backends.runtime.synthetic import trial_batch
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import FAMILIES, save_tiny

from .support import download, limits_of, warnings_in

CONFIG = {"dtype": "float16", "threads": 1, "max_num_seqs": 4, "max_num_batched_tokens": 8, "max_model_len": 192}


async def assert_serves(folder, family="llama", options=None, **shape):
    oracle = save_tiny(folder, family, dtype="float16", **{**FAMILIES[family], "head_dim": 32, **shape})
    backend = PaddleBackend(PaddleOptions(**options or {}))
    await assert_matches_transformers(backend, folder, oracle, tolerance=0.05, lengths=(60, 9, 1), **CONFIG)


@pytest.mark.parametrize(
    ("family", "options"),
    [("qwen3", {}), ("glm4", {}), ("granite", {}), ("ministral3", {}), ("llama", {"fused_layers": False})],
)
async def test_replays_match_transformers(gpu, caplog, tmp_path, family, options):
    await assert_serves(tmp_path, family, {"cuda_graphs": True, **options})
    checks = 2 * 4  # of each size, before the cache is sized and after
    assert gpu.graphs.replays >= checks + 10
    assert warnings_in(caplog) == []


@pytest.fixture
async def runner(gpu, tiny_llama, monkeypatch):
    monkeypatch.setattr(graphs, "LONGEST_CONTEXT", 70)
    backend = PaddleBackend()
    await backend.load(LoadConfig(model=tiny_llama, **CONFIG))
    runner = backend.loaded.runners[0]
    prompts = trial_batch([(0, 80), (0, 80), (0, 80)], 32)
    runner.forward(replace(prompts, tokens=np.arange(240, dtype=np.int32) % 203))
    gpu.graphs.replays = 0
    yield runner
    await backend.close()


async def test_a_step_is_replayed_only_if_the_graph_holds_it(gpu, runner):
    steps = [
        ([(69, 1), (31, 1), (32, 1)], True),
        ([(5, 1)], True),
        ([(6, 1), (40, 1), (1, 1)], True),  # the buffers still hold the first step's longer tables
        ([(70, 1), (3, 1)], False),
        ([(0, 1), (3, 1)], False),
        ([(7, 2), (3, 1)], False),
    ]
    for chunks, is_replayed in steps:
        batch, before = trial_batch(chunks, 32), gpu.graphs.replays
        hidden = download(runner.forward(batch))
        assert gpu.graphs.replays - before == is_replayed
        np.testing.assert_allclose(hidden, download(Runner.forward(runner, batch)), rtol=2e-3, atol=0.01)


async def test_padding_leaves_the_cache_alone(runner):
    in_block_0 = replace(trial_batch([(20, 1)], 32), block_tables=np.zeros((1, 1, 1), np.int32))
    before = download(runner.forward(in_block_0))
    runner.forward(trial_batch([(9, 1), (9, 1), (9, 1)], 32))
    np.testing.assert_array_equal(download(runner.forward(in_block_0)), before)


@pytest.mark.parametrize("count", [2, 3])
async def test_a_replay_does_not_wait(gpu, runner, monkeypatch, count):
    batch = trial_batch([(9, 1)] * count, 32)
    expected = download(runner.forward(batch))
    with monkeypatch.context() as patch:
        patch.setattr(gpu.graphs, "wait", lambda: pytest.fail("the host waited"))
        hidden = runner.forward(batch)
    np.testing.assert_array_equal(download(hidden), expected)


async def test_a_draft_model_replays_with_its_own_cache_group(gpu, tmp_path, tiny_llama):
    save_tiny(tmp_path, "gemma3_text", **FAMILIES["gemma3_text"])  # whose first group has a window
    backend = PaddleBackend()
    await backend.load(LoadConfig(model=tmp_path, speculation=Speculation("draft", tiny_llama), **CONFIG))
    _, draft = backend.loaded.runners
    tables = np.array([[[0]], [[1]]], np.int32)
    draft.forward(replace(trial_batch([(0, 8)], 32), block_tables=tables))
    batch, before = replace(trial_batch([(8, 1)], 32), block_tables=tables), gpu.graphs.replays
    np.testing.assert_array_equal(download(draft.forward(batch)), download(Runner.forward(draft, batch)))
    assert gpu.graphs.replays - before == 1
    await backend.close()


async def test_a_capture_that_cuda_refuses_does_not_harm_the_device_thread(gpu, caplog, monkeypatch, tmp_path):
    split = paddle.split

    def upload_and_split(*arguments, **keywords):
        paddle.to_tensor([0, 1])
        return split(*arguments, **keywords)

    monkeypatch.setattr(paddle, "split", upload_and_split)
    await assert_serves(tmp_path)
    (warning,) = warnings_in(caplog)
    assert "CUDA graphs failed their check" in warning
    assert "CUDA error(901)" in warning
    assert gpu.graphs.replays == 0


@pytest.mark.parametrize("stale", ["tokens", "positions", "block_tables"])
async def test_a_replay_that_reads_a_stale_input_fails_its_check(gpu, caplog, monkeypatch, tiny_llama, stale):
    fill = DecodeBuffers.fill

    def fill_all_but_one(buffers, batch):
        fill(buffers, replace(batch, **{stale: np.ones_like(getattr(batch, stale))}))

    monkeypatch.setattr(DecodeBuffers, "fill", fill_all_but_one)
    await limits_of(tiny_llama, **CONFIG)
    (warning,) = warnings_in(caplog)
    assert "CUDA graphs failed their check" in warning
    assert "is off by" in warning


async def test_a_cache_too_large_to_page_has_no_graphs(gpu, caplog, monkeypatch, tmp_path):
    gpu.kernels.largest_offset = 20 * 32 * 2 * 32
    monkeypatch.setattr(paged, "LARGEST_CACHE", gpu.kernels.largest_offset)
    await assert_serves(tmp_path)
    (warning,) = warnings_in(caplog)
    assert "the KV cache is too large" in warning


@pytest.mark.parametrize(
    ("family", "shape", "config", "reason"),
    [
        ("qwen3_moe", {}, {}, "the host chooses each expert's tokens"),
        ("llama", {}, {"gpu_weights_percent": 0.5}, "weights are streamed"),
        ("qwen2", {}, {}, "not every layer uses block_multihead_attention"),
        ("llama", {"head_dim": 16}, {}, "not every layer uses block_multihead_attention"),
    ],
)
async def test_what_cannot_be_captured_is_not_tried(gpu, caplog, tmp_path, family, shape, config, reason):
    save_tiny(tmp_path, family, **{**FAMILIES[family], "head_dim": 32, **shape})
    await limits_of(tmp_path, **CONFIG, **config)
    assert (gpu.graphs.replays, warnings_in(caplog)) == (0, [])
    with pytest.raises(StartupError, match=f"cuda_graphs cannot be honoured, because {reason}"):
        await limits_of(tmp_path, {"cuda_graphs": True}, **CONFIG, **config)
