"""What a worker expects of its next steps, and when it declines. The device's clock is simulated."""

import asyncio
import itertools
import random
from contextlib import ExitStack, asynccontextmanager

import pytest
from msgspec.structs import replace

from slotserve.backends import CacheGroup
from slotserve.sampling import SamplingParams
from slotserve.server.engine import Job
from slotserve.server.pace import Outlook
from slotserve.server.service.admission import Admission
from slotserve.server.service.pacing import Pacer
from tests.support.engines import running_engine
from tests.support.http import until
from tests.support.paced import Paced

TARGET_MS = 25
INSISTS, EXPLORES = Outlook(), Outlook(explores=True)


class Worker:
    def __init__(self, device, engine, scope):
        self.device, self.engine, self.scope, self.admission = device, engine, scope, Admission(1000)
        self.pacer = Pacer("tiny", engine, self.admission, TARGET_MS / 1000, device.clock)
        self._first_tokens = itertools.count(1)

    async def run(self, streams, steps, prompt=4, tokens=2000):
        for _ in range(streams):
            job = Job([next(self._first_tokens)] * prompt, SamplingParams(max_tokens=tokens))
            self.scope.enter_context(self.engine.submit([job]))
        await self.device.advance(steps)

    async def empty(self):
        self.scope.close()
        await self.device.run_freely()
        await until(lambda: not self.engine.scheduler.running)

    def ms(self, joining=1):
        return 1000 * self.pacer.between_tokens(joining)

    def beside(self, pace, **fields):
        """What a relay says that has heard of one other worker."""
        fields = {"worker": "other", "can_meet_target": True, "backlog": 0, "gain": 0, **fields}
        return Outlook((replace(self.pacer.report(), pace=pace, **fields),), explores=True)


@pytest.fixture
def working(plain_model, monkeypatch):
    @asynccontextmanager
    async def start(step_ms, *, probes=True, stalls_ms=None, tokens=None, **options):
        device = Paced(plain_model, monkeypatch, step_ms, **options)
        device.stalls_ms, device.tokens = stalls_ms or device.stalls_ms, tokens or device.tokens
        async with running_engine(device) as engine:
            with ExitStack() as scope:
                worker = Worker(device, engine, scope)
                scope.callback(worker.pacer.close)
                if probes:
                    await worker.pacer.probe()
                yield worker

    return start


@pytest.mark.parametrize("seed", range(8))
async def test_the_probe_tells_the_time_of_batches_that_have_not_run(working, seed):
    draw = random.Random(seed)
    step_ms, row_ms = draw.uniform(4, 12), draw.choice([0, draw.uniform(0.2, 2)])
    compiling = [3000, 2000]
    stalls = itertools.chain(compiling, iter(lambda: draw.uniform(0, 0.02 * step_ms), None))
    async with working(step_ms, row_ms=row_ms, max_num_seqs=32, stalls_ms=stalls) as worker:
        for streams in (1, 3, 10, 24):
            assert worker.ms(streams) == pytest.approx(step_ms + row_ms * streams, rel=0.05)


@pytest.mark.parametrize(
    ("options", "expected_ms"),
    [
        ({"steps_in_flight": 2}, 12),  # though each call takes two steps' time
        ({"steps_in_flight": 2, "pipelined": True}, 12),  # though steps return twice as often
        ({"tokens": itertools.cycle([1, 1, 7]), "lookahead": 7}, 4),
        ({"tokens": itertools.cycle([0, 0, 1]), "cache_groups": ()}, 36),  # a runtime whose steps only poll
    ],
    ids=["in flight", "pipeline", "drafts", "polling"],
)
async def test_it_is_the_time_between_tokens_and_not_between_steps(working, options, expected_ms):
    async with working(12, **options) as worker:
        await worker.run(4, steps=150)
        assert worker.ms() == pytest.approx(expected_ms, rel=0.1)


async def test_long_contexts_count(working):
    async with working(10, context_ms=0.002) as worker:
        assert worker.ms(4) == pytest.approx(10, rel=0.02)
        await worker.run(3, steps=150, prompt=3000)
        assert worker.ms() == pytest.approx(10 + 0.002 * 4 * 3150, rel=0.1)


async def test_a_long_prompt_counts_while_it_is_read_beside_a_stream(working):
    async with working(10, prompt_ms=0.3, max_num_batched_tokens=128) as worker:
        await worker.run(1, steps=20)
        assert not worker.pacer.declines(1, worker.beside(10))
        await worker.run(1, steps=8, prompt=6000)
        assert worker.pacer.declines(1, worker.beside(10))
        await worker.run(0, steps=200)
        assert not worker.pacer.declines(1, worker.beside(10))


