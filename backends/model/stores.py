"""Reading and writing what layers keep of a sequence, in the neutral form of `kv.py`."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Protocol, runtime_checkable

import numpy as np

from ..batch import Ints
from ..kv import Rows, convert

Reading = Callable[[], Rows]  # waits, on any thread, for a copy that later writes do not change


@runtime_checkable
class Store(Protocol):
    """An `Attention` or a `Recurrence` whose content can move. A state is a block of one row."""

    @property
    def stored_dtype(self) -> str:
        """A name in `KV_DTYPES`."""

    def start_read(self, blocks: Ints) -> Reading:
        """Gives `[blocks, tokens in one, ...]`, or `[states, ...]`. The further axes run as a row's features."""

    def write(self, blocks: Ints, rows: Rows) -> None:
        """Takes `[rows, features]` in `stored_dtype`. It must write in place, since graphs hold the addresses."""


def at_hand(rows: Rows) -> Reading:
    """The reading of a copy that is on the host already."""
    return lambda: rows


class Stores:
    """The layers of one cache group, side by side."""

    def __init__(self, layers: Sequence[tuple[Store, int]], block_rows: int) -> None:
        """Each layer comes with the number of its features."""
        edges = [0, *accumulate(features for _, features in layers)]
        self._layers = [(store, slice(edges[i], edges[i + 1])) for i, (store, _) in enumerate(layers)]
        self.block_rows = block_rows
        self.features = edges[-1]
        self.dtypes = {store.stored_dtype for store, _ in layers}

    def start_read(self, blocks: Ints, dtype: str) -> Reading:
        readings = [(store.start_read(blocks), columns) for store, columns in self._layers]

        def join() -> Rows:
            rows = np.empty((len(blocks) * self.block_rows, self.features), dtype)
            for reading, columns in readings:
                part = reading()
                rows[:, columns].reshape(part.shape)[...] = part  # splitting axes never copies
            return rows

        return join

    def write(self, blocks: Ints, rows: Rows) -> None:
        for store, columns in self._layers:
            store.write(blocks, convert(rows[:, columns], store.stored_dtype))
