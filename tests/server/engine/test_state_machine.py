"""Hypothesis searches for an order of arrivals, aborts and steps that the ledger's audit rejects."""

import asyncio
from collections import deque
from contextlib import ExitStack

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from slotserve.sampling import SamplingParams
from slotserve.server.engine import Engine, Job
from tests.support.ledger import VOCABULARY, LedgerBackend, expected_output

REQUESTS = st.fixed_dictionaries(
    {
        "max_tokens": st.sampled_from([16, 16, 3, 0]),
        "stem": st.integers(0, VOCABULARY - 1),
        "choices": st.sampled_from([1, 1, 2]),
        "urgency": st.sampled_from([1, 1, 0, -1]),  # over the last arrival's, since overtaking is the hard case
        "scored": st.booleans(),
    }
)


class SteppedLedger(LedgerBackend):
    """Holds each step in flight until the test lets it go, and keeps what the engine would only log."""

    def __init__(self, **limits):
        super().__init__(**limits)
        self.permits = deque()  # of the steps in flight, oldest first
        self.problem = None

    async def wait(self, batch):
        self.permits.append(asyncio.get_running_loop().create_future())
        await self.permits[-1]

    async def step(self, batch, slots):
        try:
            return await super().step(batch, slots)
        except Exception as error:
            self.problem = self.problem or error
            raise


class Client:
    """Submits the choices of one prompt."""

    def __init__(self, engine, jobs):
        self.jobs = jobs
        self.scope = ExitStack()
        self.stream = self.scope.enter_context(engine.submit(jobs))

    async def check_answers(self):
        tokens = [[] for _ in self.jobs]
        scored = [0] * len(self.jobs)
        async for outputs in self.stream:
            for output in outputs:
                tokens[output.index] += output.tokens
                scored[output.index] += len(output.prompt_logprobs)
        assert tokens == [expected_output(job.prompt, job.params) for job in self.jobs]
        assert scored == [(len(job.prompt) - 1) * job.params.prompt_logprobs for job in self.jobs]


class EngineMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = asyncio.new_event_loop()
        self.clients = []
        self.priority = 0
        self.task = None

    @initialize(
        blocks=st.integers(12, 20),
        block_size=st.sampled_from([1, 1, 2, 3]),
        windows=st.sampled_from([(None,), (None, 2), (7, 3), (3, None)]),
        window_spare=st.sampled_from([None, 0, 2]),
        sinks=st.sampled_from([0, 1]),
        lookahead=st.sampled_from([0, 2]),
        budget=st.sampled_from([3, 4, 5, 1, 16]),
        steps_in_flight=st.sampled_from([2, 1, 2, 3]),
        pipelined=st.booleans(),
    )
    def start(self, **limits):
        self.backend = SteppedLedger(sequences=5, **limits)
        self.engine = Engine(self.backend, self.backend.limits, frozenset())
        self.task = self.loop.create_task(self.engine.run())

    @rule(request=REQUESTS, length=st.integers(1, 11), steps=st.integers(0, 2))
    def arrive(self, request, length, steps):
        self._submit(length, **request)
        self.step(steps)

    @rule(before=REQUESTS, filling=REQUESTS, after=REQUESTS, spare=st.integers(1, 3))
    def fill_the_cache_between_two_short_prompts(self, before, filling, after, spare):
        """The first grows while the long prompt is read, so the cache runs out midway."""
        self.arrive(before, 1, steps=1)
        room = round((1 - self.engine.scheduler.cache.usage) * self.backend.limits.max_model_len)
        self.arrive(filling, max(room - spare, 1), steps=1)
        self.arrive(after, 1, steps=1)

    def _submit(self, length, max_tokens, stem, choices, urgency, scored):
        context = self.backend.limits.max_model_len
        self.priority -= urgency
        prompt = [stem] * length
        fields = {
            "max_tokens": min(max_tokens, context - len(prompt)),
            "logprobs": 0 if scored else None,
            "prompt_logprobs": scored,
        }
        shared = len(prompt) - 1 if choices > 1 else 0
        jobs = [
            Job(prompt, SamplingParams(seed=seed, **fields), priority=self.priority, shared_tokens=shared)
            for seed in range(choices)
        ]
        self.clients.append(Client(self.engine, jobs))

    @precondition(lambda self: self.clients)
    @rule(number=st.integers(0, 20))
    def abort(self, number):
        self.clients.pop(number % len(self.clients)).scope.close()

    @rule(slots=st.sets(st.integers(0, 4)))
    def step_with_deferred_draws(self, slots):
        self.backend.defers = slots.__contains__
        self.step(1)
        self.backend.defers = lambda slot: False

    @rule(count=st.integers(1, 4))
    def step(self, count):
        self.loop.run_until_complete(self._run_steps(count))

    def teardown(self):
        try:
            if self.task and not self.backend.problem:
                self.loop.run_until_complete(self._finish())
        finally:
            if tasks := asyncio.all_tasks(self.loop):
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks))
            self.loop.close()

    async def _run_steps(self, count):
        """Ends with the next step in flight, if there is one, so that arrivals and aborts meet it there."""
        for _ in range(count):
            if not await self._step_in_flight():
                break
            self.backend.permits.popleft().set_result(None)
        await self._step_in_flight()
        if self.backend.problem:
            raise self.backend.problem

    async def _step_in_flight(self):
        for _ in range(8):  # more turns of the loop than lie between two steps
            if len(self.backend.permits) == self.backend.limits.steps_in_flight:
                break
            await asyncio.sleep(0)
        if self.task.done():
            self.task.result()
        return bool(self.backend.permits)

    async def _finish(self):
        await self._run_steps(10_000)
        scheduler = self.engine.scheduler
        assert (len(scheduler.waiting), scheduler.running) == (0, {}), "a sequence starves"
        assert (self.backend.occupied, scheduler.cache.usage) == (set(), 0), "a slot or a block has leaked"
        for client in self.clients:
            await client.check_answers()
            client.scope.close()


TestEngineMachine = EngineMachine.TestCase
TestEngineMachine.settings = settings(max_examples=300, stateful_step_count=10)
