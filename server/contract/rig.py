"""What the checks work with: an engine over the backend, prompts, and a judge of what comes back."""

import asyncio
import itertools
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...backends import Backend, Capability, LoadConfig, StepBackend
from ...sampling import Draws, NumpyArrays, SamplingParams, logprobs, truncation
from ..engine import Engine, Job, Output
from ..engine.stream import Stream
from .reference import Floats, Reference, draws_for, noise, processed

# How far one logprob may stray. The mean over a reply must stay within half of it.
TOLERANCES = {"float32": 2e-3, "float16": 0.15, "bfloat16": 1.0, "int8": 2.0, "int4": 16.0}


class BreachError(Exception):
    """The backend broke the contract."""


class NotApplicableError(Exception):
    """The backend does not offer what the check needs, and requests for it are refused."""


def require(holds: object, problem: str) -> None:
    if not holds:
        raise BreachError(problem)


@dataclass(frozen=True)
class Trial:
    """One job's outcome, beside the reference's logits for the same tokens."""

    job: Job
    output: Output
    logits: Floats
    draws: Draws

    def shortfall(self, scores: Floats) -> Floats:
        """How far each chosen token is below the best of its row."""
        return np.asarray(scores.max(axis=1) - self.chosen(scores))

    def chosen(self, scores: Floats) -> Floats:
        return scores[np.arange(len(scores)), self.output.tokens]


