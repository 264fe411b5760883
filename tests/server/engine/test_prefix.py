"""Prefixes that move between engines, against backends that audit every entry and state that a step reads."""

import asyncio
import random
from contextlib import AsyncExitStack, ExitStack, suppress
from dataclasses import replace

import pytest

from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job
from slotserve.server.engine.prefix import EvictedError, NoRoomError
from slotserve.server.service.sources import bring_in
from tests.support.engines import complete, running_engine
from tests.support.ledger import VOCABULARY, expected_output
from tests.support.moving import moving_ledger

from .test_properties import pause


def job_of(prompt, max_tokens=3):
    return Job(prompt, SamplingParams(max_tokens=max_tokens, seed=1))


def prompt_of(seed, length):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


async def prefill(engine, job):
    await complete(engine, replace(job_of(job.prompt, 1), shared_tokens=len(job.prompt) - 1))


async def move(source, target):
    lack = target.reserve(target.length)
    for group, indexes in enumerate(lack.blocks):
        for first in range(0, len(indexes), 2):
            some = indexes[first : first + 2]
            await target.write_blocks(group, some, await source.read_blocks(group, some))
    if lack.state:
        await target.write_state(target.length, await source.read_state(target.length))


def is_all_free(engine):
    cache = engine.scheduler.cache
    pools = [*cache.pools, *([cache.states.pool] if cache.states else [])]
    return not cache.holds and all(pool.free == pool.size for pool in pools)


async def run_scenario(seed):
    rng = random.Random(seed)
    sequences = rng.choice([1, 3])
    shape = {"block_size": rng.choice([1, 3, 4]), "windows": rng.choice([(None,), (None, 5), (6,)])}
    shape |= {"sinks": rng.choice([0, 2]), "states": rng.choice([0, 2 * sequences + rng.choice([0, 4])])}
    near = moving_ledger(blocks=rng.randint(6, 20), sequences=sequences, steps_in_flight=rng.choice([1, 2]), **shape)
    far = moving_ledger(blocks=200, **shape | {"states": shape["states"] and 100})
    context = near.limits.max_model_len
    stems = [prompt_of(seed + stem, context) for stem in range(3)]

    async def request(job, arrival, moves, patience):
        await prefill(sender, job)
        await pause(arrival)
        with sender.prefix(job) as source, receiver.prefix(job) as target:
            if moves:
                moving = asyncio.create_task(move(source, target))
                if patience is not None:
                    await pause(patience)
                    moving.cancel()
                with suppress(NoRoomError, EvictedError, asyncio.CancelledError):
                    await moving
            output = await complete(receiver, job)
        assert output.tokens == expected_output(job.prompt, job.params)
        return output.cached_tokens == len(job.prompt) - 1

    async with running_engine(far) as sender, running_engine(near) as receiver:
        jobs = [job_of(rng.choice(stems)[: rng.randint(1, context - 3)]) for _ in range(12)]
        requests = [
            request(job, rng.randrange(400), rng.random() < 0.8, rng.choice([None, None, rng.randrange(12)]))
            for job in jobs
        ]
        whole = await asyncio.wait_for(asyncio.gather(*requests), 60)
        await pause(40)
        assert is_all_free(receiver)
    return sum(whole)


async def test_imports_amid_other_work_change_no_output_and_leak_nothing():
    assert sum([await run_scenario(seed) for seed in range(30)]) > 100


@pytest.mark.parametrize("states", [0, 4])
async def test_a_hold_outlasts_churn_and_gives_way_to_a_sequence_that_needs_the_room(states):
    async with running_engine(moving_ledger(blocks=16, sequences=2, states=states)) as engine:
        job = job_of(prompt_of(0, 31))
        await prefill(engine, job)
        with engine.prefix(job) as prefix:
            prefix.keep(prefix.length)
            for seed in range(1, 6):
                await complete(engine, job_of(prompt_of(seed, 20)))
            assert prefix.cached == 30
            await asyncio.wait_for(complete(engine, job_of(prompt_of(9, 60))), 20)
            assert prefix.cached < 30
            assert engine.scheduler.preemptions == 0


async def test_a_hold_that_begins_while_a_sequence_waits_for_room_gives_way_too():
    async with running_engine(moving_ledger(blocks=16)) as engine:
        first = job_of(prompt_of(0, 40), 10)
        with ExitStack() as scope:
            prefix = scope.enter_context(engine.prefix(first))
            stream = scope.enter_context(engine.submit([first]))
            stream.finished = lambda: prefix.keep(prefix.length)
            await asyncio.wait_for(complete(engine, job_of(prompt_of(1, 40))), 20)


async def test_an_import_that_cannot_fit_takes_nothing():
    async with running_engine(moving_ledger(blocks=16)) as engine:
        held = job_of(prompt_of(0, 41))
        await prefill(engine, held)
        await pause(10)
        with engine.prefix(held) as one, engine.prefix(job_of(prompt_of(1, 41))) as other:
            one.keep(40)
            with pytest.raises(NoRoomError):
                other.reserve(40)
            assert one.cached == 40


async def test_rows_past_the_prefix_are_never_read_out():
    async with running_engine(moving_ledger(block_size=8)) as engine:
        job = job_of(prompt_of(0, 12))
        await prefill(engine, job)
        with engine.prefix(job) as prefix:
            assert len(await prefix.read_blocks(0, [0, 1])) == 11


@pytest.mark.parametrize("states", [0, 16])
async def test_a_job_that_brings_output_resumes_from_its_imported_prompt(states):
    near, far = moving_ledger(states=states), moving_ledger(states=states)
    job = job_of(prompt_of(0, 31), 12)
    expected = expected_output(job.prompt, job.params)
    resumed = replace(job, output=expected[:7])
    async with running_engine(far) as sender, running_engine(near) as receiver:
        await prefill(sender, job)
        with sender.prefix(job) as source, receiver.prefix(resumed) as target:
            await move(source, target)
        assert (await complete(receiver, resumed)).tokens == expected[7:]
    assert near.computed == 12


async def test_no_claim_lasts_for_a_job_that_goes_on_or_has_finished():
    job = job_of(prompt_of(0, 31), 12)
    resumed = replace(job, output=expected_output(job.prompt, job.params)[:7])

    async def source(prefix):
        assert prefix.claim(prefix.length)

    async with running_engine(moving_ledger()) as engine, AsyncExitStack() as scope:
        await complete(engine, job)
        jobs, prefixes = await bring_in(engine, [resumed, job], 1, [source], scope, finished={1})
        assert len(engine.scheduler.cache.claims) == 1
        with engine.submit(jobs[:1]) as stream:
            stream.on_prompt_read = lambda index: prefixes[index].release()
            (output,) = await anext(stream)
            assert output.cached_tokens > len(job.prompt)
            assert not engine.scheduler.cache.claims
