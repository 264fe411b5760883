"""Wraps a backend, to time its steps and to give it up once it stops making progress."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..backends import Backend, BackendError, Batch, Limits, LoadConfig, Probe, SlotResult
from ..sampling import HostSlots

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 10
_FAILED_STEPS_IN_A_ROW = 10
_TICKS = 20


class _Alarm:
    """Cancels a task after a time in which the event loop was running.

    While the loop is held, or the process is paused, a step that has ended cannot say so. So time is counted in ticks,
    and a late tick counts for no more than one on time.
    """

    def __init__(self, patience: float, tick: float, task: "asyncio.Task[object]") -> None:
        self._patience = patience
        self._tick = tick
        self._task = task
        self._waited = 0.0
        self.has_rung = False
        self._wind()

    def stop(self) -> float:
        """Gives the seconds that count."""
        self._timer.cancel()
        return self._waited + min(time.monotonic() - self._wound, self._tick)

    def _wind(self) -> None:
        self._wound = time.monotonic()
        self._timer = self._task.get_loop().call_later(self._tick, self._count)

    def _count(self) -> None:
        self._waited += self._tick
        if self._waited < self._patience:
            self._wind()
        else:
            self.has_rung = self._task.cancel()


class WatchedBackend(Backend):
    def __init__(self, inner: Backend, stall_seconds: float) -> None:
        super().__init__()
        self.inner, self._stall_seconds = inner, stall_seconds
        self.steps, self.step_seconds, self.gap_seconds = 0, 0.0, 0.0
        self.accepted_drafts = 0
        self._fruitless_seconds, self._failures = 0.0, 0
        self._last_end = 0.0

    @classmethod
    def probe(cls) -> Probe:
        return Probe(False, "it only wraps another backend")

    async def load(self, config: LoadConfig) -> Limits:
        return await self.inner.load(config)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        start, task = time.monotonic(), asyncio.current_task()
        assert task is not None
        if len(batch.changed_slots) < len(batch.slots):  # some sequence was in the last step too
            self.gap_seconds += start - self._last_end
        alarm = _Alarm(self._stall_seconds - self._fruitless_seconds, self._stall_seconds / _TICKS, task)
        try:
            results = await self.inner.step(batch, slots)
        except asyncio.CancelledError:
            if alarm.has_rung:
                raise BackendError(f"it has made no progress for {self._stall_seconds:g} s") from None
            raise
        except Exception as error:
            self._failures += 1
            if self._failures == _FAILED_STEPS_IN_A_ROW:
                raise BackendError(f"{self._failures} steps in a row have failed") from error
            raise
        finally:
            waited = alarm.stop()
            self._last_end = time.monotonic()
        self.steps, self._failures = self.steps + 1, 0
        self.step_seconds += self._last_end - start
        if len(batch.lookahead):
            self.accepted_drafts += sum(max(len(result.tokens) - 1, 0) for result in results)
        # A runtime that batches for itself returns from every step, even when it has hung.
        progressed = results or len(batch.block_tables)
        self._fruitless_seconds = 0.0 if progressed else self._fruitless_seconds + waited
        if self._fruitless_seconds >= self._stall_seconds:
            raise BackendError(f"it has made no progress for {self._stall_seconds:g} s")
        return results

    async def set_adapters(self, adapters: Mapping[int, Path]) -> None:
        await self.inner.set_adapters(adapters)

    async def failure(self) -> None:
        await self.inner.failure()

    def release(self, slot: int) -> None:
        self.inner.release(slot)

    async def close(self) -> None:
        try:
            await asyncio.wait_for(self.inner.close(), _CLOSE_SECONDS)
        except asyncio.TimeoutError:
            logger.warning("the backend did not close within %d s", _CLOSE_SECONDS)
