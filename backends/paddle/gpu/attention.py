"""Shares a step's sequences out among the attention operators that have passed their checks."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import paddle
from paddle import Tensor

from ...batch import Batch
from ...model import AttentionShape
from ...runtime.padding import Index
from ..arrays import upload
from ..attention import Cache, PaddedAttention, PagedAttention, Plan, joined
from ..device import Device
from ..step import PaddleStep
from . import paged
from .kernel import Kernel
from .step import StaticStep


class FusedAttention(PagedAttention):
    def __init__(
        self, shape: AttentionShape, block_size: int, device: Device, precision: str, kernels: Sequence[Kernel]
    ) -> None:
        """A sequence goes to the first of the `kernels` that takes it, or else to the portable attention."""
        super().__init__(shape, block_size, device, precision)
        self._checked = kernels
        self._kernels = kernels

    @property
    def is_paged(self) -> bool:
        return any(kernel.name == paged.NAME for kernel in self._kernels)

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        fits = blocks * self.block_size * self.shape.kv_heads * self.shape.head_size <= paged.LARGEST_CACHE
        self._kernels = [kernel for kernel in self._checked if fits or kernel.name != paged.NAME]

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: PaddleStep) -> Tensor:
        return step.once(("plan", self.shape), lambda: self.plan(step))(queries, keys, values, self._cache)

    def plan(self, step: PaddleStep) -> Plan:
        if isinstance(step, StaticStep):
            return partial(step.rows.attend, self.shape)
        if len(step.batch.last_seen):  # no kernel lets an image's tokens see each other
            return PaddedAttention(step.batch, self.shape, self.block_size)
        parts = list(self._parts(step.batch))
        if len(parts) == 1:
            return parts[0][1]
        order = upload(np.argsort(np.concatenate([rows for rows, _ in parts])))
        return partial(_attend_in_parts, [(upload(rows), plan) for rows, plan in parts], order)

    def _parts(self, batch: Batch) -> Iterator[tuple[Index, Plan]]:
        left = np.ones(len(batch.slots), bool)
        for kernel in (*self._kernels, Kernel("the portable attention", lambda _: left, PaddedAttention)):
            if len(sequences := np.flatnonzero(kernel.takes(batch) & left)):
                left[sequences] = False
                rows, part = _subset(batch, sequences)
                yield rows, kernel.plan(part, self.shape, self.block_size)


def _attend_in_parts(
    parts: list[tuple[Tensor, Plan]],
    order: Tensor,
    queries: Tensor,
    keys: Tensor | None,
    values: Tensor | None,
    cache: Cache,
) -> Tensor:
    outputs = [
        plan(paddle.gather(queries, rows), _rows_of(keys, rows), _rows_of(values, rows), cache) for rows, plan in parts
    ]
    return paddle.gather(joined(outputs), order)


def _rows_of(tensor: Tensor | None, rows: Tensor) -> Tensor | None:
    return None if tensor is None else paddle.gather(tensor, rows)


def _subset(batch: Batch, sequences: Index) -> tuple[Index, Batch]:
    """The rows of some sequences, given in rising order, and enough of a batch to plan their attention."""
    rows = np.flatnonzero(np.isin(batch.token_sequences, sequences))
    return rows, replace(
        batch,
        slots=batch.slots[sequences],
        starts=np.concatenate([[0], np.cumsum(np.diff(batch.starts)[sequences])]).astype(np.int32),
        tokens=batch.tokens[rows],
        positions=batch.positions[rows],
        block_tables=batch.block_tables[:, sequences],
    )
