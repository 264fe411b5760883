"""Random arrivals, aborts, deferred draws and cache pressure, against a backend that audits every step."""

import asyncio
import random
from functools import partial

import pytest

from slotserve.backends import PENDING
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job
from tests.support.engines import complete, running_engine
from tests.support.ledger import VOCABULARY, LedgerBackend, expected_output


def random_job(rng, stems, context, number):
    prompt = (
        rng.choice(stems)[: rng.randint(1, rng.choice([context // 3, context]))]
        + rng.choices(range(VOCABULARY), k=rng.randrange(6))
    )[: context - 1]
    scored = rng.random() < 0.2
    params = SamplingParams(
        max_tokens=rng.randint(0, context - len(prompt)),
        seed=number,
        top_k=rng.randrange(4),
        stop_token_ids=frozenset({0} if rng.random() < 0.2 else ()),
        logprobs=0 if scored else None,
        prompt_logprobs=scored,
    )
    shared = rng.choice([0, len(prompt) - 1, len(prompt)])
    return Job(prompt, params, shared_tokens=shared, priority=rng.choice([0, 0, 0, -1, 1]), caller=rng.choice("ab"))


async def pause(turns):
    for _ in range(turns):
        await asyncio.sleep(0)


def equal_groups(rng, **flight):
    return LedgerBackend(
        blocks=rng.randint(3, 12),
        block_size=rng.choice([1, 3, 4]),
        windows=rng.choice([(None,), (None,), (5,), (None, 2), (7, 3)]),
        sinks=rng.choice([0, 0, 1, 5]),
        lookahead=rng.choice([0, 0, 3]),
        sequences=rng.choice([1, 3, 6, 6]),
        budget=rng.choice([1, 2, 5, 16, 64]),
        **flight,
    )


def unequal_groups(rng, **flight):
    """The groups with a window have little more than one sequence needs, and down to a sixth of the other's blocks."""
    return LedgerBackend(
        blocks=rng.randint(12, 24),
        block_size=rng.choice([1, 2, 3]),
        windows=rng.choice([(None, 2), (5, None), (None, 7, 3), (7, 3)]),
        window_spare=rng.choice([0, 0, 1, 4]),
        sinks=rng.choice([0, 0, 1, 4]),
        lookahead=rng.choice([0, 0, 3]),
        sequences=rng.choice([1, 3, 6, 6]),
        budget=rng.choice([1, 2, 5, 8]),
        **flight,
    )


async def run_scenario(seed, make_backend):
    rng = random.Random(seed)
    backend = make_backend(rng)
    if seed % 3 == 0:
        delays = random.Random(seed)
        backend.defers = lambda slot: delays.random() < 0.3
    context = backend.limits.max_model_len
    stems = [rng.choices(range(VOCABULARY), k=context) for _ in range(2)]

    async def request(job, arrival, patience):
        await pause(arrival)
        task = asyncio.create_task(complete(engine, job))
        if patience is not None:
            await pause(patience)
            if task.cancel():
                return 0
        output = await task
        assert output.tokens == expected_output(job.prompt, job.params)
        assert output.finish_reason == ("stop" if job.params.stop_token_ids & set(output.tokens) else "length")
        scored = range(len(job.prompt) - 1) if job.params.prompt_logprobs else ()
        assert [-entry.logprob for entry in output.prompt_logprobs] == list(scored)
        return output.cached_tokens

    async with running_engine(backend) as engine:
        jobs = [random_job(rng, stems, context, number) for number in range(rng.randint(1, 7))]
        requests = [
            request(rng.choice(jobs), rng.randrange(60), rng.choice([None, None, rng.randrange(80)]))
            for _ in range(rng.randint(2, 14))
        ]
        cached = await asyncio.wait_for(asyncio.gather(*requests), 30)  # nothing starves
        await pause(10 * backend.limits.steps_in_flight**2)
        scheduler = engine.scheduler
        assert (len(scheduler.waiting), scheduler.running, backend.occupied) == (0, {}, set())
        assert scheduler.cache.usage == 0
        # A leaked block or slot would leave no room for these.
        fillers = [Job([1] * (context - 1), SamplingParams(max_tokens=1, seed=0))] * backend.limits.max_num_seqs
        await asyncio.wait_for(asyncio.gather(*(complete(engine, job) for job in fillers)), 30)
        assert sorted(scheduler._free_slots) == list(range(backend.limits.max_num_seqs))
    copies = sum(len(batch.block_copies) for batch in backend.batches)
    pending = sum(PENDING in batch.tokens for batch in backend.batches)
    return scheduler.preemptions, sum(cached), copies, backend.overlapped, pending


@pytest.mark.parametrize(
    ("make_backend", "seeds", "flight"),
    [
        *((equal_groups, range(first, first + 50), {}) for first in range(0, 200, 50)),
        (unequal_groups, range(300, 400), {}),
        (equal_groups, range(200, 300), {"steps_in_flight": 2}),
        (unequal_groups, range(300, 350), {"steps_in_flight": 2}),
        (equal_groups, range(150, 200), {"steps_in_flight": 3}),
        (equal_groups, range(50), {"steps_in_flight": 2, "pipelined": True}),
        (unequal_groups, range(350, 400), {"steps_in_flight": 4, "pipelined": True}),
    ],
)
async def test_every_job_gets_its_own_answer_and_nothing_leaks(make_backend, seeds, flight):
    totals = [await run_scenario(seed, partial(make_backend, **flight)) for seed in seeds]
    preemptions, cached_tokens, copies, overlapped, pending = map(sum, zip(*totals, strict=True))
    assert preemptions > 10, "the scenarios put no pressure on the cache"
    assert cached_tokens > 100, "the scenarios share no prefixes"
    assert copies > 3, "the scenarios share no partial blocks"
    assert (overlapped > 500) == bool(flight)
    assert (pending > 200) == (bool(flight) and "pipelined" not in flight)
