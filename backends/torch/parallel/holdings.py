"""Which part of a row of KV each rank holds, and how rows are cut into those parts and joined from them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...kv import Rows, common_dtype
from ...model import Loader, Transformer
from ...runtime.runner import RowForm
from .layout import Layout


class Run(NamedTuple):
    """Of the next `whole` features of a row, a rank holds `size` from `start` on."""

    whole: int
    start: int
    size: int


class Holding(NamedTuple):
    """What one rank holds of its stage's layers."""

    runs: list[list[Run]]  # for each cache group, and then for a recurrent state
    dtypes: list[str] | None  # of its layers' caches; None if they cannot move

    @classmethod
    def of(cls, model: Transformer, loader: Loader) -> "Holding":
        runs = [
            [Run(axis.features, loader.held(axis).start * axis.size, loader.width(axis)) for axis in axes]
            for axes in loader.row_axes
        ]
        if model.stores is None:
            return cls(runs, None)
        return cls(runs, sorted({dtype for group in model.stores[:-1] for dtype in group.dtypes}))


class Shards:
    """Stages hold runs of layers, their ranks some heads of each, and ranks that share a head some of its tokens."""

    def __init__(self, layout: Layout, block_size: int, holdings: Sequence[Holding]) -> None:
        """Takes a holding for each rank."""
        self._block_size = block_size
        self._tokens = [  # by rank, those that it holds of a block
            np.flatnonzero(replace(layout, rank=rank).context_share.holds(np.arange(block_size)))
            for rank in range(len(holdings))
        ]
        by_group = list(zip(*(holding.runs for holding in holdings), strict=True))
        self._columns = [_columns(runs, layout.tp_size) for runs in by_group]
        self._features = tuple(
            sum(run.whole for runs in ranks[:: layout.tp_size] for run in runs) for ranks in by_group
        )
        dtypes = [dtype for holding in holdings for dtype in holding.dtypes or ()]
        can_move = all(holding.dtypes is not None for holding in holdings)
        self.form = RowForm(self._features, common_dtype(dtypes)) if can_move else None

    def cut(self, group: int, rows: Rows) -> list[Rows]:
        """Each rank's part."""
        blocks = rows.reshape(-1, self._rows_in_block(group), rows.shape[1])
        parts = []
        for rank, columns in enumerate(self._columns[group]):
            held = blocks[:, self._held_rows(group, rank)].reshape(-1, rows.shape[1])
            parts.append(np.concatenate([held[:, :0], *(held[:, run] for run in columns)], axis=1))
        return parts

    def join(self, group: int, blocks: int, parts: Sequence[Rows]) -> Rows:
        """Where ranks hold the same head, their parts are the same."""
        rows = np.empty((blocks, self._rows_in_block(group), self._features[group]), parts[0].dtype)
        for rank, (part, columns) in enumerate(zip(parts, self._columns[group], strict=True)):
            at = 0
            for run in columns:
                size = run.stop - run.start
                rows[:, self._held_rows(group, rank), run] = part[:, at : at + size].reshape(blocks, -1, size)
                at += size
        return rows.reshape(-1, rows.shape[2])

    def _rows_in_block(self, group: int) -> int:
        return 1 if group == len(self._features) - 1 else self._block_size

    def _held_rows(self, group: int, rank: int) -> Rows | slice:
        tokens = self._tokens[rank]
        return tokens if len(tokens) < self._rows_in_block(group) else slice(None)


def _columns(runs_by_rank: Sequence[Sequence[Run]], tp_size: int) -> list[list[slice]]:
    """Where each rank's runs lie in the whole model's row."""
    columns: list[list[slice]] = []
    stage_start = at = 0
    for rank, runs in enumerate(runs_by_rank):
        if rank % tp_size == 0:
            stage_start = at
        at = stage_start
        columns.append([])
        for whole, start, size in runs:
            columns[-1].append(slice(at + start, at + start + size))
            at += whole
    return columns
