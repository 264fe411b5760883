"""The standard library's thread pool, with one thread and a fair order of calls."""

import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

R = TypeVar("R")


class RoundRobinExecutor:
    """Runs one call of each owner in turn, so that an owner with many does not hold up an owner with one.

    The thread starts with the first call, and ends when this object is freed.
    """

    def __init__(self, name: str) -> None:
        self._executor = ThreadPoolExecutor(1, name)
        self._lock = threading.Lock()
        self._queues: OrderedDict[Hashable, deque[tuple[Callable[[], Any], Future[Any]]]] = OrderedDict()

    def submit(self, owner: Hashable, function: Callable[[], R]) -> Future[R]:
        """Queue a call behind the others of `owner`."""
        future: Future[R] = Future()
        with self._lock:
            self._queues.setdefault(owner, deque()).append((function, future))
        self._executor.submit(self._run_next)
        return future

    def _run_next(self) -> None:
        """Run the first call of the owner whose turn it is. The pool runs this once for each call submitted."""
        with self._lock:
            owner, queue = self._queues.popitem(last=False)
            function, future = queue.popleft()
            if queue:
                self._queues[owner] = queue  # behind every other owner
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:  # a Rust library's panic is no `Exception`
                future.set_exception(error)
