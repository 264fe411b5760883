"""A grammar whose masks are costly slows only its own sequences, and changes no bit of what they give."""

import asyncio
import json
import random
import threading
from concurrent import futures
from dataclasses import replace
from itertools import product

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from slotserve.backends import Speculation
from slotserve.backends.cpu import CpuBackend
from slotserve.sampling import Grammar, SamplingParams, following
from slotserve.sampling.round_robin import RoundRobinExecutor
from slotserve.server.engine import Job
from tests.backends.runtime.test_speculation import save_medusa
from tests.support.checkpoints import SHAPE, save_tiny
from tests.support.device import DeviceCopy, RunningAhead
from tests.support.engines import complete, generate, running_engine
from tests.support.http import until

END = 0
COSTLY = 0.01
PATTERN = "(ab[cd]){20}[a-z]{0,9}"


class Bytes:
    """A token for each byte that the tiny model has an id for."""

    eos_token_id = END
    bos_token_id = None
    special_token_ids = (END,)
    tokens = (b"<end>", *(bytes([byte]) for byte in range(1, SHAPE["vocab_size"])))

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


class Clock(threading.local):
    now = 0.0


class Meter:
    """Says what a grammar's masks cost, and can hold those in the background back."""

    def __init__(self, clock, cost):
        self.clock = clock
        self.cost = cost
        self.gate = threading.Event()
        self.gate.set()
        self.in_step = self.in_background = self.held = 0
        self.in_use = threading.Lock()

    def compute(self, matcher):
        if threading.current_thread().name.startswith("slotserve-masks"):
            self.held += not self.gate.is_set()
            assert self.gate.wait(30)
            self.in_background += 1
        else:
            self.in_step += 1
        self.clock.now += self.cost()
        return matcher.compute_bitmask()


class Metered:
    """llguidance's matcher under a meter. Its copies share a lexer, so using two at once is an error."""

    def __init__(self, matcher, meter):
        self._matcher = matcher
        self._meter = meter

    def deep_copy(self):
        return Metered(self._matcher.deep_copy(), self._meter)

    def compute_bitmask(self):
        return self._alone(self._meter.compute, self._matcher)

    def __getattr__(self, name):
        return lambda *arguments: self._alone(getattr(self._matcher, name), *arguments)

    def _alone(self, function, *arguments):
        assert self._meter.in_use.acquire(blocking=False), "two threads use one grammar"
        try:
            return function(*arguments)
        finally:
            self._meter.in_use.release()


@pytest.fixture
def metered(monkeypatch):
    """Makes a grammar and its meter. No time passes but what the meters charge."""
    clock, meters = Clock(), []
    monkeypatch.setattr(following, "thread_time", lambda: clock.now)

    def make(cost, source=None):
        source = source or LLMatcher.grammar_from_regex(PATTERN)
        matcher = LLMatcher(LLTokenizer(TokenizerWrapper(Bytes())), source, log_level=0)
        meters.append(Meter(clock, cost))
        return Grammar("lark", source, Metered(matcher, meters[-1])), meters[-1]

    yield make
    for meter in meters:
        meter.gate.set()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    head = save_tiny(folder, "llama").lm_head.weight.numpy()
    save_medusa(folder / "heads", [head, head], SHAPE["hidden_size"])
    return folder


class Counting(CpuBackend):
    def __init__(self):
        super().__init__()
        self.deferrals = self.accepted = 0

    async def step(self, batch, slots):
        results = await super().step(batch, slots)
        self.deferrals += sum(result.deferred for result in results)
        self.accepted += sum(max(len(result.tokens) - 1, 0) for result in results)
        return results


class CountingAhead(Counting, RunningAhead):
    pass


class CountingOnADevice(Counting):
    def create_arrays(self, ops):
        return DeviceCopy()


def choices(grammar, count, prompt=(5, 6, 7), **params):
    params = SamplingParams(**{"max_tokens": 70, "seed": 1, **params})
    return [Job(prompt, params, choice, grammar=grammar, shared_tokens=len(prompt) - 1) for choice in range(count)]


def engine_of(backend, model, **config):
    return running_engine(backend, model, end_ids=frozenset({END}), threads=1, **config)


async def test_other_requests_go_on_while_a_costly_mask_is_held_back(model, metered):
    (costly, meter), (cheap, _) = metered(lambda: COSTLY), metered(lambda: 0)
    meter.gate.clear()
    async with engine_of(Counting(), model) as engine:
        slow = asyncio.gather(*(complete(engine, job) for job in choices(costly, 8)))
        await until(lambda: meter.held)
        plain = await generate(engine, [1], max_tokens=40, ignore_eos=True)
        constrained = await complete(engine, choices(cheap, 1)[0])
        assert (len(plain.tokens), meter.in_step, meter.in_background) == (40, 1, 0)
        meter.gate.set()
        outputs = await slow
    assert outputs[0].tokens == constrained.tokens
    assert meter.in_step + meter.in_background == sum(len(output.tokens) for output in outputs)


