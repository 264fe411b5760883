"""The mailbox between the engine and one request's reader."""

import asyncio
from collections.abc import Callable, Iterable

from .job import Output


class Stream:
    """Iterate it for outputs. Unread tokens merge into one output per job, so a slow reader holds nothing up."""

    def __init__(self, jobs: int, abort: Callable[[int], None]) -> None:
        self.on_scheduled: Callable[[], object] = lambda: None  # called as each job first gets a slot
        # Called with a job's index once its prompt is published, and before any of it can be evicted. It may recur.
        self.on_prompt_read: Callable[[int], object] = lambda index: None
        self._open = set(range(jobs))
        self._abort = abort
        self._unread: dict[int, Output] = {}
        self._error: Exception | None = None
        self._reader: asyncio.Future[None] | None = None

    def __aiter__(self) -> "Stream":
        return self

    async def __anext__(self) -> Iterable[Output]:
        while not self._unread:
            if self._error is not None:
                raise self._error
            if not self._open:
                raise StopAsyncIteration
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        outputs = self._unread.values()
        self._unread = {}
        for output in outputs:
            if output.finish_reason:
                self._open.discard(output.index)
        return outputs

    def abort(self, index: int) -> None:
        """Stop one job. Nothing more is read from it."""
        self._open.discard(index)
        self._unread.pop(index, None)
        self._abort(index)

    def output(self, index: int) -> Output:
        """A job's unread output, which the engine adds to."""
        if (output := self._unread.get(index)) is None:
            output = self._unread[index] = Output(index)
        return output

    def finished(self) -> None:
        """Called as a job's last output is committed, before any reader runs."""

    def fail(self, error: Exception) -> None:
        self._error = self._error or error

    def wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
