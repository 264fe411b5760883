"""Decides when readers are woken."""

import asyncio

from .stream import Stream

_SECONDS_PER_READER = 80e-6  # about twice what it takes one to detokenize and write
_READERS_PER_TURN = 8  # of the event loop, so that a step that returns never waits behind all of them
_TIMER_SECONDS = 0.001  # timers are no finer than this
_HEAD_START_SECONDS = 1.1 * _TIMER_SECONDS


class Delivery:
    """Wakes the readers that have news, but not so often that they would keep the loop from feeding the device.

    That only matters with hundreds of streams on a fast device. Each chunk then carries a few tokens.
    """

    def __init__(self) -> None:
        self.with_news: set[Stream] = set()
        self._not_before = self._launched = 0.0
        self._next: asyncio.Handle | None = None  # the call that begins or continues a round of waking

    def step_launched(self) -> None:
        """Wake the readers, after giving the new step a head start.

        A step begins in Python, where it would wait for busy readers to give up the GIL. It gets no head start if steps
        are so short that it would be over by then.
        """
        last_launch = self._launched
        self._launched = asyncio.get_running_loop().time()
        if self._launched - last_launch > 2 * _TIMER_SECONDS:
            self._not_before = max(self._not_before, self._launched + _HEAD_START_SECONDS)
        self.wake_readers()

    def wake_readers(self) -> None:
        if self._next is None and self.with_news:
            loop = asyncio.get_running_loop()
            if self._not_before - loop.time() > _TIMER_SECONDS:
                self._next = loop.call_at(self._not_before, self._begin_round, loop)
            else:
                self._begin_round(loop)

    def _begin_round(self, loop: asyncio.AbstractEventLoop) -> None:
        self._not_before = loop.time() + _SECONDS_PER_READER * len(self.with_news)
        self._wake(loop, list(self.with_news))

    def _wake(self, loop: asyncio.AbstractEventLoop, streams: list[Stream]) -> None:
        for stream in streams[-_READERS_PER_TURN:]:
            self.with_news.discard(stream)
            stream.wake()
        del streams[-_READERS_PER_TURN:]
        self._next = loop.call_soon(self._wake, loop, streams) if streams else None
        self.wake_readers()  # those that have had more news since their turn
