"""Holds millions of logprobs in a tenth of the memory of their objects, which the garbage collector never walks."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

_RUN = 64  # items that are packed together


class Packed(Sequence[T]):
    """An append-only list that keeps its items pickled, in runs. It is quickest when read in order."""

    __slots__ = ("_recent", "_runs", "_unpacked")

    def __init__(self) -> None:
        self._runs: list[bytes] = []
        self._recent: list[T] = []
        self._unpacked: tuple[int, list[T]] = (-1, [])  # the run that was last read, by number

    def append(self, item: T) -> None:
        self._recent.append(item)
        if len(self._recent) == _RUN:
            self._runs.append(pickle.dumps(self._recent))
            self._recent = []

    def extend(self, items: Iterable[T]) -> None:
        if isinstance(items, Packed) and not self:  # nothing need be unpacked
            self._runs = list(items._runs)
            items = items._recent
        for item in items:
            self.append(item)

    def __len__(self) -> int:
        return len(self._runs) * _RUN + len(self._recent)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[one] for one in range(len(self))[index]]
        number, offset = divmod(range(len(self))[index], _RUN)
        if number == len(self._runs):
            return self._recent[offset]
        if self._unpacked[0] != number:
            self._unpacked = (number, pickle.loads(self._runs[number]))
        return self._unpacked[1][offset]

    def __iter__(self) -> Iterator[T]:
        for run in self._runs:
            yield from pickle.loads(run)
        yield from self._recent

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)
