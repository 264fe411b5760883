"""The clauses of the contract. `Rig.run` judges every reply, so most clauses only arrange a situation."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ...sampling import NumpyArrays
from .reference import processed
from .rig import NotApplicableError, Rig, Trial, require

Check = Callable[[Rig], Awaitable[str | None]]  # it may return a remark for the table


async def agreement(rig: Rig) -> str:
    await rig.run(rig.job(rig.prompt(40)))
    return f"{rig.limits.precision}, tolerance {rig.tolerance:g}"


async def chunked_prompt(rig: Rig) -> str:
    (trial,) = await rig.run(rig.job(rig.prompt(2 * min(rig.limits.max_num_batched_tokens, 128) + 9)))
    return f"{len(trial.job.prompt)} tokens, {rig.limits.max_num_batched_tokens} to a step"


async def mixed_batch(rig: Rig) -> None:
    await rig.run(
        rig.job(rig.prompt(3)),
        rig.sampled(top_k=3, temperature=3.0),
        rig.job(rig.prompt(min(rig.limits.max_num_batched_tokens, 128) + 5)),
        rig.sampled(rig.prompt(30), top_p=0.3),
        rig.job(rig.prompt(17), max_tokens=1),
    )


async def cache_reuse(rig: Rig) -> str:
    prompt = rig.prompt(max(rig.limits.block_size, 64) + 6)
    await rig.run(rig.job(prompt))
    (trial,) = await rig.run(rig.job(prompt[:-3] + rig.prompt(3)))
    if not rig.limits.cache_groups:
        return "the backend keeps its own cache"
    require(trial.output.cached_tokens or len(prompt) - 3 <= rig.limits.block_size, "nothing came from the cache")
    return f"{trial.output.cached_tokens} tokens reused"


async def temperature(rig: Rig) -> None:
    hot, cold = await rig.run(rig.sampled(temperature=100.0), rig.sampled(temperature=0.02))
    require(cold.shortfall(cold.logits).max() < 0.4 + 2 * rig.tolerance, "a low temperature drew an unlikely token")
    ranks = (hot.logits > hot.chosen(hot.logits)[:, None]).mean(axis=1)
    require(ranks.max() > 0.1 or len(ranks) < 4, "a high temperature drew only likely tokens")


def truncation(**values: Any) -> Check:
    async def check(rig: Rig) -> None:
        # So hot that without the cut, nearly every draw would fall outside it.
        await rig.run(rig.sampled(temperature=4.0, **values))

    return check


def penalty(name: str, *strengths: float) -> Check:
    """A check that tries each strength of a penalty until one changes a token."""

    async def check(rig: Rig) -> None:
        for strength in strengths:
            if _was_swayed(*await rig.run(rig.job(None, max_tokens=16, **{name: strength}))):
                return
        raise NotApplicableError("it changed no token of this model's replies")

    return check


async def logit_bias(rig: Rig) -> None:
    favourite = rig.prompt()[0]
    prompt = rig.prompt()
    banned = (await rig.complete(rig.job(prompt))).tokens[0]
    forced, _ = await rig.run(rig.job(logit_bias={favourite: 100}), rig.job(prompt, logit_bias={banned: -100}))
    require(set(forced.output.tokens) == {favourite}, "a bias of 100 did not force its token")


async def stop_and_min_tokens(rig: Rig) -> None:
    prompt = rig.prompt()
    stops = frozenset((await rig.complete(rig.job(prompt, max_tokens=8))).tokens[:1])
    await rig.run(rig.job(prompt, stop_token_ids=stops))
    (held,) = await rig.run(rig.job(prompt, stop_token_ids=stops, min_tokens=5))
    require(len(held.output.tokens) > 5, "a stop token came before min_tokens")


async def top_logprobs(rig: Rig) -> None:
    await rig.run(rig.job(logprobs=5), rig.sampled(logprobs=2, temperature=0.5, top_k=4))


async def shaped_logprobs(rig: Rig) -> None:
    await rig.run(rig.sampled(logprobs=3, temperature=0.5, temp_scaled_logprobs=True))
    output = await rig.complete(rig.sampled(logprobs=2, top_p=1e-6, top_p_normalized_logprobs=True))
    tied = sum(entry.top[0][1] == entry.top[1][1] for entry in output.logprobs)
    certain = sum(abs(entry.logprob) < 1e-4 for entry in output.logprobs)
    require(certain + tied >= len(output.tokens), "a nucleus of one token did not get all the probability")


async def prompt_logprobs(rig: Rig) -> None:
    job = rig.job(rig.prompt(min(rig.limits.max_num_batched_tokens, 64) + 7), logprobs=0, prompt_logprobs=True)
    output = await rig.complete(job)
    expected = NumpyArrays().log_softmax(await asyncio.to_thread(rig.reference.logits, job.prompt, 1))
    rig.compare([entry.logprob for entry in output.prompt_logprobs], expected[range(len(expected)), job.prompt[1:]])


async def seeds(rig: Rig) -> str:
    job = rig.job(temperature=3.0, seed=7, max_tokens=8)
    # Each salt starts from a cold cache, so that both runs round alike.
    first, again = [(await rig.complete(replace(job, cache_salt=salt))).tokens for salt in ("first", "again")]
    require(first == again, "one seed gave two replies")
    for other in (replace(job, params=replace(job.params, seed=8)), replace(job, choice=1)):
        require((await rig.complete(other)).tokens != first, "another seed, or another choice, gave the same reply")
    await rig.run(job, rig.job(temperature=1.0))
    return "the shared noise" if rig.shared_sampler else "the backend's own noise"


async def abort(rig: Rig) -> None:
    for _ in range(2):
        jobs = [rig.job(max_tokens=24) for _ in range(min(rig.limits.max_num_seqs, 3))]
        with rig.engine.submit(jobs) as stream:
            await anext(stream)
    await rig.run(rig.job(), rig.job())  # they take the slots that were given up


async def speed(rig: Rig) -> str:
    async def rate(streams: int) -> float:
        jobs = [rig.job(logprobs=None, max_tokens=min(24, rig.limits.max_output_len or 24)) for _ in range(streams)]
        start = time.perf_counter()
        outputs = await asyncio.gather(*map(rig.complete, jobs))
        return sum(len(output.tokens) for output in outputs) / (time.perf_counter() - start)

    streams = min(rig.limits.max_num_seqs, 16)
    caveat = ", speculating on text that repeats" if rig.config.speculation else ""
    return f"{await rate(1):.0f} tokens/s on one stream, {await rate(streams):.0f} on {streams}{caveat}"


def _was_swayed(trial: Trial) -> bool:
    """Whether the sampling rules changed the most likely token anywhere in a reply."""
    return bool(np.any(processed(trial.logits, trial.draws).argmax(axis=1) != trial.logits.argmax(axis=1)))


CHECKS: dict[str, Check] = {
    "agreement": agreement,
    "chunked prompt": chunked_prompt,
    "mixed batch": mixed_batch,
    "cache reuse": cache_reuse,
    "temperature": temperature,
    "top_k": truncation(top_k=3),
    "top_p": truncation(top_p=0.02),
    "min_p": truncation(min_p=0.8),
    "repetition_penalty": penalty("repetition_penalty", 3.0, 0.3),
    "frequency_penalty": penalty("frequency_penalty", 2.0, -2.0),
    "presence_penalty": penalty("presence_penalty", 2.0, -2.0, -2.0),
    "logit_bias": logit_bias,
    "stop ids, min_tokens": stop_and_min_tokens,
    "top_logprobs": top_logprobs,
    "shaped logprobs": shaped_logprobs,
    "prompt logprobs": prompt_logprobs,
    "seeds": seeds,
    "abort": abort,
    "speed": speed,
}
