"""The clauses for features: those that any request can use, and those that the settings have switched on."""

import asyncio
from dataclasses import replace

import numpy as np

from ...backends import Capability
from ...sampling import NumpyArrays
from ..engine.beams import search_beams
from ..engine.job import Adapter
from .checks import Check
from .rig import NotApplicableError, Rig, require


async def beam_search(rig: Rig) -> None:
    rig.need(Capability.BEAM_SEARCH)
    job = rig.job(rig.prompt(rig.limits.block_size + 5), max_tokens=6)
    with search_beams(rig.engine, [job], 3, 1.0) as stream:
        beams = [output async for outputs in stream for output in outputs]
    require(len({tuple(beam.tokens) for beam in beams}) == 3, "the beams are not all different")
    for beam in beams:  # each one's logprobs are right only if its blocks were copied rightly
        logits = await asyncio.to_thread(rig.reference.logits, [*job.prompt, *beam.tokens], len(job.prompt))
        expected = NumpyArrays().log_softmax(logits)[range(len(logits)), beam.tokens]
        rig.compare([entry.logprob for entry in beam.logprobs], expected)


async def adapters(rig: Rig) -> str:
    prompt = rig.prompt()
    numbers = range(len(rig.config.adapters) + 1)
    await rig.run(*(replace(rig.job(prompt), adapter=Adapter(number, b"%d" % number)) for number in numbers))
    return f"{len(numbers) - 1} beside the base model, in one batch"


async def speculation(rig: Rig) -> str:
    before = rig.engine.stats.accepted_drafts
    await rig.run(rig.job(rig.prompt(30), max_tokens=24))
    await rig.run(rig.sampled(rig.prompt(30), max_tokens=24, temperature=0.5))
    if rig.engine.stats.accepted_drafts == before:
        raise NotApplicableError("the replies were right, but no draft was accepted")
    return f"{rig.engine.stats.accepted_drafts - before} of 48 tokens came from drafts"


async def attention_window(rig: Rig) -> str:
    visible = (rig.config.attention_window or 0) + rig.config.sink_tokens
    (trial,) = await rig.run(rig.job(rig.prompt(visible + 2 * rig.limits.block_size + 9)))
    if len(trial.job.prompt) <= visible:
        raise NotApplicableError("the context is no longer than the window")
    return f"{len(trial.job.prompt)} tokens"


async def weight_streaming(rig: Rig) -> None:
    await rig.run(rig.job(), rig.job(rig.prompt(30)))


async def embeddings(rig: Rig) -> None:
    jobs = [rig.job(rig.prompt(length), max_tokens=0) for length in (3, 70, 20)]
    for job, output in zip(jobs, await asyncio.gather(*map(rig.complete, jobs)), strict=True):
        expected = await asyncio.to_thread(rig.reference.vector, job.prompt)
        error = np.linalg.norm(output.vector - expected) / np.linalg.norm(expected) if output.vector is not None else 1
        require(error <= rig.tolerance / 10, f"a vector is off by {error:.2%}")


def feature_checks(rig: Rig) -> dict[str, Check]:
    config = rig.config
    applies: dict[Check, object] = {
        beam_search: rig.limits.cache_groups,
        adapters: config.adapters,
        speculation: config.speculation and not rig.limits.states,
        attention_window: config.attention_window,
        weight_streaming: config.gpu_weights_percent != 1,
    }
    return {check.__name__.replace("_", " "): check for check, wanted in applies.items() if wanted}
