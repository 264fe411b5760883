"""The paged cache, and attention over it from operators that every build of Paddle has."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from ...sampling.arrays import MASKED
from ..batch import Batch, Ints
from ..model import AttentionShape
from ..runtime.padding import WORKING_ELEMENTS, Index, PaddedGroup, plan_padded
from .arrays import upload
from .device import Device
from .step import PaddleStep

Cache = Sequence[Tensor]  # a layer's keys and values, each `[blocks * kv_heads * block_size, head_size]`
# One step's attention, worked out once for all the layers of a shape. It takes the step's queries, keys and values.
Plan = Callable[[Tensor, Tensor, Tensor, Cache], Tensor]


class PagedAttention:
    """A block holds one head's tokens after another's, which is the layout that Paddle's paged operator takes."""

    def __init__(self, shape: AttentionShape, block_size: int, device: Device, precision: str) -> None:
        self.shape = shape
        self.block_size = block_size
        self._device = device
        self._precision = precision
        self._block_rows = shape.kv_heads * block_size
        self.block_bytes = 2 * self._block_rows * shape.head_size * (4 if precision == "float32" else 2)
        self._cache: list[Tensor] = []

    def allocate(self, blocks: int) -> None:
        self._cache.clear()
        size = [blocks * self._block_rows, self.shape.head_size]
        self._cache += (self._device.new_cache(size, self._precision) for _ in range(2))

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        if len(sources):
            firsts = np.stack([sources, targets]).astype(np.int64) * self._block_rows
            read, written = map(upload, (firsts[..., None] + np.arange(self._block_rows)).reshape(2, -1))
            for stored in self._cache:
                stored.scatter_(written, paddle.gather(stored, read))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, step: PaddleStep) -> Tensor:
        return step.once(("plan", self.shape), lambda: self.plan(step))(queries, keys, values, self._cache)

    def plan(self, step: PaddleStep) -> Plan:
        return PaddedAttention(step.batch, self.shape, self.block_size)


class GatheredAttention(ABC):
    """A plan that takes no block table: it writes to the cache, and then copies each context out."""

    def __init__(self, batch: Batch, shape: AttentionShape, block_size: int) -> None:
        self._shape = shape
        self._block_size = block_size
        self._head_offsets = upload(np.arange(shape.kv_heads, dtype=np.int64) * block_size)
        self._written = self.cache_rows(batch.cache_entries(shape.group, block_size)).flatten()

    def cache_rows(self, entries: Ints | Index) -> Tensor:
        """For each entry, given as `block * block_size + offset`, a row of the cache for each KV head."""
        blocks, offsets = np.divmod(entries.astype(np.int64)[..., None], self._block_size)
        return upload(blocks * self._shape.kv_heads * self._block_size + offsets) + self._head_offsets

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, cache: Cache) -> Tensor:
        heads, head_size = self._shape.heads, self._shape.head_size
        for stored, fresh in zip(cache, (keys, values), strict=True):
            stored.scatter_(self._written, fresh.reshape([-1, head_size]))
        return self.attend(queries.reshape([-1, heads, head_size]), cache).reshape([-1, heads * head_size])

    @abstractmethod
    def attend(self, queries: Tensor, cache: Cache) -> Tensor:
        """The queries and the result are `[tokens, heads, head_size]`."""


class _Tile(NamedTuple):
    rows: Tensor  # [pieces * queries]
    mask: Tensor  # [pieces, 1, 1, queries, keys], true where a query must not look


class PaddedAttention(GatheredAttention):
    """Dense attention, in float32, over a few padded groups of keys and values."""

    def __init__(self, batch: Batch, shape: AttentionShape, block_size: int) -> None:
        super().__init__(batch, shape, block_size)
        plan = plan_padded(batch, shape, block_size)
        self._order = upload(plan.order)
        self._groups = [
            (self.cache_rows(group.entries).transpose([0, 2, 1]).flatten(), self._tiles(group)) for group in plan.groups
        ]

    def attend(self, queries: Tensor, cache: Cache) -> Tensor:
        outputs = []
        for rows, tiles in self._groups:
            size = [tiles[0].mask.shape[0], self._shape.kv_heads, -1, self._shape.head_size]
            context = [paddle.gather(stored, rows).reshape(size).astype("float32") for stored in cache]
            outputs.append(joined([self._attend(queries, tile, *context) for tile in tiles], axis=1).flatten(0, 1))
        return paddle.gather(joined(outputs), self._order).astype(queries.dtype)

    def _tiles(self, group: PaddedGroup) -> list[_Tile]:
        """The scores are held in full, so a long context takes its queries a few at a time."""
        at_once = max(WORKING_ELEMENTS // (group.entries.size * self._shape.heads), 1)
        key_positions, real_keys = upload(group.key_positions[:, None]), upload(group.real_keys[:, None])
        tiles = []
        for first in range(0, group.query_rows.shape[1], at_once):
            some = slice(first, first + at_once)
            visible = self._shape.sees(upload(group.query_positions[:, some, None]), key_positions) & real_keys
            tiles.append(_Tile(upload(group.query_rows[:, some].ravel()), (~visible).unsqueeze([1, 2])))
        return tiles

    def _attend(self, queries: Tensor, tile: _Tile, keys: Tensor, values: Tensor) -> Tensor:
        """`[pieces, queries, heads, head_size]`, from keys and values of `[pieces, kv_heads, keys, head_size]`."""
        pieces, kv_heads, length, head_size = keys.shape
        count = tile.mask.shape[3]
        # The query heads of one KV head are stacked as rows, so that one product serves them all.
        chosen = paddle.gather(queries, tile.rows).astype("float32") * self._shape.scale
        stacked = chosen.reshape([pieces, count, -1, head_size]).transpose([0, 2, 1, 3])
        scores = paddle.matmul(stacked.reshape([pieces, kv_heads, -1, head_size]), keys, transpose_y=True)
        scores = scores.reshape([pieces, kv_heads, -1, count, length]) + tile.mask.astype("float32") * MASKED
        mixed = paddle.matmul(functional.softmax(scores).reshape([pieces, kv_heads, -1, length]), values)
        return mixed.reshape([pieces, -1, count, head_size]).transpose([0, 2, 1, 3])


def joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else paddle.concat(tensors, axis)
