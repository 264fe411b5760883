"""Threads for work on a request's text, kept apart by its size."""

import time
from collections.abc import Callable
from typing import TypeVar

from ...backends.machine import host
from ...backends.machine.threads import OvertimeError, Worker
from ...sampling import InvalidParameterError

T = TypeVar("T")

SHORT_BYTES = 16 * 1024
LONG_BYTES = 512 * 1024
MAX_SECONDS = 30.0  # of processor time; 8 MiB of text take about ten


class Lanes:
    """A request waits only behind others of its own size. The longest go one at a time, which bounds their memory."""

    def __init__(self, job: str) -> None:
        self._short = Worker(f"slotserve-short-{job}")
        self._medium = Worker(f"slotserve-medium-{job}", threads=2)
        self._long = Worker(f"slotserve-long-{job}")

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """`size` is the request's, in bytes."""
        lane = self._short if size <= SHORT_BYTES else self._medium if size <= LONG_BYTES else self._long
        if lane is self._long:
            lane.run(_let_the_loop_catch_up)
        try:
            return await lane.run(work, seconds=MAX_SECONDS)
        except OvertimeError as error:
            raise InvalidParameterError(None, f"preparing the request takes {error}") from None

    def clean_up_after(self, size: int) -> None:
        """Once a request has ended. It does not wait."""
        if size > LONG_BYTES:
            self._long.run(host.return_freed_memory)

    def stop(self) -> None:
        for lane in (self._short, self._medium, self._long):
            lane.stop()


def _let_the_loop_catch_up() -> None:
    """The loop gives up the GIL at each system call, so between long calls that hold it, it would make just one."""
    time.sleep(0.005)
