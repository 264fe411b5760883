"""Decoding steps replayed as graphs."""

import asyncio

import pytest
import torch

from slotserve.backends.ascend import AscendBackend, AscendOptions
from slotserve.backends.ascend.capture import GraphStep
from slotserve.backends.ascend.ops import AscendOps
from slotserve.server.engine import JobError
from tests.support.agreement import assert_matches_transformers
from tests.support.checkpoints import save_tiny
from tests.support.engines import generate, running_engine

from .conftest import FUSABLE
from .standin import FUSED_ATTENTION
from .test_chips import Watched, both_chips
from .test_faults import raising

SMALL = {"max_num_batched_tokens": 4, "kv_cache_tokens": 1024}


@both_chips
async def test_padded_batches_that_cross_blocks_and_fill_the_cache(npu, chip, fusable, fallbacks):
    """Five rows are padded to eight, and between them they hold every block, so padding can borrow none."""
    await assert_matches_transformers(
        backend := Watched(npu), *fusable, tolerance=0.1, lengths=(120, 121, 122, 3, 5), max_num_batched_tokens=512
    )
    assert backend.replays == (11 if chip == "310P" else 7)  # an A2's last steps list more blocks than the cache has
    assert backend.steps_ahead > backend.steps - backend.replays  # so some replays took their ids from the device
    assert fallbacks() == []


async def test_a_window_that_slides_over_blocks(npu, tmp_path, fallbacks):
    oracle = save_tiny(tmp_path, "mistral", dtype="float16", sliding_window=40, **FUSABLE)
    await assert_matches_transformers(backend := Watched(npu), tmp_path, oracle, tolerance=0.1, lengths=(162, 9))
    assert backend.replays >= 10
    assert fallbacks() == []


@both_chips
async def test_a_replay_runs_none_of_the_models_python(npu, fusable, monkeypatch):
    linear, products = torch.nn.functional.linear, []
    async with running_engine(AscendBackend(), fusable[0], **SMALL) as engine:
        monkeypatch.setattr(torch.nn.functional, "linear", lambda *args: products.append(1) or linear(*args))
        await generate(engine, [1, 2, 3], max_tokens=5)
    assert len(products) == 2 * 4 + 5  # the prompt's layers, and then only the head


def without_updates(npu, monkeypatch):
    npu.npu.graph_task_update_end = lambda stream: npu.npu._record(None)


def with_frozen(name):
    def spoil(npu, monkeypatch):
        derive = GraphStep.derive

        def frozen(step, key, derivation):
            return derive(step, key, (lambda _: derivation(step.batch)) if name in key else derivation)

        monkeypatch.setattr(GraphStep, "derive", frozen)

    return spoil


def with_a_wait(npu, monkeypatch):
    monkeypatch.setattr(AscendOps, "add", lambda self, left, right: left + right + 0 * left.sum().item())


@pytest.mark.parametrize(
    ("chip", "spoil", "reported"),
    [
        ("A2", without_updates, "is off by"),
        ("A2", with_frozen("table"), "is off by"),
        ("310P", with_frozen("context lengths"), "is off by"),
        ("310P", with_frozen("int32 entries"), "is off by"),
        ("310P", with_a_wait, "107030"),
        ("A2", lambda npu, monkeypatch: monkeypatch.setenv("TASK_QUEUE_ENABLE", "2"), "TASK_QUEUE_ENABLE"),
        ("A2", lambda npu, monkeypatch: setattr(npu.npu, "most_graphs", 2), "stream resources"),
        ("A2", lambda npu, monkeypatch: setattr(npu.npu, "graph_bytes", 2**25), "too little memory"),
    ],
)
async def test_graphs_that_fail_their_check_are_dropped(npu, fusable, spoil, reported, fallbacks, monkeypatch):
    spoil(npu, monkeypatch)
    await assert_matches_transformers(backend := Watched(npu), *fusable, tolerance=0.1, lengths=(5,), **SMALL)
    (warning,) = fallbacks()
    assert "decode graphs failed their check" in warning
    assert reported in warning
    assert "nan" not in warning
    assert backend.replays == 0
    assert npu.npu.active is npu.npu.default


@pytest.mark.parametrize(
    ("options", "config", "environment"),
    [({"graphs": False}, {}, "0"), ({}, {"gpu_weights_percent": 0.5}, "0"), ({}, {}, "1")],
    ids=["switched off", "streamed weights", "launches that block"],
)
async def test_what_rules_graphs_out(npu, fusable, options, config, environment, fallbacks, monkeypatch):
    monkeypatch.setenv("ASCEND_LAUNCH_BLOCKING", environment)
    backend = AscendBackend(AscendOptions(**options))
    await assert_matches_transformers(backend, *fusable, tolerance=0.1, lengths=(5,), **SMALL, **config)
    assert not npu.npu.graphs
    assert fallbacks() == []


async def test_an_update_that_fails_leaves_no_replay_waiting(npu, fusable):
    operator = getattr(npu, FUSED_ATTENTION)

    def refusing(*args, **options):
        return operator(*args, **options)

    refusing.out = operator.out
    setattr(npu, FUSED_ATTENTION, refusing)  # before the capture, which keeps the operator that it finds
    async with running_engine(AscendBackend(), fusable[0], **SMALL) as engine:
        expected = await generate(engine, [1, 2, 3], temperature=0)
        refusing.out = raising(RuntimeError("tiling failed"))
        with pytest.raises(JobError):
            await generate(engine, [1, 2, 3])
        refusing.out = operator.out
        again = await asyncio.wait_for(generate(engine, [1, 2, 3], temperature=0), 20)
    assert again.tokens == expected.tokens