class Rig:
    def __init__(
        self, engine: Engine, backend: Backend, config: LoadConfig, reference: Reference, seconds_per_check: float
    ) -> None:
        self.engine = engine
        self.limits = engine.limits
        self.config = config
        self.reference = reference
        self.seconds_per_check = seconds_per_check
        self.shared_sampler = isinstance(backend, StepBackend)
        self.tolerance = TOLERANCES[engine.limits.precision]
        self.largest_error = 0.0
        self._random = random.Random(0)
        self._drawn_seeds = itertools.count()  # for jobs without a seed, so that no verdict is left to chance

    def prompt(self, length: int = 12) -> list[int]:
        """A new random prompt. It repeats itself, so that a real model has something to continue."""
        return (self._random_ids(max(length // 3, 3)) * 4)[: self._fitting(length)]

    def random_prompt(self, length: int) -> list[int]:
        return self._random_ids(self._fitting(length))

    def _random_ids(self, count: int) -> list[int]:
        return self._random.choices(range(self.limits.vocab_size // 100, min(self.limits.vocab_size, 5000)), k=count)

    def _fitting(self, length: int) -> int:
        room = min(self.limits.max_prompt_len or self.limits.max_model_len, self.limits.max_model_len - 32)
        if room < 4:
            raise NotApplicableError(f"a context of {self.limits.max_model_len} tokens is too short")
        return min(length, room)

    def need(self, *capabilities: Capability) -> None:
        if lacking := set(capabilities) - self.limits.capabilities:
            raise NotApplicableError(f"no {', '.join(sorted(capability.value for capability in lacking))}")

    def job(self, prompt: list[int] | None = None, **values: Any) -> Job:
        """A greedy job, with logprobs if the backend has them, unless `values` say otherwise."""
        with_logprobs = Capability.LOGPROBS in self.limits.capabilities
        longest = self.limits.max_output_len or self.limits.max_model_len
        defaults = {"max_tokens": min(8, longest), "temperature": 0, "logprobs": 0 if with_logprobs else None}
        params = SamplingParams(**{**defaults, **values})
        self.need(*Capability.needed_by(params))
        if params.max_tokens > longest:
            raise NotApplicableError(f"at most {longest} output tokens")
        return Job(prompt or self.prompt(), params, drawn_seed=next(self._drawn_seeds))

    def sampled(self, prompt: list[int] | None = None, **values: Any) -> Job:
        seed = {"seed": self._random.getrandbits(31)} if Capability.SEED in self.limits.capabilities else {}
        return self.job(prompt, **{"temperature": 1.0, **seed, **values})

    async def complete(self, job: Job) -> Output:
        return await complete(self.engine, job)

    async def run(self, *jobs: Job) -> list[Trial]:
        """Runs the jobs together, and holds every token and logprob to the reference."""
        trials = await self.observe(*jobs)
        for trial in trials:
            self._judge(trial)
        return trials

    async def run_beside(self, job: Job, other: Callable[[], Awaitable[None]]) -> None:
        """As `run`, for a job that is ahead of any that the `other` work submits."""
        with self.engine.submit([job]) as stream:
            output, _ = await asyncio.gather(_collect(stream), other())
        self._judge(await self._trial(job, output))

    async def observe(self, *jobs: Job) -> list[Trial]:
        """As `run`, but it checks only how each job ended."""
        outputs = await asyncio.gather(*map(self.complete, jobs))
        return [await self._trial(job, output) for job, output in zip(jobs, outputs, strict=True)]

    def compare(self, reported: list[float], expected: Floats, scale: float = 1.0) -> None:
        require(len(reported) == len(expected), f"got {len(reported)} logprobs for {len(expected)} tokens")
        errors = np.abs(np.array(reported) - expected) * scale
        self.largest_error = max(self.largest_error, float(errors.max()))
        require(
            errors.max() <= self.tolerance and errors.mean() <= self.tolerance / 2,
            f"logprobs differ from the reference by up to {errors.max():.3g}, and {errors.mean():.3g} on average",
        )

    async def _trial(self, job: Job, output: Output) -> Trial:
        params = job.params
        count = len(output.tokens)
        stopped = count > 0 and output.tokens[-1] in params.stop_token_ids
        require(stopped or count == params.max_tokens, f"got {count} tokens for max_tokens {params.max_tokens}")
        require(output.finish_reason == ("stop" if stopped else "length"), f"finished with {output.finish_reason}")
        logits = await asyncio.to_thread(
            self.reference.logits, [*job.prompt, *output.tokens], len(job.prompt), job.adapter.number
        )
        return Trial(job, output, logits, draws_for(job.prompt, output.tokens, params))

    def _judge(self, trial: Trial) -> None:
        with np.errstate(all="ignore"):
            self._judge_tokens(trial)
            self._judge_logprobs(trial)

    def _judge_tokens(self, trial: Trial) -> None:
        """Require each token to be one that the reference could have chosen, within the tolerance.

        A greedy token must be the best. A drawn one must survive truncation and, with the shared sampler and a seed,
        also beat every token that is sure to survive, once the seed's noise is added.
        """
        params = trial.job.params
        scores = processed(trial.logits, trial.draws)
        penalty = max(params.repetition_penalty, 1 / params.repetition_penalty)
        # Two logits may each stray by the tolerance, and the penalty and the temperature scale that.
        slack = 2 * self.tolerance * penalty / (params.temperature or 1)
        if params.temperature:
            floor = truncation.lowest_kept(scores, trial.draws)
            require((trial.chosen(scores) >= floor[:, 0] - slack).all(), "a token was drawn that should be cut off")
            if not (self.shared_sampler and params.seed is not None):
                return
            noisy = scores + noise(trial.draws, scores.shape[1])
            rivals = np.where(scores >= floor + slack, noisy, -np.inf).max(axis=1)
            require((trial.chosen(noisy) >= rivals - slack - 1e-4).all(), "a token is not the one that its seed draws")
        else:
            worst = trial.shortfall(scores).max()
            require(worst <= slack, f"a greedy token is {worst:.3g} below the reference's best")

    def _judge_logprobs(self, trial: Trial) -> None:
        params = trial.job.params
        entries = trial.output.logprobs
        if params.logprobs is None:
            return
        expected = logprobs.reported_distribution(trial.logits, trial.draws)
        scale = params.temperature if params.temp_scaled_logprobs else 1.0
        self.compare([entry.logprob for entry in entries], trial.chosen(expected), scale)
        if params.logprobs:
            require(all(len(entry.top) == params.logprobs for entry in entries), "top_logprobs has the wrong length")
            reported = [logprob for entry in entries for _, logprob in entry.top]
            ids = np.array([[token for token, _ in entry.top] for entry in entries])
            self.compare(reported, np.take_along_axis(expected, ids, axis=1).ravel(), scale)
            self.compare(reported, NumpyArrays().top(expected, params.logprobs)[0].ravel(), scale)


async def complete(engine: Engine, job: Job) -> Output:
    with engine.submit([job]) as stream:
        return await _collect(stream)


async def _collect(stream: Stream) -> Output:
    whole = Output(0)
    async for outputs in stream:
        for output in outputs:
            whole = replace(
                output,
                tokens=whole.tokens + output.tokens,
                logprobs=[*whole.logprobs, *output.logprobs],
                prompt_logprobs=whole.prompt_logprobs or output.prompt_logprobs,
            )
    return whole
