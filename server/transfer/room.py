"""Has fetches take turns at a decoder's free blocks. Without room, the request would wait in the queue anyway."""

import asyncio
from contextlib import suppress
from weakref import WeakValueDictionary

from ..engine import Engine
from ..engine.prefix import Prefix

_POLL_SECONDS = 0.02  # only the first in a line looks


class Room:
    def __init__(self, engine: Engine, seconds: float) -> None:
        self.seconds = seconds  # the longest wait
        self._scheduler = engine.scheduler
        self._lines: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    async def wait(self, prefix: Prefix, end: int) -> None:
        """Wait until the tokens up to `end` fit and claim their room, or until that takes too long or cannot come."""
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._take_turn(prefix, end), self.seconds)

    async def _take_turn(self, prefix: Prefix, end: int) -> None:
        """As in the engine's queue, callers of one priority take turns, and none waits behind the less urgent."""
        job = prefix.job
        async with self._line((job.priority, job.caller)), self._line(job.priority):
            while not prefix.claim(end) and self._room_may_come():  # noqa: ASYNC110  # blocks are freed in many places
                await asyncio.sleep(_POLL_SECONDS)

    def _line(self, key: object) -> asyncio.Lock:
        return self._lines.setdefault(key, asyncio.Lock())

    def _room_may_come(self) -> bool:
        return bool(self._scheduler.running or self._scheduler.waiting or self._scheduler.cache.claims)
