"""Threads for work that is too slow for the event loop."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


class Lane:
    """Unlike an executor's, these threads are daemons: slow work cannot keep the process from exiting."""

    def __init__(self, name: str, threads: int, *, stack_bytes: int = 0) -> None:
        self._calls: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._threads = threads
        usual = threading.stack_size(stack_bytes)
        try:
            for _ in range(threads):
                threading.Thread(target=self._serve, name=name, daemon=True).start()
        finally:
            threading.stack_size(usual)

    async def run(self, call: Callable[[], T]) -> T:
        """A call that is cancelled while it waits never runs."""
        future: Future[T] = Future()
        self._calls.put((call, future))
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)

    def _serve(self) -> None:
        for call, future in iter(self._calls.get, None):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except BaseException as error:  # a panic in a Rust library is no Exception
                    future.set_exception(error)
