"""Runs a server until a signal or a failure ends it."""

import asyncio
import contextlib
import gc
import resource
import signal
import sys

from ..backends import BackendError
from .serve import Server


async def serve_until_signalled(server: Server) -> None:
    """The first SIGTERM or SIGINT drains the server, and a second one stops it at once."""
    _tune_process()
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with contextlib.suppress(asyncio.CancelledError):
        async with server:
            gc.collect()
            gc.freeze()  # what was loaded stays, so later collections need not walk it
            with contextlib.suppress(asyncio.CancelledError):
                await server.wait()
            if server.state.failure is None:
                await server.drain()
    if server.state.failure is not None:
        raise BackendError(server.state.failure)


def _tune_process() -> None:
    sys.setswitchinterval(0.001)  # a thread that renders a long prompt must not keep the GIL from the loop
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # each stream is a file, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
