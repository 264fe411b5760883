"""Threads for work that is too slow for the event loop: a device's, and a request's text."""

import asyncio
import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

R = TypeVar("R")


class OvertimeError(Exception):
    """A call has used more processor time than it was given."""


class _Interrupted(BaseException):
    """Unwinds a call from `check_interrupt`. It is no `Exception`, so that nothing on the way catches it."""


class _Call(NamedTuple):
    function: Callable[[], Any]
    future: "asyncio.Future[Any]"
    seconds: float


class _Running(threading.local):
    future: "asyncio.Future[Any] | None" = None
    deadline = math.inf  # on the thread's own clock


_running = _Running()


class Worker:
    """Runs calls in order. With one thread they all land on it, as frameworks with a device per thread need.

    Unlike an executor's, the threads are daemons: a device that hangs cannot keep the process from exiting.
    """

    def __init__(self, name: str = "slotserve-device", *, threads: int = 1, stack_bytes: int = 0) -> None:
        self._name = name
        self._threads = threads
        self._stack_bytes = stack_bytes
        self._started = 0  # threads start with the first call, since each takes address space
        self._is_stopped = False
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()

    def run(self, function: Callable[[], R], *, seconds: float = math.inf) -> "asyncio.Future[R]":
        """Queue a call. If it is cancelled, it never starts or else ends at its next `check_interrupt`.

        That is also where it fails with `OvertimeError`, once it has used `seconds` of processor time.
        """
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        if self._is_stopped:
            future.set_exception(RuntimeError(f"the thread {self._name} has been stopped"))
            future.exception()  # so that asyncio logs nothing for a call that nobody awaits
            return future
        while self._started < self._threads:
            self._start_thread()
        self._calls.put(_Call(function, future, seconds))
        return future

    def stop(self) -> None:
        """End the threads once the queued calls have run. Later calls fail."""
        self._is_stopped = True
        for _ in range(self._started):
            self._calls.put(None)

    def _start_thread(self) -> None:
        usual = threading.stack_size(self._stack_bytes)
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=True).start()
        except RuntimeError as error:
            raise MemoryError(f"cannot start the thread {self._name}") from error
        finally:
            threading.stack_size(usual)
        self._started += 1

    def _serve(self) -> None:
        while (call := self._calls.get()) is not None:
            if not call.future.cancelled():
                _report(call.future, *_execute(call))
            del call  # an idle thread must not keep its last call's data alive


def check_interrupt() -> None:
    """Called now and then by long work on a `Worker`, to end it once it is cancelled or out of time."""
    if _running.future is not None and (_running.future.cancelled() or time.thread_time() > _running.deadline):
        raise _Interrupted


def _execute(call: _Call) -> tuple[Any, Exception | None]:
    _running.future = call.future
    _running.deadline = time.thread_time() + call.seconds if call.seconds < math.inf else math.inf
    try:
        return call.function(), None
    except _Interrupted:
        return None, OvertimeError(f"more than {call.seconds:g} s of processor time")
    except Exception as error:
        return None, error
    except BaseException as error:  # a Rust library's panic, or a vendor's `sys.exit`, fails this call alone
        wrapped = RuntimeError(f"{type(error).__name__}: {error}")
        wrapped.__cause__ = error
        return None, wrapped
    finally:
        _running.future = None
        del call  # an error's traceback holds this frame, and the future holds the error


def _report(future: "asyncio.Future[Any]", result: Any, error: Exception | None) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed
        future.get_loop().call_soon_threadsafe(_settle, future, result, error)


def _settle(future: "asyncio.Future[Any]", result: Any, error: Exception | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
