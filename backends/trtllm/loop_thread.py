"""An event loop of the runtime's own."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

R = TypeVar("R")


class LoopThread:
    """The vendor's results can be awaited only on the loop that asked for them, and any of its calls may block: on a
    fault, even reading a result shuts the runtime down. So none runs on the server's loop, and the thread is a daemon.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._serve, name="slotserve-trtllm", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        """Cancelling the future cancels the work."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def call(self, work: Coroutine[Any, Any, R], seconds: float | None = None) -> R:
        return await asyncio.wait_for(asyncio.wrap_future(self.start(work)), seconds)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)

    def _serve(self) -> None:
        asyncio.set_event_loop(self._loop)
        try:
            self._loop.run_forever()
        finally:  # after a SystemExit too, so that whoever waits is told
            if tasks := asyncio.all_tasks(self._loop):
                self._loop.run_until_complete(cancel_all(tasks))
            self._loop.close()


def cancel_all(tasks: set[asyncio.Task[Any]]) -> asyncio.Future[list[Any]]:
    for task in tasks:
        task.cancel()
    return asyncio.gather(*tasks, return_exceptions=True)
