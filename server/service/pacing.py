"""Holds a model to a target time between tokens: what a new stream could expect, and whether to decline it."""

import asyncio
import logging
import math
import secrets
import time
from bisect import bisect_right
from collections import deque
from collections.abc import Callable
from hashlib import blake2b

from ...sampling import SamplingParams
from ..engine import Engine, Job, JobError
from ..engine.step_times import SAMPLES, StepTimes
from ..pace import Outlook, Report
from .admission import Admission

# By how much another worker must be faster. A decline keeps requests away for seconds, in which the worker may run
# dry, so equals must not pass their work back and forth.
_MARGIN = 1.25
_SATURATED_MARGIN = 2.0  # if it misses the target too
_PROBE_WIDTHS = (1, 4, 16, 64)
_PROBE_INTERVAL = 5.0  # seconds
_STANDING_SECONDS = 2.0  # a queue that clears sooner is a burst, and is not worth sending anyone to a slow worker

logger = logging.getLogger(__name__)


class Pacer:
    def __init__(
        self,
        name: str,
        engine: Engine,
        admission: Admission,
        target: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`target` is in seconds."""
        self.target = target
        self._worker = secrets.token_hex(4)
        self._model = blake2b(name.encode(errors="replace"), digest_size=4).hexdigest()
        self._engine = engine
        self._admission = admission
        self._clock = clock
        self._times = StepTimes(engine.limits, clock)
        self._excess = _Standing(clock)
        self._probing: asyncio.Task[None] | None = None
        self._probed_at = -math.inf
        engine.stats.observers += [self._times.observe, self._after_step]

    def between_tokens(self, joining: int = 1) -> float:
        """The seconds that it expects, once that many more sequences have joined."""
        streams = min(self._sequences + joining, self._slots)
        return self._times.among(streams) if streams > 1 else self._times.alone()

    def report(self) -> Report:
        idle = self._times.alone()
        turns = max((self._sequences + 1) / self._slots, 1)  # sequences beyond the slots count as if all took turns
        return Report(
            self._worker,
            self._model,
            pace=round(1000 * self.between_tokens() * turns, 2),
            idle_pace=round(1000 * idle, 2),
            can_meet_target=idle <= self.target,
            backlog=max(min(self._excess.value, self._excess_now()), 0),
            gain=round(max(self._throughput(1) - self._throughput(0), 0), 3),
        )

    def declines(self, sequences: int, outlook: Outlook | None) -> bool:
        """Whether a request for that many sequences had better go elsewhere. With no relay, there is no `outlook`."""
        misses = self.between_tokens(sequences) > self.target
        if misses and not self._sequences:
            self._probe_again()
        if outlook is None:
            return misses or (self._sequences >= self._slots and self.report().backlog > 0)
        if not misses:
            return False
        own = self.report()
        others = [other for other in outlook.reports if other.model == own.model and other.worker != own.worker]
        if any(self._is_better(other, own) for other in others):
            return True
        # While workers are idle the router keeps choosing one of them, so the relay may have heard of no other.
        is_idle = not self._sequences or self._is_probing
        return outlook.explores and is_idle and not any(one.can_meet_target for one in (own, *others))

    async def probe(self) -> None:
        """Measure the device on a few short sequences of its own, in ever wider batches until they miss the target."""
        limits = self._engine.limits
        tokens = min(SAMPLES + 1, limits.max_model_len - 1, limits.max_output_len or SAMPLES + 1)
        job = Job([0], SamplingParams(max_tokens=tokens, ignore_eos=True))
        try:
            for width in sorted({min(width, limits.max_num_seqs) for width in _PROBE_WIDTHS}):
                with self._engine.submit([job] * width) as stream:
                    async for _ in stream:
                        pass
                self._times.refit()
                if self._times.among(width) > self.target or self._admission.waiting:
                    break
        except (JobError, ValueError) as error:
            logger.warning("the time between tokens could not be measured: %s", error)
        finally:
            self._probed_at = self._clock()

    def close(self) -> None:
        if self._probing:
            self._probing.cancel()

    def _is_better(self, other: Report, own: Report) -> bool:
        """Of a faster worker's backlog, a slower one takes only as much as raises their throughput together."""
        margin = _MARGIN if other.pace <= 1000 * self.target else _SATURATED_MARGIN
        return other.pace * margin < own.pace and (not other.backlog or other.gain >= own.gain)

    def _after_step(self, _batch: object, _slots: object, _results: object, seconds: float, _since: float) -> None:
        self._excess.add(seconds, self._excess_now)

    def _probe_again(self) -> None:
        """A worker that declines everything runs no steps, and would never learn that it has become fast enough."""
        if not self._is_probing and self._clock() - self._probed_at > _PROBE_INTERVAL:
            self._probing = asyncio.create_task(self.probe())

    @property
    def _is_probing(self) -> bool:
        return self._probing is not None and not self._probing.done()

    @property
    def _sequences(self) -> int:
        """Those that are still being prepared count, so that a burst is not let in whole. Preempted ones count too."""
        scheduler = self._engine.scheduler
        return len(scheduler.running) + max(self._admission.waiting, len(scheduler.waiting))

    @property
    def _slots(self) -> int:
        """How many sequences can run at once: no more than now, if the KV cache is full."""
        scheduler = self._engine.scheduler
        is_full = scheduler.waiting and scheduler.cache.still_lacks_room(scheduler.waiting.peek())
        return max(len(scheduler.running), 1) if is_full else self._engine.limits.max_num_seqs

    def _throughput(self, joining: int) -> float:
        seconds = self.between_tokens(joining)
        return min(self._sequences + joining, self._slots) / seconds if seconds else 0.0

    def _excess_now(self) -> int:
        """Its sequences, less as many as can run within the target."""
        return self._sequences - bisect_right(range(1, self._slots + 1), self.target, key=self._times.among)


class _Standing:
    """The count that has been reached for three quarters of the recent past. It is 0 while no step runs."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._spans: deque[tuple[float, float, int]] = deque()  # each one's end, its seconds and its count
        self._end = -math.inf

    def add(self, step_seconds: float, count: Callable[[], int]) -> None:
        """Call it after each step. Short steps share a span."""
        now = self._clock()
        shortest = _STANDING_SECONDS / 50
        if now - self._end >= shortest:
            self._spans.append((now, min(now - self._end, step_seconds + shortest), count()))
            self._end = now
            while self._spans[0][0] < now - _STANDING_SECONDS:
                self._spans.popleft()

    @property
    def value(self) -> int:
        start = self._clock() - _STANDING_SECONDS
        covered = 0.0
        for end, seconds, count in sorted(self._spans, key=lambda span: -span[2]):
            covered += max(min(seconds, end - start), 0)
            if covered >= 0.75 * _STANDING_SECONDS:
                return count
        return 0
