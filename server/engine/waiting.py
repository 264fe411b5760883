"""The sequences that wait for a slot: lowest priority value first, and within it each caller in turn."""

from bisect import bisect_left, insort
from collections import OrderedDict

from .sequence import Sequence

_Queue = OrderedDict[Sequence, None]  # unlike a deque, it can be left from the middle without a search


class WaitingQueue:
    def __init__(self) -> None:
        self._callers: dict[int, OrderedDict[str, _Queue]] = {}  # by priority
        self._priorities: list[int] = []  # its keys, sorted
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def push(self, sequence: Sequence) -> None:
        if sequence.job.resumes:
            self.push_front(sequence)
        else:
            self._append(sequence)

    def push_front(self, sequence: Sequence) -> None:
        self._append(sequence).move_to_end(sequence, last=False)
        self._callers[sequence.job.priority].move_to_end(sequence.job.caller, last=False)

    def peek(self) -> Sequence:
        queue = next(iter(self._callers[self._priorities[0]].values()))
        return next(iter(queue))

    def pop(self) -> None:
        """Take out the sequence that `peek` gives, and pass the turn on."""
        sequence = self.peek()
        self._callers[sequence.job.priority].move_to_end(sequence.job.caller)
        self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        job = sequence.job
        callers = self._callers[job.priority]
        del callers[job.caller][sequence]
        self._count -= 1
        if not callers[job.caller]:
            del callers[job.caller]
        if not callers:
            del self._callers[job.priority]
            del self._priorities[bisect_left(self._priorities, job.priority)]

    def _append(self, sequence: Sequence) -> _Queue:
        job = sequence.job
        if job.priority not in self._callers:
            self._callers[job.priority] = OrderedDict()
            insort(self._priorities, job.priority)
        queue = self._callers[job.priority].setdefault(job.caller, OrderedDict())
        queue[sequence] = None
        self._count += 1
        return queue
