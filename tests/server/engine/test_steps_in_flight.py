"""What the engine, the watchdog and the metrics do while several steps are open."""

import asyncio
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest

from slotserve.backends import PENDING, BackendError
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job, JobError, stats
from slotserve.server.engine.watchdog import WatchedBackend
from tests.support.engines import complete, generate, running_engine
from tests.support.http import until
from tests.support.ledger import LedgerBackend, expected_output


def job(prompt, max_tokens, **params):
    return Job(prompt, SamplingParams(max_tokens=max_tokens, seed=0, **params))


async def test_decoding_runs_ahead_but_not_past_max_tokens():
    async with running_engine(backend := LedgerBackend(steps_in_flight=2)) as engine:
        await complete(engine, job([1, 2], 5))
    assert [batch.tokens.tolist() for batch in backend.batches] == [[1, 2], *[[PENDING]] * 4]


async def test_a_request_waits_for_a_prefix_that_a_step_in_flight_is_computing():
    async with running_engine(LedgerBackend(steps_in_flight=2)) as engine:
        outputs = await asyncio.gather(*(complete(engine, job([1] * 41, 2)) for _ in range(3)))
    assert [output.cached_tokens for output in outputs] == [0, 40, 40]


@pytest.mark.parametrize("stages", [2, 4])
async def test_a_pipeline_s_steps_share_out_sequences_that_came_together(stages):
    backend = LedgerBackend(steps_in_flight=stages, pipelined=True)
    async with running_engine(backend) as engine:
        await asyncio.gather(*(complete(engine, job([1], 10)) for _ in range(8)))
    first, *rest = (batch.slots.tolist() for batch in backend.batches)
    assert len(first) == 8
    for start in range(0, 8 * stages, stages):
        assert [len(slots) for slots in rest[start : start + stages]] == [8 // stages] * stages
        assert sorted(slot for slots in rest[start : start + stages] for slot in slots) == list(range(8))
    assert backend.overlapped >= len(rest) - 1


async def test_a_pipeline_goes_on_when_the_first_sequence_of_a_step_preempts_itself():
    jobs = [replace(job([token], 11), priority=-token) for token in (1, 2)]
    async with running_engine(LedgerBackend(blocks=12, block_size=1, steps_in_flight=2, pipelined=True)) as engine:
        outputs = await asyncio.wait_for(asyncio.gather(*(complete(engine, one) for one in jobs)), 30)
    assert engine.scheduler.preemptions > 0
    assert [output.tokens for output in outputs] == [expected_output(one.prompt, one.params) for one in jobs]


class Failing(LedgerBackend):
    """Its step of that number raises, having computed nothing."""

    def __init__(self, number, error):
        super().__init__(steps_in_flight=2)
        self._number = number
        self._numbers = itertools.count()
        self._error = error
        self._spoiled = set()

    def _compute(self, batch, slots, rows):
        if next(self._numbers) == self._number:
            self._spoiled = set(batch.slots.tolist())
            raise self._error
        self._spoiled -= set(batch.changed_slots.tolist())
        for slot in self._spoiled:
            self._drawn[slot] = {}
        return super()._compute(batch, slots, rows)


async def test_a_failed_step_spares_a_sequence_that_only_the_step_behind_it_holds():
    first, second = job([1] * 16, 9), job([2] * 4, 9)
    async with running_engine(backend := Failing(0, RuntimeError("oops"))) as engine:
        failed, spared = await asyncio.gather(complete(engine, first), complete(engine, second), return_exceptions=True)
        again = await complete(engine, first)
    assert [len(batch.slots) for batch in backend.batches[:2]] == [1, 2]
    assert isinstance(failed, JobError)
    assert spared.tokens == expected_output(second.prompt, second.params)
    assert (again.tokens, again.cached_tokens) == (expected_output(first.prompt, first.params), 0)


async def test_a_failed_step_spares_a_sequence_that_ended_in_the_step_before_it():
    short, long = job([1], 1), job([2], 9)
    async with running_engine(backend := Failing(1, RuntimeError("oops"))) as engine:
        spared, failed = await asyncio.gather(complete(engine, short), complete(engine, long), return_exceptions=True)
        await until(lambda: not backend.occupied)
        assert engine.scheduler.cache.usage == 0
    assert spared.tokens == expected_output(short.prompt, short.params)
    assert isinstance(failed, JobError)


async def test_a_dead_backend_leaves_no_step_running():
    async with running_engine(backend := Failing(2, BackendError("the device is gone"))) as engine:
        with pytest.raises(JobError, match="the device is gone"):
            await generate(engine, [1])
        await until(lambda: not backend.in_flight)
    assert len(backend.batches) == 4


class Gated:
    """A backend whose steps return when they are told to."""

    def __init__(self):
        self.gates = []

    async def step(self, batch, slots):
        self.gates.append(asyncio.Event())
        await self.gates[-1].wait()
        return []


BATCH = SimpleNamespace(slots=[0], changed_slots=[], lookahead=[], block_tables=[[0]])


async def turns():
    for _ in range(5):
        await asyncio.sleep(0)


@pytest.fixture
async def pass_time(monkeypatch):
    """Moves the loop's clock on, a second at a time."""
    loop = asyncio.get_running_loop()
    clock = SimpleNamespace(now=loop.time())
    monkeypatch.setattr(loop, "time", lambda: clock.now)
    monkeypatch.setattr(stats, "time", SimpleNamespace(monotonic=loop.time))

    async def advance(seconds):
        await turns()
        for _ in range(seconds):
            clock.now += 1
            await turns()

    return advance


async def test_the_watchdog_does_not_charge_a_step_for_the_one_before_it(pass_time):
    watched = WatchedBackend(backend := Gated(), 20)
    first, second = (asyncio.create_task(watched.step(BATCH, None)) for _ in range(2))
    await pass_time(15)
    backend.gates[0].set()
    await pass_time(15)
    assert (first.result(), second.done()) == ([], False)
    await pass_time(7)
    with pytest.raises(BackendError, match="no progress for 20 s"):
        second.result()


async def test_time_with_two_steps_in_flight_is_counted_once_and_is_no_gap(pass_time):
    totals, backend = stats.StepStats(), Gated()
    steps = []

    def start(batch=BATCH):
        steps.append(asyncio.create_task(totals.timed_step(backend, batch, None)))

    start(SimpleNamespace(**{**vars(BATCH), "changed_slots": [0]}))
    await pass_time(1)
    start()
    for gate in range(2):
        await pass_time(4)
        backend.gates[gate].set()
    await pass_time(2)
    start()
    await pass_time(3)
    backend.gates[2].set()
    await asyncio.gather(*steps)
    assert (totals.steps, totals.step_seconds, totals.gap_seconds) == pytest.approx((3, 12, 2))
