"""A pass of the model, recorded once and replayed in a single native call.

A pass makes hundreds of kernel calls. Made from Python, each would have to win the GIL back from the event loop.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ..batch import Batch
from ..machine import host
from ..runtime.synthetic import synthetic_batch
from .library import Library
from .panels import padded


class Matrix(NamedTuple):
    """`Matrix` of kernel.h: a tensor whose values, and number of rows, are only known on replay."""

    data: NDArray[np.float32]
    stride: int
    width: int
    rows: NDArray[np.int64]  # one number

    def columns(self, start: int, width: int) -> "Matrix":
        return Matrix(self.data[:, start:], self.stride, width, self.rows)

    def values(self) -> NDArray[np.float32]:
        return self.data[: self.rows.item(), : self.width]


NO_MATRIX = (None,) * len(Matrix._fields)


class KernelStep:
    """`Step` of kernel.h. Programs hold its address, and `KernelOps.prepare` refills it."""

    def __init__(self) -> None:
        self.struct = np.zeros(12, np.int64)
        self.rows = np.zeros(1, np.int64)

    def fill(self, batch: Batch) -> None:
        arrays = (
            batch.tokens,
            batch.positions,
            batch.token_adapters,
            batch.starts,
            batch.token_sequences,
            batch.block_tables,
            batch.state_sources,
            batch.state_targets,
            batch.token_types,
            batch.last_seen,
        )
        self._arrays = [np.ascontiguousarray(array, np.int32) for array in arrays]
        self.struct[:] = (*batch.block_tables.shape[1:], *(array.ctypes.data for array in self._arrays))
        if not len(batch.last_seen):
            self.struct[-1] = 0
        self.rows[0] = len(batch.tokens)


def run_of(first: int, count: int, table: ArrayLike = (0,)) -> KernelStep:
    """A step with `count` tokens of one sequence, from position `first`."""
    step = KernelStep()
    step.fill(synthetic_batch([(first, count)], np.asarray(table)[None], 1))
    return step


class Program:
    def __init__(self, library: Library, max_rows: int, owner: object = None) -> None:
        """`owner` is whatever holds the weights that the calls point at."""
        self._library = library
        self._max_rows = max_rows
        self._owner = owner
        self._calls: list[bytes] = []
        self._spare: dict[int, list[NDArray[np.float32]]] = defaultdict(list)  # by stride
        self._counts: list[NDArray[np.int64]] = []
        self._inner: list[NDArray[Any]] = []  # what the calls of `record_apart` point at
        self._leases: list[NDArray[np.float32]] | None = None  # while a list, it keeps all space from being reused

    @cached_property
    def counting(self) -> KernelStep:
        """A step in which each row's position is its own number."""
        return run_of(0, self._max_rows)

    def row_count(self) -> NDArray[np.int64]:
        self._counts.append(np.zeros(1, np.int64))
        return self._counts[-1]

    def matrix(self, rows: NDArray[np.int64], width: int) -> Matrix:
        """Space for a result, padded to whole panels and chunks. It is reused once nothing refers to it."""
        stride = padded(width, max(self._library.panel, self._library.chunk))
        spare = self._spare[stride]
        buffer = spare.pop() if spare else host.untouched((self._max_rows, stride), np.float32)
        lease = np.asarray(buffer.data)  # every view of it keeps this array alive, and not merely `buffer`
        weakref.finalize(lease, spare.append, buffer)
        if self._leases is not None:
            self._leases.append(lease)
        return Matrix(lease, stride, width, rows)

    def record(self, kernel: str, *arguments: Any) -> None:
        self._calls.append(self._library.encode(kernel, *arguments))

    def record_apart(self, record: Callable[[int], None], count: int) -> None:
        """Makes one call of what `record` records for each number. They run at once, each on one thread."""
        first, self._leases = len(self._calls), []
        parts = []
        for number in range(count):
            record(number)
            parts.append(b"".join(self._calls[first:]))
            del self._calls[first:]
        self._leases = None
        calls, edges = np.frombuffer(b"".join(parts), np.uint8), np.cumsum([0, *map(len, parts)], dtype=np.int64)
        self._inner += calls, edges
        self.record("apart", calls, edges, count)

    def split_after_last(self, kernels: Iterable[str]) -> tuple["Program", "Program"]:
        """Two programs that together do what this one does. Call it before `run`."""
        cut = max(map(self._last_call, kernels)) + 1
        return self._part(self._calls[:cut]), self._part(self._calls[cut:])

    def run(self) -> None:
        if len(self._calls) != 1:
            self._calls = [b"".join(self._calls)]
        self._library.run(self._calls[0])

    def _last_call(self, kernel: str) -> int:
        address = self._library.address_of(kernel)
        return max((index for index, call in enumerate(self._calls) if call.startswith(address)), default=-1)

    def _part(self, calls: list[bytes]) -> "Program":
        part = Program(self._library, self._max_rows, owner=self)
        part._calls = calls
        return part
