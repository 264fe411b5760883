import asyncio
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest

from slotserve.backends import BackendError
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job, JobError
from slotserve.server.engine.blocks import BlockPool
from slotserve.server.engine.delivery import Delivery
from tests.support.engines import complete, generate, running_engine
from tests.support.http import until
from tests.support.ledger import LedgerBackend, expected_output


def job(prompt=(1, 2, 3), max_tokens=2, **fields):
    return Job(list(prompt), SamplingParams(max_tokens=max_tokens, seed=0), **fields)


async def finishing_order(jobs):
    async with running_engine(LedgerBackend(sequences=1)) as engine:
        with engine.submit(jobs) as stream:
            return [output.index async for outputs in stream for output in outputs if output.finish_reason]


async def test_a_long_prompt_is_read_in_chunks_beside_a_stream():
    backend = LedgerBackend(budget=8)
    async with running_engine(backend) as engine:
        await asyncio.gather(complete(engine, job(max_tokens=30)), complete(engine, job([4] * 70)))
    assert [np.diff(batch.starts).tolist() for batch in backend.batches[:4]] == [[3, 5], [1, 7], [1, 7], [1, 7]]


@pytest.mark.parametrize("budget", [7, 16, 500])
async def test_requests_that_arrive_together_compute_their_shared_prefix_once(budget):
    backend = LedgerBackend(budget=budget)
    async with running_engine(backend) as engine:
        outputs = await asyncio.gather(*(complete(engine, job([1] * 40 + [last], 1)) for last in range(5)))
    assert [output.cached_tokens for output in outputs] == [0, 40, 40, 40, 40]
    assert sum(len(batch.tokens) for batch in backend.batches) == 45


async def test_only_the_same_salt_shares_blocks():
    async with running_engine(LedgerBackend()) as engine:
        cached = [(await complete(engine, job([1] * 9, cache_salt=salt))).cached_tokens for salt in ("", "a", "b", "a")]
    assert cached == [0, 0, 0, 8]


async def test_a_window_keeps_a_bounded_number_of_blocks():
    async with running_engine(LedgerBackend(windows=(8,), budget=4)) as engine:
        with engine.submit([job([1] * 50, 150)]) as stream:
            held = [engine.scheduler.cache.usage * 64 async for _ in stream]
    assert max(held) == 3


async def test_the_lowest_priority_value_runs_first():
    assert await finishing_order([job(priority=priority) for priority in (5, 0, -1, 0)]) == [2, 1, 3, 0]


async def test_callers_take_turns():
    assert await finishing_order([job(caller=caller) for caller in "aaaabbc"]) == [0, 4, 6, 1, 5, 2, 3]


async def test_the_less_urgent_job_is_preempted_even_if_it_came_first():
    async with running_engine(LedgerBackend(blocks=10)) as engine:
        patient = asyncio.create_task(complete(engine, job([1], 35, priority=1)))
        for _ in range(10):
            await asyncio.sleep(0)
        await complete(engine, job([2], 35))
        assert engine.scheduler.preemptions > 0
        assert not patient.done()
        await patient


def test_a_freed_block_is_reused_before_a_new_page_is_touched():
    pool = BlockPool(1000)
    for _ in range(50):
        blocks = [pool.take(), pool.take()]
        assert sorted(blocks) == [0, 1]
        pool.release(blocks)


class FailsOnce(LedgerBackend):
    def __init__(self, error):
        super().__init__()
        self.errors = [error]

    async def step(self, batch, slots):
        results = await super().step(batch, slots)
        if self.errors:
            raise self.errors.pop()
        return results


async def test_a_failed_step_ends_its_batch_and_nothing_later():
    async with running_engine(FailsOnce(RuntimeError("oops"))) as engine:
        with pytest.raises(JobError, match="RuntimeError"):
            await generate(engine, [1] * 9)
        output = await generate(engine, [1] * 9, seed=0)
    assert (len(output.tokens), output.cached_tokens) == (16, 0)


async def test_a_dead_backend_ends_every_request():
    async with running_engine(FailsOnce(BackendError("the device is gone"))) as engine:
        for _ in range(2):
            with pytest.raises(JobError, match="the device is gone"):
                await generate(engine, [1])


