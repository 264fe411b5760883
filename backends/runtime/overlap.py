"""How many steps a `StepBackend` keeps in flight."""

import logging

from ...sampling import Arrays
from ..errors import StartupError
from ..interface import LoadConfig
from .plan import ModelPlan

logger = logging.getLogger(__name__)


def check(config: LoadConfig, plan: ModelPlan) -> None:
    if config.async_scheduling and (obstacle := _obstacle(config, plan)):
        raise _refusal(obstacle)


def steps_in_flight(config: LoadConfig, plan: ModelPlan, arrays: Arrays, *, by_default: bool) -> int:
    """One for each stage of a pipeline, or else two: one that runs, and one that is queued behind it."""
    stages = config.pipeline_parallel_size
    wanted = (by_default or stages > 1) if config.async_scheduling is None else config.async_scheduling
    if not wanted:
        return 1
    host_samples = stages == 1 and arrays.shares_host_memory  # known only once the device's sampler has been checked
    obstacle = _obstacle(config, plan) or ("the host samples" if host_samples else None)
    if obstacle is None:
        return max(stages, 2)
    if config.async_scheduling:
        raise _refusal(obstacle)
    logger.info("one step is in flight at a time, because %s", obstacle)
    return 1


def _refusal(obstacle: str) -> StartupError:
    return StartupError(f"--async-scheduling cannot be honoured, because {obstacle}; leave it out")


def _obstacle(config: LoadConfig, plan: ModelPlan) -> str | None:
    if config.speculation and not plan.pooling:
        return "--speculative needs each step's tokens on the host"
    if config.pipeline_parallel_size > 1:  # no step of a pipeline takes a token that another is drawing
        return None
    if plan.pooling:
        return "an embedding model's steps wait for their vectors"
    return "logits processors may read each step's tokens on the host" if config.logits_processors else None
