"""The prefix cache's second tier, against a backend that audits every entry that a step reads."""

import asyncio
import random
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job, states
from slotserve.server.engine.host_cache import HostCache
from slotserve.server.service.sources import bring_in
from tests.support.engines import complete, running_engine
from tests.support.http import until
from tests.support.ledger import VOCABULARY, expected_output
from tests.support.moving import moving_ledger
from tests.support.tiers import random_ledger

from .test_properties import pause, random_job

ENTRY = 432  # bytes that a block of four tokens counts for


@asynccontextmanager
async def tiered(backend, capacity=2**20):
    async with running_engine(backend) as engine:
        host = HostCache(engine, backend, capacity)

        async def ask(job, *, on_arrival=True):
            """Gives the tokens that were cached. Without `on_arrival`, only the head of the queue is restored."""
            async with AsyncExitStack() as scope:
                [job], _ = await bring_in(engine, [job], 1, [host.restore] * on_arrival, scope)
                output = await complete(engine, job)
            assert output.tokens == expected_output(job.prompt, job.params)
            assert host.used <= capacity
            return output.cached_tokens

        try:
            yield engine, host, ask
        finally:
            await host.close()


def job_of(seed, length, max_tokens=1, **fields):
    prompt = random.Random(seed).choices(range(VOCABULARY), k=length)
    return Job(prompt, SamplingParams(max_tokens=max_tokens, seed=seed), **fields)


def computed(backend):
    return sum(len(batch.tokens) for batch in backend.batches)


@pytest.mark.parametrize("on_arrival", [True, False])
@pytest.mark.parametrize(
    ("make_backend", "hit"),
    [
        (lambda: moving_ledger(blocks=20), 76),
        (lambda: moving_ledger(blocks=20, windows=(None, 6), window_spare=0, sinks=2), 76),
        (lambda: moving_ledger(blocks=20, windows=(6,)), 76),
        (lambda: moving_ledger(blocks=20, sequences=1, states=2), 68),  # where its snapshot is
    ],
)
async def test_an_evicted_prefix_is_not_computed_again(make_backend, hit, on_arrival):
    backend = make_backend()
    async with tiered(backend) as (_, host, ask):
        assert [await ask(job_of(seed, 77)) for seed in range(4)] == [0] * 4
        before = computed(backend)
        assert [await ask(job_of(seed, 77), on_arrival=on_arrival) for seed in range(3)] == [hit] * 3
        assert computed(backend) - before == 3 * (77 - hit)
        assert await ask(job_of(0, 77, cache_salt="another")) == 0
        assert (host.failures, host.hit_tokens) == (0, 3 * hit)


async def test_nothing_is_copied_until_it_is_evicted_and_then_only_once():
    async with tiered(moving_ledger(blocks=8)) as (_, host, ask):
        await ask(job_of(0, 29))
        assert host.used == 0
        for seed in (1, 0, 1, 0, 1):
            await ask(job_of(seed, 29))
        assert host.used == host.stored_bytes == 14 * ENTRY


async def test_a_full_tier_drops_the_oldest_prompt_from_its_end():
    async with tiered(moving_ledger(blocks=8, budget=32), capacity=10 * ENTRY) as (_, host, ask):
        for seed in range(3):
            await ask(job_of(seed, 29))
        assert host.used == 10 * ENTRY
        assert await ask(job_of(0, 29)) == 3 * 4


async def test_requests_that_arrive_together_share_one_copy():
    async with tiered(moving_ledger(blocks=32)) as (_, host, ask):
        await ask(job_of(0, 21))
        await ask(job_of(1, 127))
        assert await asyncio.gather(*(ask(job_of(0, 21)) for _ in range(4))) == [20] * 4
        assert host.hit_tokens == 20


@pytest.mark.parametrize(("apart", "steps_in_flight"), [(0, 1), (1, 2), (3, 1), (7, 2)])
async def test_a_burst_that_does_not_fit_computes_nothing_again_and_copies_little_twice(apart, steps_in_flight):
    backend = moving_ledger(blocks=32, sequences=2, steps_in_flight=steps_in_flight)

    async def ask_later(seed):
        await pause(seed * apart)
        return await ask(job_of(seed, 49, max_tokens=4))

    async with tiered(backend) as (_, _, ask):
        for seed in range(14):
            await ask(job_of(seed, 49))
        written, write = [], backend.write_blocks
        backend.write_blocks = lambda group, blocks, rows: written.extend(blocks) or write(group, blocks, rows)
        assert await asyncio.gather(*map(ask_later, range(10))) == [48] * 10
        assert len(written) < 10 * 12 * 1.5


async def test_a_preempted_sequence_gets_its_output_back_too():
    backend = moving_ledger(blocks=12)
    async with tiered(backend) as (engine, _, ask):
        await asyncio.gather(*(ask(job_of(seed, 9, max_tokens=39)) for seed in range(2)))
    assert engine.scheduler.preemptions == 1
    assert computed(backend) <= 2 * 47 + 3  # and the victim's partial block


async def test_streams_go_on_while_a_restore_hangs():
    backend = moving_ledger(blocks=16)
    async with tiered(backend) as (_, host, ask):
        await ask(job_of(0, 21))
        await ask(job_of(1, 63))
        write = asyncio.Future()
        backend.write_blocks = lambda *_: write
        waiting = asyncio.create_task(ask(job_of(0, 21)))
        await ask(job_of(2, 5, max_tokens=20))
        assert not waiting.done()
        write.set_exception(RuntimeError("the copy failed"))
        assert (await waiting, host.failures) == (0, 1)


async def run_scenario(seed):
    rng = random.Random(seed)
    backend = random_ledger(rng)
    if seed % 4 == 0:
        faults = random.Random(seed)
        backend.fails = lambda: faults.random() < 0.2
    context = backend.limits.max_model_len
    stems = [rng.choices(range(VOCABULARY), k=context) for _ in range(3)]

    async def request(job, arrival, patience, on_arrival):
        await pause(arrival)
        task = asyncio.create_task(ask(job, on_arrival=on_arrival))
        if patience is not None:
            await pause(patience)
            task.cancel()
        await asyncio.wait([task])
        return task.cancelled() or task.result()

    async with tiered(backend, rng.choice([3, 20, 1000]) * ENTRY) as (engine, host, ask):
        jobs = [random_job(rng, stems, context, number) for number in range(6)]
        requests = [
            request(rng.choice(jobs), rng.randrange(400), rng.choice([None, None, rng.randrange(40)]), number % 2)
            for number in range(14)
        ]
        await asyncio.wait_for(asyncio.gather(*requests), 30)  # nothing starves
        pools = engine.scheduler.cache.observers.pools
        await until(lambda: all(pool.free == pool.size for pool in pools))  # nothing leaks
        return host.hit_tokens, host.failures, engine.scheduler.preemptions


async def test_every_job_gets_its_own_answer_whatever_fails_or_is_cancelled(monkeypatch):
    monkeypatch.setattr(states, "_BEFORE_END", (6, 1))  # at the scale of these prompts
    monkeypatch.setattr(states, "_LEAST_GAIN", 2)
    hit_tokens, failures, preemptions = map(sum, zip(*[await run_scenario(seed) for seed in range(40)], strict=True))
    assert hit_tokens > 500
    assert failures > 10
    assert preemptions > 10
