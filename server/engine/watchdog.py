"""Gives up on a backend that has stopped making progress."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...backends import Backend, BackendError, Batch, Limits, LoadConfig, Probe, SlotResult
from ...backends.batch import Ints
from ...backends.kv import Rows
from ...sampling import HostSlots

logger = logging.getLogger(__name__)

_CLOSE_SECONDS = 10
_FAILED_STEPS_IN_A_ROW = 10
_TICKS = 20


class _Timeout:
    """Cancels a task once the event loop has run for `seconds`.

    While the loop is blocked, or the process is paused, a step that has ended cannot say so. So time is counted in
    ticks, and a late tick counts for no more than one on time.
    """

    def __init__(self, seconds: float, tick: float, task: "asyncio.Task[object]") -> None:
        self._seconds = seconds
        self._tick = tick
        self._task = task
        self._elapsed = 0.0
        self.expired = False
        self._start_tick()

    def stop(self) -> float:
        """Stop counting, and give the seconds counted."""
        self._timer.cancel()
        return self._elapsed + min(time.monotonic() - self._tick_started, self._tick)

    def restart(self) -> None:
        self._timer.cancel()
        self._elapsed = 0.0
        self._start_tick()

    def _start_tick(self) -> None:
        self._tick_started = time.monotonic()
        self._timer = self._task.get_loop().call_later(self._tick, self._end_tick)

    def _end_tick(self) -> None:
        self._elapsed += self._tick
        if self._elapsed < self._seconds:
            self._start_tick()
        else:
            self.expired = self._task.cancel()


class WatchedBackend(Backend):
    """Wraps a backend, and raises `BackendError` once it has stalled or too many steps in a row have failed."""

    def __init__(self, inner: Backend, stall_seconds: float) -> None:
        super().__init__()
        self.inner = inner
        self._stall_seconds = stall_seconds
        self._seconds_without_progress = 0.0
        self._failures = 0
        self._timeouts: list[_Timeout] = []  # of the steps in flight

    @classmethod
    def probe(cls) -> Probe:
        return Probe(False, "it only wraps another backend")

    async def load(self, config: LoadConfig) -> Limits:
        return await self.inner.load(config)

    async def step(self, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        task = asyncio.current_task()
        assert task is not None
        timeout = _Timeout(self._stall_seconds - self._seconds_without_progress, self._stall_seconds / _TICKS, task)
        self._timeouts.append(timeout)
        try:
            results = await self.inner.step(batch, slots)
        except asyncio.CancelledError:
            if timeout.expired:
                raise self._stalled() from None
            raise
        except Exception as error:
            self._failures += 1
            if self._failures == _FAILED_STEPS_IN_A_ROW:
                raise BackendError(f"{self._failures} steps in a row have failed") from error
            raise
        finally:
            waited = timeout.stop()
            self._timeouts.remove(timeout)
            for other in self._timeouts:  # a step is not charged for the time that it waited behind this one
                other.restart()
        self._failures = 0
        # A runtime that batches for itself has no cache groups. Its steps return even when it has hung, so only a
        # result shows progress. For any other backend, so does a step that only read part of a prompt.
        batches_for_itself = len(batch.block_tables) == 0
        if results or not batches_for_itself:
            self._seconds_without_progress = 0.0
        else:
            self._seconds_without_progress += waited
        if self._seconds_without_progress >= self._stall_seconds:
            raise self._stalled()
        return results

    async def encode_image(self, pixels: NDArray[np.uint8]) -> NDArray[np.float32]:
        return await self.inner.encode_image(pixels)

    async def set_adapters(self, adapters: Mapping[int, Path]) -> None:
        await self.inner.set_adapters(adapters)

    def read_blocks(self, group: int, blocks: Ints) -> "asyncio.Future[Rows]":
        return self.inner.read_blocks(group, blocks)

    def write_blocks(self, group: int, blocks: Ints, rows: Rows) -> "asyncio.Future[None]":
        return self.inner.write_blocks(group, blocks, rows)

    def read_states(self, states: Ints) -> "asyncio.Future[Rows]":
        return self.inner.read_states(states)

    def write_states(self, states: Ints, rows: Rows) -> "asyncio.Future[None]":
        return self.inner.write_states(states, rows)

    async def failure(self) -> None:
        await self.inner.failure()

    def release(self, slot: int) -> None:
        self.inner.release(slot)

    async def close(self) -> None:
        try:
            await asyncio.wait_for(self.inner.close(), _CLOSE_SECONDS)
        except asyncio.TimeoutError:
            logger.warning("the backend did not close within %d s", _CLOSE_SECONDS)

    def _stalled(self) -> BackendError:
        return BackendError(f"it has made no progress for {self._stall_seconds:g} s")
