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
_LONG_REPLY_BYTES = 4 * 2**20  # more than nearly any stream of plain text
MAX_SECONDS = 30.0  # of processor time; 8 MiB of text take about ten


class ThreadPools:
    """A pool each for short, medium and long requests, so that one waits only behind others of its own size.

    The longest go one at a time, which bounds their memory.
    """

    def __init__(self, job: str) -> None:
        self._short = Worker(f"slotserve-short-{job}")
        self._medium = Worker(f"slotserve-medium-{job}", threads=2)
        self._long = Worker(f"slotserve-long-{job}")

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Do `work` in the pool for requests of `size` bytes, within a limit of processor time."""
        if size <= SHORT_BYTES:
            pool = self._short
        elif size <= LONG_BYTES:
            pool = self._medium
        else:
            pool = self._long
            pool.run(_let_the_loop_catch_up)
        try:
            return await pool.run(work, seconds=MAX_SECONDS)
        except OvertimeError as error:
            raise InvalidParameterError(None, f"preparing the request takes {error}") from None

    def clean_up_after(self, size: int, reply_size: int) -> None:
        """Give the system back the memory that a long request or reply has freed, in the background."""
        if size > LONG_BYTES or reply_size > _LONG_REPLY_BYTES:
            self._long.run(host.return_freed_memory)

    def stop(self) -> None:
        for pool in (self._short, self._medium, self._long):
            pool.stop()


def _let_the_loop_catch_up() -> None:
    """Leave the GIL to the event loop for a moment.

    The loop loses the GIL at each system call. Without a pause it would get just one call in between two long jobs.
    """
    time.sleep(0.005)
