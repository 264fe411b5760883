"""Two steps in flight on a step backend whose drawn tokens stay on its device."""

import asyncio
import random
import threading
from dataclasses import replace

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper

from slotserve.backends import Speculation, StartupError
from slotserve.backends.cpu import CpuBackend
from slotserve.sampling import Grammar, NumpyArrays, SamplingParams
from slotserve.server.engine import Job, JobError
from slotserve.server.engine.beams import search_beams
from tests.sampling.test_costly_masks import END, Bytes
from tests.support.contract import assert_contract
from tests.support.device import DeviceCopy, RunningAhead
from tests.support.engines import complete, generate, running_engine


def grammar(pattern):
    source = LLMatcher.grammar_from_regex(pattern)
    return Grammar("lark", source, LLMatcher(LLTokenizer(TokenizerWrapper(Bytes())), source, log_level=0))


def random_job(rng, stem, number):
    params = SamplingParams(
        max_tokens=rng.randint(1, 56),
        seed=number,
        temperature=rng.choice([0, 1, 1]),
        repetition_penalty=rng.choice([1, 1.3]),
        frequency_penalty=rng.choice([0, 0.5]),
        min_tokens=rng.choice([0, 1]),
        stop_token_ids=frozenset(rng.sample(range(1, 200), rng.choice([0, 12]))),
        logprobs=2,
        prompt_logprobs=rng.random() < 0.2,
    )
    prompt = stem[: rng.randint(1, len(stem))]
    guided = grammar("(ab[cd]){3,20}[a-z]{0,9}") if number % 3 == 0 else None
    return Job(prompt, params, grammar=guided, shared_tokens=rng.choice([0, len(prompt) - 1]))


async def busy_run(backend, model, seed, **config):
    """Outputs of mixed jobs and of a beam search, in a small cache, while other jobs come and are aborted."""
    rng = random.Random(seed)
    stem = rng.choices(range(1, 200), k=70)
    jobs = [random_job(rng, stem, number) for number in range(12)]

    async def give_up(job):
        with engine.submit([job, replace(job, choice=1)]) as stream:
            await anext(stream)

    async def beams():
        with search_beams(engine, [Job(stem[:40], SamplingParams(max_tokens=5, logprobs=1))], 3, 1.0) as stream:
            return [output async for news in stream for output in news]

    config |= {"threads": 1, "max_model_len": 128, "kv_cache_tokens": 224, "max_num_batched_tokens": 24}
    async with running_engine(backend, model, end_ids=frozenset({END}), **config) as engine:
        requests = (request for job in jobs for request in (complete(engine, job), give_up(job)))
        found, *outputs = await asyncio.gather(beams(), *requests)
    assert engine.scheduler.preemptions > 0
    return [replace(output, cached_tokens=0) for output in (*found, *outputs[::2])]


@pytest.mark.parametrize(("seed", "config"), [(0, {}), (1, {}), (2, {"attention_window": 40, "sink_tokens": 4})])
async def test_no_bit_changes_under_aborts_preemption_stops_grammars_and_beams(plain_model, seed, config):
    expected = await busy_run(CpuBackend(), plain_model, seed, **config)
    assert await busy_run(backend := RunningAhead(), plain_model, seed, **config) == expected
    assert {output.finish_reason for output in expected} == {"stop", "length"}
    assert backend.pending > 100


async def test_a_grammar_runs_ahead_too_and_may_fill_the_context(plain_model):
    job = Job([1, 2], SamplingParams(max_tokens=30, seed=0), grammar=grammar("(ab){40}"))
    async with running_engine(backend := RunningAhead(), plain_model, threads=1, max_model_len=32) as engine:
        assert bytes((await complete(engine, job)).tokens) == b"ab" * 15
    assert engine.stats.steps == 30
    assert backend.pending > 0


class SlowToDownload(RunningAhead):
    """A step's results arrive only once the step after it has been launched."""

    def __init__(self, steps):
        super().__init__()
        self.launched = [threading.Event() for _ in range(steps)]
        self.error = self.fault = None

    def create_arrays(self, ops):
        numbers = iter(range(len(self.launched)))

        def start_download(array):
            number = next(numbers)
            self.launched[number].set()

            def wait():
                assert all(later.wait(30) for later in self.launched[number + 1 : number + 2])
                if self.error and number == 1:
                    raise self.error
                return array

            return wait

        arrays = DeviceCopy()
        arrays.start_download = start_download
        return arrays

    def find_fault(self, error):
        assert threading.current_thread().name == "slotserve-device"
        return self.fault


async def test_a_step_is_launched_before_the_last_one_s_tokens_reach_the_host(plain_model):
    async with running_engine(CpuBackend(), plain_model, threads=1) as engine:
        expected = await generate(engine, [1, 2], max_tokens=9, seed=0, presence_penalty=1)
    async with running_engine(backend := SlowToDownload(9), plain_model, threads=1) as engine:
        assert await generate(engine, [1, 2], max_tokens=9, seed=0, presence_penalty=1) == expected
    assert backend.pending == 8


@pytest.mark.parametrize(("fault", "message"), [(None, "raised RuntimeError"), ("it is gone", "failed: it is gone")])
async def test_an_error_that_comes_with_the_results_is_judged_on_the_device_thread(plain_model, fault, message):
    backend = SlowToDownload(3)
    backend.error = RuntimeError("a kernel has faulted")
    backend.fault = fault
    async with running_engine(backend, plain_model, threads=1) as engine:
        with pytest.raises(JobError, match=message):
            await generate(engine, [1, 2], max_tokens=3)


async def test_the_contract(plain_model):
    await assert_contract(backend := RunningAhead(), plain_model, threads=1)
    assert backend.pending > 100


async def steps_in_flight(backend, model, **config):
    async with running_engine(backend, model, threads=1, **config) as engine:
        return engine.limits.steps_in_flight


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"speculation": Speculation("ngram")}, "--speculative"),
        ({"logits_processors": [lambda logits, draws: None]}, "logits processors"),
        ({"task": "embed"}, "an embedding model"),
    ],
)
async def test_what_needs_the_host_keeps_one_step_in_flight_or_is_refused(plain_model, config, reason):
    assert await steps_in_flight(RunningAhead(), plain_model, **config) == 1
    with pytest.raises(StartupError, match=f"--async-scheduling cannot be honoured, because {reason}"):
        await steps_in_flight(RunningAhead(), plain_model, async_scheduling=True, **config)


async def test_who_keeps_two_steps_in_flight(plain_model):
    class SamplingOnTheHost(RunningAhead):
        def create_arrays(self, ops):
            return NumpyArrays()

    assert await steps_in_flight(RunningAhead(), plain_model) == 2
    assert await steps_in_flight(RunningAhead(), plain_model, async_scheduling=False) == 1
    assert await steps_in_flight(SamplingOnTheHost(), plain_model) == 1
    with pytest.raises(StartupError, match="--async-scheduling cannot be honoured, because the host samples"):
        await steps_in_flight(SamplingOnTheHost(), plain_model, async_scheduling=True)
    assert await steps_in_flight(CpuBackend(), plain_model, async_scheduling=False) == 1
    with pytest.raises(StartupError, match="does not support --async-scheduling"):
        await steps_in_flight(CpuBackend(), plain_model, async_scheduling=True)
