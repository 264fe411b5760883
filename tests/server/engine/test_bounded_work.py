"""What the engine does on the event loop, and what it keeps, for the largest requests that it admits."""

import asyncio
import gc
import sys
import tracemalloc
import weakref
from array import array
from contextlib import contextmanager
from pathlib import Path

import pytest

from slotserve.backends import Backend, CacheGroup, Limits, Probe, SlotResult
from slotserve.sampling import SamplingParams, TokenLogprobs
from slotserve.server import engine as engine_package
from slotserve.server.engine import Engine, Job, cache, sequence
from slotserve.server.engine.beams import search_beams
from tests.support.engines import complete, running_engine

BLOCK = 16
LONG = 2**17 - 3 * BLOCK - 5


class Hollow(Backend):
    """Draws token 0 with no model, so that prompts can be long."""

    def __init__(self, blocks=2**14, sequences=128):
        super().__init__()
        self.limits = Limits(
            vocab_size=32,
            max_model_len=2**17,
            max_num_seqs=sequences,
            max_num_batched_tokens=8192,
            block_size=BLOCK,
            cache_groups=(CacheGroup(blocks),),
        )
        self.admitted = []  # for each step, the tokens of the sequences that it was the first of

    @classmethod
    def probe(cls):
        return Probe(True, "needs nothing")

    async def load(self, config):
        return self.limits

    async def step(self, batch, slots):
        self.admitted.append(slots.length[batch.changed_slots].sum())
        results = {slot: SlotResult(slot, prompt_logprobs=[]) for slot in batch.slots.tolist()}
        for slot in batch.token_slots[batch.score_at].tolist():
            results[slot].prompt_logprobs.append(Watched())
        for slot in batch.token_slots[batch.draw_at].tolist():
            results[slot].tokens = [0]
            if (count := slots.logprob_count[slot]) >= 0:
                results[slot].logprobs = [TokenLogprobs(0.0, tuple((token, -token) for token in range(count)))]
        return list(results.values())


class Watched:
    """Stands for a prompt token's logprobs, and can be weakly referenced."""


@contextmanager
def counting_lines():
    """Counts the lines of Python that the engine runs."""
    folder, lines = str(Path(engine_package.__file__).parent), [0]

    def count(frame, event, argument):
        lines[0] += 1
        return count

    usual = sys.gettrace()
    sys.settrace(lambda frame, event, argument: count if frame.f_code.co_filename.startswith(folder) else None)
    try:
        yield lines
    finally:
        sys.settrace(usual)


@pytest.fixture
def hashed(monkeypatch):
    """The size of everything that the engine hashes."""
    sizes, blake2b = [], cache.blake2b

    def counted(data, **options):
        sizes.append(len(data))
        return blake2b(data, **options)

    monkeypatch.setattr(cache, "blake2b", counted)
    monkeypatch.setattr(sequence, "blake2b", counted, raising=False)
    return sizes


def choices(prompt, count, max_tokens=1, **fields):
    params = SamplingParams(max_tokens=max_tokens)
    return [Job(prompt, params, choice, shared_tokens=len(prompt) - 1, **fields) for choice in range(count)]


def idle_engine():
    return Engine(backend := Hollow(), backend.limits, frozenset())


async def test_a_request_that_waits_for_room_is_not_walked_at_each_step():
    history = [1] * 8000
    async with running_engine(backend := Hollow(blocks=700)) as engine:
        await complete(engine, Job(history, SamplingParams(max_tokens=1)))
        with engine.submit([Job([2] * 2000, SamplingParams(max_tokens=200))]) as running:
            await anext(running)
            next_turn = asyncio.create_task(complete(engine, Job(history + [3] * 2000, SamplingParams(max_tokens=1))))
            for _ in range(3):
                await anext(running)
            first_step = len(backend.admitted)
            with counting_lines() as lines:
                while len(backend.admitted) < first_step + 100:
                    await anext(running)
            assert len(engine.scheduler.waiting) == 1
        assert (await next_turn).cached_tokens == len(history)
    assert lines[0] / 100 < len(history) // BLOCK


