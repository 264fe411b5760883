"""The paged cache, and attention over it from operators that every build of Paddle has."""

from typing import NamedTuple, Protocol

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from ...sampling.arrays import MASKED
from ..batch import Batch, Ints
from ..model import AttentionShape
from ..runtime.padding import WORKING_ELEMENTS, PaddedGroup, plan_padded
from .arrays import upload
from .device import Device
from .step import PaddleStep


class Plan(Protocol):
    """One step's attention, worked out once for all the layers of a shape."""

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """The queries and the result are `[tokens, heads, head_size]`. Keys and values are a layer's whole cache."""


class PagedAttention:
    """Keys and values are each `[blocks * block_size, kv_heads, head_size]`."""

    def __init__(self, shape: AttentionShape, block_size: int, device: Device, precision: str) -> None:
        self.shape = shape
        self.block_size = block_size
        self._device = device
        self._precision = precision
        self.block_bytes = 2 * block_size * shape.kv_heads * shape.head_size * (4 if precision == "float32" else 2)
        self._caches: list[Tensor] = []

    def allocate(self, blocks: int) -> None:
        self._caches.clear()
        size = [blocks * self.block_size, self.shape.kv_heads, self.shape.head_size]
        self._caches += (self._device.new_cache(size, self._precision) for _ in range(2))

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        if len(sources):
            blocks = np.stack([sources, targets]).astype(np.int64)
            read, written = map(
                upload, (blocks[..., None] * self.block_size + np.arange(self.block_size)).reshape(2, -1)
            )
            for cache in self._caches:
                cache.scatter_(written, paddle.gather(cache, read))

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, step: PaddleStep) -> Tensor:
        shape, heads = self.shape, [queries.shape[0], -1, self.shape.head_size]
        entries = step.once(
            ("entries", shape.group),
            lambda: upload(step.batch.cache_entries(shape.group, self.block_size).astype(np.int64)),
        )
        for cache, fresh in zip(self._caches, (keys, values), strict=True):
            cache.scatter_(entries, fresh.reshape(heads))
        plan = step.once(("plan", shape), lambda: self.plan(step.batch))
        return plan(queries.reshape(heads), *self._caches).flatten(1)

    def plan(self, batch: Batch) -> Plan:
        return PaddedAttention(batch, self.shape, self.block_size)


class _Tile(NamedTuple):
    rows: Tensor  # [pieces * queries]
    visible: Tensor  # [pieces, 1, 1, queries, keys]


class PaddedAttention:
    """Dense attention, in float32, over a few padded groups of gathered keys and values."""

    def __init__(self, batch: Batch, shape: AttentionShape, block_size: int) -> None:
        plan = plan_padded(batch, shape, block_size)
        self._shape, self._order = shape, upload(plan.order)
        self._groups = [(upload(group.entries.ravel()), self._tiles(group)) for group in plan.groups]

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        outputs = []
        for entries, tiles in self._groups:
            size = [tiles[0].visible.shape[0], -1, self._shape.kv_heads, self._shape.head_size]
            context = [
                paddle.gather(cache, entries).reshape(size).transpose([0, 2, 1, 3]).astype("float32")
                for cache in (keys, values)
            ]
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
            tiles.append(_Tile(upload(group.query_rows[:, some].ravel()), visible.unsqueeze([1, 2])))
        return tiles

    def _attend(self, queries: Tensor, tile: _Tile, keys: Tensor, values: Tensor) -> Tensor:
        """`[pieces, queries, heads, head_size]`, from keys and values of `[pieces, kv_heads, keys, head_size]`."""
        pieces, kv_heads, length, head_size = keys.shape
        count = tile.visible.shape[3]
        # The query heads of one KV head are stacked as rows, so that one product serves them all.
        chosen = paddle.gather(queries, tile.rows).astype("float32") * self._shape.scale
        stacked = chosen.reshape([pieces, count, -1, head_size]).transpose([0, 2, 1, 3])
        scores = paddle.matmul(stacked.reshape([pieces, kv_heads, -1, head_size]), keys, transpose_y=True)
        scores = scores.reshape([pieces, kv_heads, -1, count, length]) + (~tile.visible).astype("float32") * MASKED
        mixed = paddle.matmul(functional.softmax(scores).reshape([pieces, kv_heads, -1, length]), values)
        return mixed.reshape([pieces, -1, count, head_size]).transpose([0, 2, 1, 3])


def joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else paddle.concat(tensors, axis)
