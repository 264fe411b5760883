"""Notices a device that dies or hangs while no step would show it."""

import asyncio
from collections.abc import Callable

from ..errors import BackendError
from ..machine.threads import Worker

_ANSWER_SECONDS = 120


async def await_check(worker: Worker, check: Callable[[], None], device_name: str) -> None:
    """Run `check` on the device thread, and raise `BackendError` if it does not return in time."""
    turn = worker.run(lambda: None)
    answer = worker.run(check)
    try:
        await turn  # the time that earlier steps take does not count
        # Before Python 3.12, `wait_for` swallows a cancellation that comes with the answer.
        await asyncio.wait([answer], timeout=_ANSWER_SECONDS)
        if not answer.done():
            raise BackendError(f"{device_name} has not answered for {_ANSWER_SECONDS} s")
        answer.result()
    finally:
        answer.cancel()