async def test_a_request_that_waits_for_room_starts_once_it_can_share_enough():
    prompt = [1] * 8000
    async with running_engine(Hollow(blocks=700)) as engine:
        params = SamplingParams(max_tokens=500, logprobs=0, prompt_logprobs=True)
        with engine.submit([Job([2] * 4000, SamplingParams(max_tokens=1)), Job(prompt, params)]) as running:
            output = await complete(engine, Job(prompt, SamplingParams(max_tokens=1), priority=1))
            assert not any(output.finish_reason for output in await anext(running) if output.index == 1)
    assert output.cached_tokens == len(prompt) - BLOCK


@pytest.mark.parametrize("kind", [list, lambda tokens: array("i", tokens)], ids=["list", "array"])
async def test_the_choices_of_a_long_prompt_hash_it_once_and_are_admitted_over_several_steps(hashed, kind):
    salt = "s" * 1024
    async with running_engine(backend := Hollow()) as engine:
        with engine.submit(choices(kind([1] * LONG), 16, max_tokens=20, cache_salt=salt)) as stream:
            cached = {output.index: output.cached_tokens async for outputs in stream for output in outputs}
    assert list(cached.values()) == [0] + [LONG - 1] * 15
    assert sum(size > len(salt) for size in hashed) == 1
    assert len(hashed) < 1.1 * LONG / BLOCK
    assert max(backend.admitted) == LONG


async def test_choices_that_leave_together_do_not_each_walk_their_shared_blocks():
    async with running_engine(Hollow()) as engine:
        with engine.submit(choices([1] * 16_000, 128, max_tokens=1000)) as stream:
            while engine.scheduler.waiting:
                await anext(stream)
        with counting_lines() as lines:
            while engine.scheduler.running:  # noqa: ASYNC110
                await asyncio.sleep(0)
    assert lines[0] < 16_000 // BLOCK * 128 / 4


def test_waiting_choices_hold_no_copy_of_their_prompt():
    engine, jobs = idle_engine(), choices([1] * LONG, 128)
    tracemalloc.start()
    try:
        with engine.submit(jobs):
            _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4 * LONG


async def test_prompt_logprobs_are_freed_once_read_and_so_is_a_finished_sequence():
    params = SamplingParams(max_tokens=100, logprobs=0, prompt_logprobs=True)
    async with running_engine(Hollow()) as engine:
        with engine.submit([Job([1] * 50, params)]) as stream:
            entries = weakref.WeakSet(entry for output in await anext(stream) for entry in output.prompt_logprobs)
            (running,) = map(weakref.ref, engine.scheduler.running.values())
            await anext(stream)
            assert (running().scored, len(entries)) == (49, 0)
            assert [output.finish_reason async for outputs in stream for output in outputs][-1] == "length"
            gc.collect()
            assert running() is None


async def test_the_largest_embedding_request_costs_a_few_lines_for_each_input_until_it_is_admitted():
    engine, jobs = idle_engine(), [Job([index % 32] * 512, SamplingParams(max_tokens=0)) for index in range(2048)]
    with counting_lines() as lines, engine.submit(jobs):
        assert len(engine.scheduler.waiting) == len(jobs)
    assert lines[0] < 100 * len(jobs)


@pytest.mark.parametrize("priorities", [1, 2000])
def test_the_queue_is_never_searched(monkeypatch, priorities):
    comparisons = []

    class Priority(int):
        def __lt__(self, other):
            comparisons.append(other)
            return int(self) < int(other)

    monkeypatch.setattr(sequence.Sequence, "__eq__", lambda one, other: comparisons.append(other) or one is other)
    engine = idle_engine()
    jobs = [Job([1], SamplingParams(), priority=Priority(index % priorities)) for index in range(2000)]
    with engine.submit(jobs):
        waiting, order = engine.scheduler.waiting, []
        while waiting:
            order.append(waiting.peek())
            waiting.pop()
        for one in order:
            waiting.push(one)
        for one in reversed(order):
            waiting.remove(one)
    assert [one.job.priority for one in order] == sorted(int(job.priority) for job in jobs)
    assert len(comparisons) < 60 * len(jobs)


async def test_a_beam_search_hashes_its_prompt_once(hashed):
    async with running_engine(Hollow()) as engine:
        with search_beams(engine, [Job([1] * 8192, SamplingParams(max_tokens=5))], 16, 1.0) as stream:
            assert len(await anext(stream)) == 16
    assert len(hashed) < 2 * 8192 / BLOCK
