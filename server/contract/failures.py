"""The clauses for what goes wrong: a request that fails or is aborted harms no other, and leaves nothing behind."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from ...backends import Batch, SlotResult
from ...sampling import Grammar, HostSlots, InvalidParameterError
from ..engine import Engine, Job, JobError
from ..engine.watchdog import WatchedBackend
from .rig import BreachError, Rig

# A job asks for its failure by its choice number, which otherwise only changes its noise.
_FAILS_ITS_ROW = 101
_FAILS_ITS_STEP = 102


class PlantedError(Exception):
    """A failure that the contract has caused."""


class FailingOnCue(WatchedBackend):
    """Fails a row or a step once the backend has run it, so the backend is left with sequences in mid-reply."""

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        cues = dict(zip(batch.slots.tolist(), slots.choice[batch.slots].tolist(), strict=True))
        results = await super().step(batch, slots)
        if any(cues.get(result.slot) == _FAILS_ITS_STEP for result in results):
            raise PlantedError
        return [
            SlotResult(result.slot, error="planted") if cues.get(result.slot) == _FAILS_ITS_ROW else result
            for result in results
        ]


async def failed_row(rig: Rig) -> None:
    failing = [replace(_long_job(rig), choice=_FAILS_ITS_ROW)]
    if rig.shared_sampler:  # this row fails inside the backend
        failing.append(replace(_long_job(rig), grammar=_broken_grammar()))
    for job in failing:
        await rig.run_beside(_long_job(rig), partial(_require_failure, rig, job))
    await _ask_again(rig, failing[0])


async def failed_step(rig: Rig) -> None:
    failing = replace(_long_job(rig), choice=_FAILS_ITS_STEP)
    with _unlogged_planted_errors():
        await _require_failure(rig, failing)
        await _ask_again(rig, failing)


async def abort_beside_others(rig: Rig) -> None:
    """Aborts one job while it generates, and one within its prompt if that comes in chunks."""
    generating = _long_job(rig)
    reading = _long_job(rig, 2 * min(rig.limits.max_num_batched_tokens, 64) + 9)

    async def abort() -> None:
        with rig.engine.submit([generating, reading]) as stream:
            await anext(stream)

    await rig.run_beside(_long_job(rig), abort)
    await _ask_again(rig, reading)


def _long_job(rig: Rig, prompt_length: int = 20) -> Job:
    return rig.job(rig.random_prompt(prompt_length), max_tokens=min(12, rig.limits.max_output_len or 12))


async def _require_failure(rig: Rig, job: Job) -> None:
    with contextlib.suppress(JobError, InvalidParameterError):
        await rig.complete(job)
        raise BreachError("a request that had to fail got a reply")


async def _ask_again(rig: Rig, ended: Job) -> None:
    """New jobs take the slots and blocks that were given up, and one of them whatever was cached."""
    await rig.run(rig.job(), rig.job(list(ended.prompt)))


def _broken_grammar() -> Grammar:
    from llguidance import LLMatcher, LLTokenizer

    source = "start: undefined"
    return Grammar("lark", source, LLMatcher(LLTokenizer("byte"), source, log_level=0))


@contextlib.contextmanager
def _unlogged_planted_errors() -> Iterator[None]:
    """The engine's traceback would read as a fault of the backend."""

    def is_real(record: logging.LogRecord) -> bool:
        return not (record.exc_info and isinstance(record.exc_info[1], PlantedError))

    logger = logging.getLogger(Engine.__module__)
    logger.addFilter(is_real)
    try:
        yield
    finally:
        logger.removeFilter(is_real)
