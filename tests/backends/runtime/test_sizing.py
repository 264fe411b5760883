"""Each cache group gets the blocks that it needs."""

import asyncio
import math
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from slotserve.backends import LoadConfig, StartupError
from slotserve.backends.model import Window
from slotserve.backends.runtime.sizing import CacheRoom, plan_cache
from tests.support.checkpoints import save_tiny
from tests.support.engines import cpu, generate, running_engine

CONTEXT, BLOCK = 32768, 16


def plan(windows, rooms, *, length=CONTEXT, sequences=256, max_tokens=2048, **config):
    return plan_cache(
        LoadConfig(model=Path(), **config),
        windows=windows,
        length=length,
        sequences=sequences,
        max_tokens=max_tokens,
        block_size=BLOCK,
        rooms=rooms,
        share=1,
    )


@pytest.mark.parametrize(
    ("sliding", "full", "window"), [(15, 3, 512), (22, 4, 512), (29, 5, 1024), (40, 8, 1024), (52, 10, 1024)]
)
@pytest.mark.parametrize("before", [1, 2, 7, 40])
def test_each_size_of_gemma3_holds_three_times_the_sequences_that_equal_groups_would(sliding, full, window, before):
    room = CacheRoom(before * CONTEXT // BLOCK * (sliding + full), (sliding, full))
    blocks = plan([Window(window), Window()], [room]).blocks
    held = blocks[1] * BLOCK // CONTEXT
    assert held >= 3 * before
    assert blocks[0] * BLOCK >= held * (window + 2 * BLOCK) + 2048
    assert room.cost(blocks) <= room.free


windows = st.lists(
    st.builds(Window, st.integers(1, 3000), st.integers(0, 40)) | st.just(Window()), min_size=1, max_size=3
)


@given(windows, st.integers(32, 5000), st.integers(1, 9), st.integers(1, 300), st.integers(1, 20_000), st.data())
def test_any_plan_fits_every_device_and_any_one_sequence(windows, length, sequences, max_tokens, free, data):
    sizes = st.tuples(*[st.integers(0, 7)] * len(windows)).filter(any)
    rooms = [CacheRoom(free, each) for each in data.draw(st.lists(sizes, min_size=1, max_size=2))]
    try:
        cache = plan(windows, rooms, length=length, sequences=sequences, max_tokens=max_tokens)
    except StartupError:
        assume(False)
    assert all(room.cost(cache.blocks) <= free for room in rooms)
    even = min(sequences * math.ceil(length / BLOCK), *(free // sum(room.block_bytes) for room in rooms))
    assert max(cache.blocks) >= even
    for blocks, (size, sink_tokens) in zip(cache.blocks, windows, strict=True):
        # The most blocks that one step of one sequence touches, wherever it falls.
        for first in range(max(cache.length - cache.max_tokens - BLOCK, 0), cache.length):
            end = min(first + cache.max_tokens, cache.length)
            seen = np.r_[: min(sink_tokens, end), max(first - (size or length) + 1, 0) : end]
            assert len(np.unique(seen // BLOCK)) <= blocks


def test_ample_memory_gives_every_group_room_for_every_sequence():
    assert plan([Window(1024), Window()], [CacheRoom(2**40, (5, 1))], sequences=2).blocks == (4096, 4096)


async def test_a_gemma3_runs_three_contexts_in_the_memory_of_one(tmp_path):
    save_tiny(tmp_path, "gemma3_text", num_hidden_layers=6, sliding_window=16)
    prompts = [[first, *range(200), *range(200)] for first in range(3)]
    results = []
    for tokens in (512, 8192):
        backend = cpu()
        async with running_engine(backend, tmp_path, kv_cache_tokens=tokens, max_num_batched_tokens=32) as engine:
            batch_sizes, step = [], backend.step
            backend.step = lambda batch, slots, step=step, sizes=batch_sizes: (
                sizes.append(len(batch.slots)) or step(batch, slots)
            )
            results.append(
                await asyncio.gather(*(generate(engine, each, max_tokens=100, seed=0, logprobs=1) for each in prompts))
            )
            assert (max(batch_sizes), engine.scheduler.preemptions) == (3, 0)
            sliding, full = (group.blocks * engine.limits.block_size for group in engine.limits.cache_groups)
            assert 5 * sliding + full <= 6 * tokens
    assert results[0] == results[1]
