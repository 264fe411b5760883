"""An event loop of the runtime's own."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

R = TypeVar("R")


class LoopThread:
    """A daemon thread with an event loop, for all calls to the vendor.

    Any of them may block for ever, and a result can be awaited only on the loop that asked for it.
    """

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._serve, name="slotserve-trtllm", daemon=True).start()

    def start(self, work: Coroutine[Any, Any, R]) -> Future[R]:
        """Run the work on this thread. Cancelling the future cancels it."""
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
