"""The sequences that wait for a slot: lowest priority value first, and within it each caller in turn."""

from collections import OrderedDict, deque

from .sequence import Sequence


class WaitingQueue:
    def __init__(self) -> None:
        self._priorities: dict[int, OrderedDict[str, deque[Sequence]]] = {}
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def push(self, sequence: Sequence) -> None:
        if sequence.job.resumes:
            self.push_front(sequence)
            return
        self._line_of(sequence).append(sequence)
        self._count += 1

    def push_front(self, sequence: Sequence) -> None:
        self._line_of(sequence).appendleft(sequence)
        self._priorities[sequence.job.priority].move_to_end(sequence.job.caller, last=False)
        self._count += 1

    def peek(self) -> Sequence:
        return next(iter(self._priorities[min(self._priorities)].values()))[0]

    def pop(self) -> None:
        """Take out the sequence that `peek` gives, and pass the turn on."""
        sequence = self.peek()
        self._priorities[sequence.job.priority].move_to_end(sequence.job.caller)
        self.remove(sequence)

    def remove(self, sequence: Sequence) -> None:
        job = sequence.job
        callers = self._priorities[job.priority]
        callers[job.caller].remove(sequence)
        self._count -= 1
        if not callers[job.caller]:
            del callers[job.caller]
        if not callers:
            del self._priorities[job.priority]

    def _line_of(self, sequence: Sequence) -> deque[Sequence]:
        return self._priorities.setdefault(sequence.job.priority, OrderedDict()).setdefault(
            sequence.job.caller, deque()
        )
