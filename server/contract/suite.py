"""Loads a backend, runs each check of the contract, and gathers the results."""

import asyncio
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from ...backends import Backend, Capability, LoadConfig, StepBackend
from ..engine import Engine, JobError
from ..service.loading import refuse_unsupported
from .checks import CHECKS, Check
from .divergence import divergence, long_context
from .failures import FailingOnCue, abort_beside_others, failed_row, failed_step
from .features import embeddings, feature_checks
from .reference import Reference
from .rig import BreachError, NotApplicableError, Rig
from .transfer import kv_transfer

_TOKENS_PER_STEP = 48  # unless set, so that a short prompt is enough to be chunked


@dataclass(frozen=True)
class CheckResult:
    name: str
    outcome: Literal["pass", "fail", "skip"]
    detail: str
    seconds: float


@dataclass(frozen=True)
class Report:
    checks: list[CheckResult]
    largest_logprob_error: float

    @property
    def failures(self) -> list[CheckResult]:
        return [check for check in self.checks if check.outcome == "fail"]


async def verify_backend(
    backend: Backend,
    config: LoadConfig,
    *,
    reference_model: Path | None = None,
    only: Collection[str] = (),
    seconds_per_check: float = 300,
    on_result: Callable[[CheckResult], None] = lambda result: None,
) -> Report:
    """Load `backend`, run the contract's checks (or `only` those named) and close it."""
    watched = FailingOnCue(backend, 2 * seconds_per_check)
    try:
        refuse_unsupported(type(backend).__name__, backend, config)
        if isinstance(backend, StepBackend) and config.max_num_batched_tokens is None:
            config = replace(config, max_num_batched_tokens=_TOKENS_PER_STEP)
        limits = await backend.load(config)
        reference = await asyncio.to_thread(
            Reference, replace(config, model=reference_model or config.model), limits.max_model_len
        )
        rig = Rig(Engine(watched, limits, frozenset()), backend, config, reference, seconds_per_check)
        checks = _checks_for(rig)
        loop = asyncio.create_task(rig.engine.run())
        try:
            results = []
            for name in only or checks:
                results.append(await _run_check(name, checks[name], rig, seconds_per_check))
                on_result(results[-1])
                if results[-1].seconds >= seconds_per_check:
                    loop.cancel()  # the backend is stuck, so the rest fail at once
            return Report(results, rig.largest_error)
        finally:
            loop.cancel()
            await asyncio.gather(loop, return_exceptions=True)
    finally:
        await backend.close()


def _checks_for(rig: Rig) -> dict[str, Check]:
    """They draw their prompts from one seeded stream, so a new check goes last, where it changes no other."""
    if Capability.POOLING in rig.limits.capabilities:
        return {"embeddings": embeddings}
    return {
        **CHECKS,
        **feature_checks(rig),
        "KL divergence": divergence,
        "long context": long_context,
        "abort beside others": abort_beside_others,
        "failed row": failed_row,
        "failed step": failed_step,
        **({"KV transfer": kv_transfer} if rig.limits.cache_identity else {}),
    }


async def _run_check(name: str, check: Check, rig: Rig, seconds: float) -> CheckResult:
    start = time.perf_counter()
    outcome: Literal["pass", "fail", "skip"]
    try:
        outcome, detail = "pass", await asyncio.wait_for(check(rig), seconds) or ""
    except NotApplicableError as reason:
        outcome, detail = "skip", str(reason)
    except (BreachError, JobError) as error:
        outcome, detail = "fail", str(error)
    except asyncio.TimeoutError:
        return CheckResult(name, "fail", f"no answer in {seconds:g} s", seconds)
    except Exception as error:  # what a backend returns can be wrong in any way
        outcome, detail = "fail", f"{type(error).__name__}: {error}"
    return CheckResult(name, outcome, detail, round(time.perf_counter() - start, 3))
