"""Recurrent states in the engine, against a backend that audits every one that is read."""

import asyncio
import random
from dataclasses import replace
from functools import partial

import pytest

from slotserve.backends import PENDING
from slotserve.sampling import SamplingParams, TokenLogprobs
from slotserve.server.engine import Job, states
from slotserve.server.engine.beams import search_beams
from tests.support.engines import complete, running_engine
from tests.support.ledger import VOCABULARY, LedgerBackend, expected_output, fingerprint

from .test_properties import pause, random_job


class StateLedger(LedgerBackend):
    """Each state holds a fingerprint of the tokens that made it. Only a job with a grammar has its draws deferred."""

    def __init__(self, *, states, **sizes):
        super().__init__(**sizes)
        self.limits = replace(self.limits, states=states)
        self.states = {0: fingerprint([])}
        self.has_grammar = {}

    def _check_order(self, batch):
        """A prompt that was cut short at a snapshot may be followed by others."""

    def _compute(self, batch, slots, rows):
        self.has_grammar |= {slot: slot in batch.grammars for slot in batch.changed_slots.tolist()}
        sources, targets = batch.state_sources.tolist(), batch.state_targets.tolist()
        assert len(set(targets)) == len(targets)
        assert all(0 < target <= self.limits.states for target in targets)
        void = self._fill_in(batch, rows)
        for index, slot in enumerate(batch.slots.tolist()):
            assert targets[index] not in sources[:index] + sources[index + 1 :]
            start, end = batch.positions[batch.starts[index]], batch.context_lengths[index]
            assert slot in void or self.states[sources[index]] == fingerprint(rows[slot, :start])
            self.states[targets[index]] = None if slot in void else fingerprint(rows[slot, :end])
        return super()._compute(batch, slots, rows)


async def run_scenario(seed, **flight):
    rng = random.Random(seed)
    sequences = rng.choice([1, 3, 6])
    backend = StateLedger(
        states=2 * sequences + rng.choice([0, 0, 3, 20]),
        sequences=sequences,
        blocks=rng.randint(3, 14),
        block_size=rng.choice([1, 3, 4]),
        windows=rng.choice([(None,), (None,), (None, 5)]),
        budget=rng.choice([1, 5, 16, 64]),
        **flight,
    )
    delays = random.Random(seed)
    backend.defers = lambda slot: backend.has_grammar[slot] and delays.random() < 0.3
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
        return output.cached_tokens

    async with running_engine(backend) as engine:
        jobs = [random_job(rng, stems, context, number) for number in range(rng.randint(1, 7))]
        jobs = [replace(job, grammar=rng.choice([None, None, object()])) for job in jobs]
        requests = [
            request(rng.choice(jobs), rng.randrange(60), rng.choice([None, None, rng.randrange(80)]))
            for _ in range(rng.randint(2, 14))
        ]
        cached = await asyncio.wait_for(asyncio.gather(*requests), 30)
        await pause(10 * backend.limits.steps_in_flight**2)
        assert engine.scheduler.cache.states.pool.free == backend.limits.states
    return engine.scheduler.preemptions, sum(cached), sum(PENDING in batch.tokens for batch in backend.batches)


@pytest.mark.parametrize(
    "flight", [{}, {"steps_in_flight": 2}, {"steps_in_flight": 3}, {"steps_in_flight": 3, "pipelined": True}]
)
async def test_every_step_reads_the_right_state_and_none_leaks(flight, monkeypatch):
    monkeypatch.setattr(states, "_BEFORE_END", (6, 1))  # at the scale of these prompts
    monkeypatch.setattr(states, "_LEAST_GAIN", 2)
    totals = [await run_scenario(seed, **flight) for seed in range(30)]
    preemptions, cached_tokens, pending = map(sum, zip(*totals, strict=True))
    assert preemptions > 10
    assert cached_tokens > 100
    assert (pending > 100) == (bool(flight) and "pipelined" not in flight)


class Roomy(StateLedger):
    def __init__(self, states=32, **flight):
        super().__init__(states=states, blocks=1024, block_size=16, budget=512, **flight)

    def _check_visible(self, tables, history):
        """Too slow at these lengths."""

    @property
    def computed(self):
        return sum(len(batch.tokens) for batch in self.batches)


def text(length, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=length)


def job(prompt, max_tokens=1, **fields):
    return Job(prompt, SamplingParams(max_tokens=max_tokens, seed=0), **fields)


@pytest.mark.parametrize("steps_in_flight", [1, 2])
async def test_a_chats_next_turn_resumes_from_its_reply_or_from_its_prompt(steps_in_flight):
    prompt = text(1000, 0)
    async with running_engine(Roomy(states=16, steps_in_flight=steps_in_flight)) as engine:
        reply = (await complete(engine, job(prompt, 400))).tokens  # it passes more block edges than there are states
        verbatim = await complete(engine, job(prompt + reply + text(20, 1)))
        rewritten = await complete(engine, job(prompt[:-5] + text(300, 2)))
    assert (verbatim.cached_tokens, rewritten.cached_tokens) == (1392, 992)


@pytest.mark.parametrize("together", [False, True])
async def test_prompts_that_share_a_system_prompt_resume_near_its_end_and_then_at_it(together):
    system = text(1024, 0)
    jobs = [job(system + text(60, seed)) for seed in range(1, 5)]
    async with running_engine(Roomy()) as engine:
        run = partial(complete, engine)
        outputs = await asyncio.gather(*map(run, jobs)) if together else [await run(each) for each in jobs]
    assert [output.cached_tokens for output in outputs] == [0, 944, 1024, 1024]


async def test_a_prompt_that_was_given_up_resumes_where_it_stopped():
    backend, prompt = Roomy(), text(3000, 0)
    async with running_engine(backend) as engine:
        with engine.submit([job(prompt)]):
            while len(backend.batches) < 3:
                await pause(1)
        assert (await complete(engine, job(prompt))).cached_tokens >= 1024


async def test_choices_compute_their_prompt_once():
    backend, prompt = Roomy(), text(203, 0)
    async with running_engine(backend) as engine:
        await asyncio.gather(*(complete(engine, job(prompt, shared_tokens=202, choice=n)) for n in range(4)))
    assert backend.computed == 202 + 4


async def test_beams_compute_one_token_a_round_and_evict_no_prompts_snapshot():
    class Ranking(Roomy):
        def _compute(self, batch, slots, rows):
            results = super()._compute(batch, slots, rows)
            for result in results:
                result.logprobs = [TokenLogprobs(-1.0, ((0, -1.0), (1, -1.1), (2, -1.3)))] * len(result.tokens)
            return results

    backend, other = Ranking(states=16), text(100, 1)
    async with running_engine(backend) as engine:
        await complete(engine, job(other))
        with search_beams(engine, [job(text(50, 0), 30)], 3, 1.0) as stream:
            assert len([output async for outputs in stream for output in outputs]) == 3
        assert backend.computed == 100 + 50 + 29 * 3
        assert (await complete(engine, job(other))).cached_tokens == 80