async def test_one_stall_changes_nothing_but_a_slower_device_is_noticed(working):
    async with working(10) as worker:
        await worker.run(2, steps=20)
        worker.device.stalls_ms = itertools.chain([900], itertools.repeat(0))
        await worker.run(0, steps=3)
        assert worker.ms() == pytest.approx(10)
        worker.device.step_ms = 50
        await worker.run(0, steps=6)
        assert worker.ms() == pytest.approx(50, rel=0.05)


async def test_a_worker_that_declines_everything_notices_that_it_has_recovered(working):
    async with working(50) as worker:
        worker.device.step_ms = 10
        steps = worker.engine.stats.steps
        assert worker.pacer.declines(1, EXPLORES)
        await asyncio.sleep(0.01)
        assert worker.engine.stats.steps == steps  # it has only just measured itself
        worker.device.clock.now += 6
        assert worker.pacer.declines(1, EXPLORES)
        await until(lambda: worker.engine.stats.steps > steps and not worker.engine.scheduler.running)
        assert not worker.pacer.declines(1, EXPLORES)


async def test_a_worker_with_no_measurements_takes_requests(working):
    async with working(50, probes=False) as worker:
        assert not worker.pacer.declines(1, worker.beside(10))


async def test_a_burst_is_cut_off_before_any_of_it_runs(working):
    async with working(10, row_ms=2, max_num_seqs=32) as worker:
        while not worker.pacer.declines(1, worker.beside(12)):
            worker.scope.enter_context(worker.admission.place(0, "", 1))
        assert worker.admission.waiting == 7  # 24 ms, and one more would make 26


async def test_a_request_counts_with_all_its_choices(working):
    async with working(10, row_ms=2, max_num_seqs=32) as worker:
        assert not worker.pacer.declines(7, None)
        assert worker.pacer.declines(8, None)


async def test_a_slow_worker_declines_only_for_one_that_would_do_better(working):
    async with working(50) as worker:
        own = worker.pacer.report().worker
        assert worker.pacer.declines(1, worker.beside(10))
        assert worker.pacer.declines(1, EXPLORES)
        assert not worker.pacer.declines(1, INSISTS)
        assert not worker.pacer.declines(1, worker.beside(45))
        assert not worker.pacer.declines(1, worker.beside(15, backlog=4))
        assert not worker.pacer.declines(1, replace(worker.beside(10, model="other"), explores=False))
        assert not worker.pacer.declines(1, replace(worker.beside(10, worker=own), explores=False))
        await worker.run(8, steps=2)
        assert worker.pacer.declines(1, worker.beside(15, backlog=4))  # its own slots are full now


async def test_a_slow_worker_takes_of_a_backlog_only_what_adds_throughput(working):
    async with working(50, row_ms=50) as worker:
        behind = worker.beside(40, backlog=10, gain=1.0)
        await worker.run(2, steps=10)
        assert not worker.pacer.declines(1, behind)  # from 13.3 tokens a second to 15
        await worker.run(2, steps=10)
        assert worker.pacer.declines(1, behind)  # from 16 to 16.7


async def test_a_full_worker_that_meets_the_target_keeps_its_queue(working):
    async with working(10) as worker:
        await worker.run(24, steps=20)
        assert not worker.pacer.declines(1, None)
        await worker.run(0, steps=200)
        assert not worker.pacer.declines(1, worker.beside(10))  # an open breaker would leave it idle
        assert worker.pacer.declines(1, None)  # with no relay, nothing else sends a slow pool its backlog


async def test_a_crowded_worker_that_knows_of_no_other_takes_the_request(working):
    async with working(10, row_ms=4) as worker:
        await worker.run(6, steps=10)
        assert worker.ms() > TARGET_MS
        assert not worker.pacer.declines(1, EXPLORES)
        assert not worker.pacer.declines(1, worker.beside(26))  # nor does it for one that is nearly as crowded
        assert worker.pacer.declines(1, worker.beside(24))


@pytest.mark.parametrize(
    ("options", "fitting"),
    [({}, 8), ({"row_ms": 4}, 3), ({"cache_groups": (CacheGroup(5),), "block_size": 1024}, 5)],
    ids=["slots", "speed", "cache"],
)
async def test_only_a_lasting_excess_is_a_backlog(working, options, fitting):
    async with working(10, **options) as worker:
        await worker.run(12, steps=20)
        assert worker.pacer.report().backlog == 0
        await worker.run(0, steps=200)
        assert worker.pacer.report().backlog == 12 - fitting
        await worker.empty()
        assert worker.pacer.report().backlog == 0
        worker.device.clock.now += 60
        await worker.run(12, steps=20)
        assert worker.pacer.report().backlog == 0