@pytest.mark.parametrize("others_remain", [False, True])
async def test_masks_that_nobody_waits_for_are_never_computed(model, metered, others_remain):
    costly, meter = metered(lambda: COSTLY)
    meter.gate.clear()
    async with engine_of(backend := Counting(), model, max_num_seqs=8) as engine:
        with engine.submit(choices(costly, 8)):
            await until(lambda: meter.held and backend.deferrals > 16)
        await until(lambda: not engine.scheduler.running)
        heirs = choices(None, 8 if others_remain else 0, max_tokens=500, ignore_eos=True)
        with engine.submit(heirs) as stream:
            await anext(stream, None)
            meter.gate.set()
            background = backend.loaded.launch.__self__._sampler.grammars._background
            await asyncio.wrap_future(background._executor.submit(int))  # after all that was queued
    assert meter.in_background == 1


async def test_a_grammar_is_cheap_again_once_its_masks_are(model, metered):
    grammar, meter = metered(lambda: COSTLY if 3 < meter.in_step + meter.in_background < 7 else 0)
    async with engine_of(Counting(), model) as engine:
        output = await complete(engine, choices(grammar, 1)[0])
    assert 2 < meter.in_background < 40
    assert meter.in_step + meter.in_background == len(output.tokens) > 60


async def test_many_masks_that_are_each_a_little_slow_count_as_costly(model, metered):
    grammar, meter = metered(lambda: 0.0015)
    async with engine_of(Counting(), model) as engine:
        await asyncio.gather(*(complete(engine, job) for job in choices(grammar, 32, max_tokens=2)))
    assert meter.in_step < 5


async def test_an_ordinary_grammar_stays_in_the_step_and_keeps_its_drafts(model, metered):
    schema = {"type": "array", "items": {"const": "the same words"}, "minItems": 9}
    grammar, meter = metered(lambda: 0.0002, LLMatcher.grammar_from_json_schema(json.dumps(schema)))
    async with engine_of(backend := Counting(), model, speculation=Speculation("draft", model)) as engine:
        await asyncio.gather(*(complete(engine, job) for job in choices(grammar, 2)))
    assert (meter.in_background, backend.deferrals) == (0, 0)
    assert backend.accepted > 20


@pytest.mark.parametrize(
    ("backend", "proposer"),
    [*product([Counting, CountingOnADevice], [None, "ngram", "draft", "medusa"]), (CountingAhead, None)],
)
async def test_no_deferral_changes_a_bit(model, metered, monkeypatch, backend, proposer):
    speculation = proposer and Speculation(proposer, {"draft": model, "medusa": model / "heads"}.get(proposer))

    async def run(backend, cost, speculation):
        (first, _), (second, _) = metered(cost), metered(cost)
        jobs = [
            *choices(first, 3, prompt=range(1, 41), logprobs=2, frequency_penalty=0.3),
            *choices(second, 1, prompt=range(9, 41), logprobs=1, prompt_logprobs=True, repetition_penalty=1.2),
            *choices(first, 1, temperature=0, logprobs=0),
            *choices(None, 1, logprobs=0, ignore_eos=True),
        ]
        config = {"speculation": speculation, "kv_cache_tokens": 288, "max_num_batched_tokens": 24}
        async with engine_of(counting := backend(), model, **config) as engine:
            outputs = await asyncio.gather(*(complete(engine, job) for job in jobs))
        assert engine.scheduler.preemptions > 0
        return [replace(output, cached_tokens=0) for output in outputs], counting

    expected, plain = await run(Counting, lambda: 0, None)
    assert plain.deferrals == 0

    # Grammars turn costly and cheap at random, also within a step, and a third of the ready masks seem not to be.
    costs, delays, done = random.Random(0), random.Random(1), futures.Future.done
    monkeypatch.setattr(futures.Future, "done", lambda future: done(future) and delays.random() > 0.3)
    outputs, counting = await run(backend, lambda: COSTLY if costs.random() < 0.04 else 0, speculation)
    assert outputs == expected
    assert counting.deferrals > 10
    assert counting.accepted > 0 or proposer in (None, "medusa")


def test_a_grammar_with_many_masks_takes_turns_with_one_that_has_few():
    background, gate, order = RoundRobinExecutor("test"), threading.Event(), []
    background.submit("gate", lambda: gate.wait(30))
    calls = [background.submit(owner, lambda owner=owner: order.append(owner)) for owner in "aaaabbc"]
    gate.set()
    futures.wait(calls, 30)
    assert "".join(order) == "abcabaa"
