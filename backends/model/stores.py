"""Reading and writing what layers keep of a sequence, in the neutral form of `kv.py`."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol, runtime_checkable

import numpy as np

from ..batch import Ints
from ..kv import Rows, convert


@runtime_checkable
class Store(Protocol):
    """An `Attention` or a `Recurrence` whose content can move. A state is a block of one row."""

    @property
    def stored_dtype(self) -> str:
        """A name in `KV_DTYPES`."""

    def read(self, blocks: Ints) -> Rows:
        """`[blocks, tokens in one, ...]`, or for states `[states, ...]`. The further axes run as a row's features."""

    def write(self, blocks: Ints, rows: Rows) -> None:
        """Takes `[rows, features]` in `stored_dtype`. It must write in place, since graphs hold the addresses."""


class Stores:
    """The layers of one cache group, side by side."""

    def __init__(self, layers: Sequence[tuple[Store, int]], block_rows: int) -> None:
        """Each layer comes with the number of its features."""
        edges = [0, *accumulate(features for _, features in layers)]
        self._layers = [(store, slice(edges[i], edges[i + 1])) for i, (store, _) in enumerate(layers)]
        self._block_rows = block_rows
        self.features = edges[-1]
        self.dtypes = {store.stored_dtype for store, _ in layers}

    def read(self, blocks: Ints, dtype: str) -> Rows:
        rows = np.empty((len(blocks) * self._block_rows, self.features), dtype)
        for store, columns in self._layers:
            part = store.read(blocks)
            rows[:, columns].reshape(part.shape)[...] = part  # splitting axes never copies
        return rows

    def write(self, blocks: Ints, rows: Rows) -> None:
        for store, columns in self._layers:
            store.write(blocks, convert(rows[:, columns], store.stored_dtype))