async def test_readers_are_woken_less_often_when_there_are_many():
    delivery, woken = Delivery(), []

    class Reader:
        def wake(self):
            woken.append(self)

    readers = {Reader() for _ in range(5000)}
    delivery.with_news |= readers
    delivery.wake_readers()
    assert 0 < len(woken) < 50  # the rest follow in later turns of the loop
    while len(woken) < 5000:  # noqa: ASYNC110
        await asyncio.sleep(0)
    for _ in range(3):
        delivery.with_news |= readers
        delivery.wake_readers()
        await asyncio.sleep(0)
    assert Counter(woken) == dict.fromkeys(readers, 1)
    await until(lambda: len(woken) == 10_000)  # with no further step to prompt it


@pytest.mark.parametrize(("step_seconds", "at_once"), [(0.01, False), (0.0015, True)])
async def test_a_step_gets_a_head_start_on_the_readers_unless_it_is_short(monkeypatch, step_seconds, at_once):
    delivery, reader, loop = Delivery(), Mock(), asyncio.get_running_loop()
    start = loop.time()
    with monkeypatch.context() as clock:
        clock.setattr(loop, "time", lambda: start)
        delivery.step_launched()
        clock.setattr(loop, "time", lambda: start + step_seconds)
        delivery.with_news.add(reader)
        delivery.step_launched()
    assert reader.wake.called == at_once
    await until(lambda: reader.wake.called)


@pytest.mark.parametrize("blocks", range(38, 42))  # so that the cache runs out at each sequence in turn
async def test_budget_that_a_preemption_gives_back_admits_nobody_behind_a_half_read_prompt(blocks):
    backend = LedgerBackend(blocks=blocks, block_size=1, budget=4)
    jobs = [job([1], 30, priority=2), job([2], 30), job([3] * 30, 1), job([4], 5, priority=1)]
    async with running_engine(backend) as engine:
        with engine.submit(jobs[:2]) as first:
            await anext(first)
            outputs = await asyncio.gather(*(complete(engine, later) for later in jobs[2:]))
        assert engine.scheduler.preemptions > 0
    assert [output.tokens for output in outputs] == [expected_output(one.prompt, one.params) for one in jobs[2:]]


async def test_a_drawn_seed_outlasts_preemption():
    class Recording(LedgerBackend):
        async def step(self, batch, slots):
            for slot in batch.changed_slots:
                assignments[slots.token_ids[slot, 0]].append((slots.seed[slot], slots.seeded[slot]))
            return await super().step(batch, slots)

    assignments = {1: [], 2: []}
    async with running_engine(Recording(blocks=10)) as engine:
        await asyncio.gather(*(generate(engine, [token], max_tokens=35) for token in assignments))
    assert len(assignments[2]) > 1
    assert set(assignments[2]) == {(assignments[2][0][0], False)}
    assert assignments[1][0] != assignments[2][0]


@pytest.mark.parametrize("lookahead", [0, 3])
async def test_a_small_windowed_group_serves_the_whole_context_and_still_shares_a_prefix(lookahead):
    backend = LedgerBackend(blocks=36, windows=(None, 8), budget=8, window_spare=0, lookahead=lookahead)
    assert [group.blocks for group in backend.limits.cache_groups] == [36, 6]
    async with running_engine(backend) as engine:
        first = await generate(engine, [1] * 120, max_tokens=4, seed=0)
        second = await generate(engine, [1] * 120 + first.tokens, max_tokens=20, seed=0)
    assert (second.cached_tokens, len(second.tokens), engine.scheduler.preemptions) == (120, 20, 0)


async def test_admission_waits_for_whichever_group_is_short():
    backend = LedgerBackend(blocks=36, windows=(None, 8), budget=8, window_spare=0)
    async with running_engine(backend) as engine:
        outputs = await asyncio.gather(*(generate(engine, [token] * 30, max_tokens=4, seed=0) for token in range(4)))
    assert [len(output.tokens) for output in outputs] == [4] * 4
    assert (max(len(batch.slots) for batch in backend.batches), engine.scheduler.preemptions) == (1, 0)


@pytest.mark.parametrize("window_spare", [0, 1, 4])
async def test_forks_copy_a_partial_block_in_each_of_two_unequal_groups(window_spare):
    backend = LedgerBackend(blocks=36, windows=(None, 8), budget=8, window_spare=window_spare)
    jobs = [Job([1] * 63, SamplingParams(max_tokens=6, seed=seed), shared_tokens=62) for seed in range(4)]
    async with running_engine(backend) as engine:
        outputs = await asyncio.gather(*(complete(engine, job) for job in jobs))
    assert [output.tokens for output in outputs] == [expected_output(job.prompt, job.params) for job in jobs]
    assert {group for batch in backend.batches for group, _, _ in batch.block_copies.tolist()} == {0, 1}
