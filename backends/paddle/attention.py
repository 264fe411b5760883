"""The paged cache, and attention over it from operators that every build of Paddle has."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from ...sampling.arrays import MASKED
from ..batch import Batch, Ints
from ..kv import Rows
from ..model import AttentionShape
from ..model.stores import Reading
from ..runtime.padding import WORKING_ELEMENTS, Index, PaddedGroup, plan_padded
from .arrays import upload
from .device import Device
from .step import PaddleStep

# A layer's keys and, unless they are part of those, its values. Each is `[blocks * kv_heads * block_size, head_size]`.
Cache = Sequence[Tensor]
# One step's attention, worked out once for all the layers of a shape. It takes the step's queries, keys and values.
Plan = Callable[[Tensor, Any, Any, Cache], Tensor]


class PagedAttention:
    """A block holds one head's tokens after another's, which is the layout that Paddle's paged operator takes."""

    def __init__(self, shape: AttentionShape, block_size: int, device: Device, precision: str) -> None:
        self.shape = shape
        self.block_size = block_size
        self._device = device
        self.stored_dtype = precision
        self._block_rows = shape.kv_heads * block_size
        self.block_bytes = block_size * shape.cached_features * (4 if precision == "float32" else 2)
        self._sink_logits = upload(np.array(shape.sink_logits, np.float32)) if shape.sink_logits else None
        self._planned = replace(shape, sink_logits=())  # so that layers share a plan
        self._cache: list[Tensor] = []

    def allocate(self, blocks: int) -> None:
        self._cache.clear()
        size = [blocks * self._block_rows, self.shape.head_size]
        parts = 1 if self.shape.value_size else 2
        self._cache += (self._device.new_cache(size, self.stored_dtype) for _ in range(parts))

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        if len(sources):
            read, written = self._rows_of(sources), self._rows_of(targets)
            for stored in self._cache:
                stored.scatter_(written, paddle.gather(stored, read))

    def start_read(self, blocks: Ints) -> Reading:
        read, by_head = self._rows_of(blocks), (len(blocks), self.shape.kv_heads, self.block_size, -1)
        parts = [paddle.gather(stored, read).numpy().view(self.stored_dtype).reshape(by_head) for stored in self._cache]
        return lambda: np.stack(parts).transpose(1, 3, 0, 2, 4)

    def write(self, blocks: Ints, rows: Rows) -> None:
        shape, written = self.shape, self._rows_of(blocks)
        if self.stored_dtype == "bfloat16":
            rows = rows.view(np.uint16)  # which is how Paddle spells it in NumPy
        parts = rows.reshape(len(blocks), self.block_size, -1, shape.kv_heads, shape.head_size).transpose(2, 0, 3, 1, 4)
        for stored, part in zip(self._cache, parts, strict=True):
            stored.scatter_(written, upload(part.reshape(-1, shape.head_size)))

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: PaddleStep) -> Tensor:
        plan = step.once(("padded", self._planned), lambda: PaddedAttention(step.batch, self.shape, self.block_size))
        return plan(queries, keys, values, self._cache, self._sink_logits)

    def _rows_of(self, blocks: Ints) -> Tensor:
        return upload((blocks.astype(np.int64)[:, None] * self._block_rows + np.arange(self._block_rows)).ravel())


class GatheredAttention:
    """The base of plans that take no block table: they write to the cache, and then copy each context out."""

    def __init__(self, batch: Batch, shape: AttentionShape, block_size: int) -> None:
        self._shape = shape
        self._block_size = block_size
        self._head_offsets = upload(np.arange(shape.kv_heads, dtype=np.int64) * block_size)
        self._written = self.cache_rows(batch.cache_entries(shape.group, block_size)).flatten()

    def cache_rows(self, entries: Ints | Index) -> Tensor:
        """For each entry, given as `block * block_size + offset`, a row of the cache for each KV head."""
        blocks, offsets = np.divmod(entries.astype(np.int64)[..., None], self._block_size)
        return upload(blocks * self._shape.kv_heads * self._block_size + offsets) + self._head_offsets

    def store(self, keys: Tensor | None, values: Tensor | None, cache: Cache) -> None:
        for stored, fresh in zip(cache, (keys, values), strict=False):
            if fresh is not None:
                stored.scatter_(self._written, fresh.reshape([-1, self._shape.head_size]))


class _Tile(NamedTuple):
    rows: Tensor  # [pieces * queries]
    mask: Tensor  # [pieces, 1, 1, queries, keys], true where a query must not look
    biases: Tensor | None  # [pieces, heads, queries, keys]


class PaddedAttention(GatheredAttention):
    """Dense attention, in float32, over a few padded groups of keys and values."""

    def __init__(self, batch: Batch, shape: AttentionShape, block_size: int) -> None:
        super().__init__(batch, shape, block_size)
        plan = plan_padded(batch, shape, block_size)
        self._order = upload(plan.order)
        self._groups = [
            (self.cache_rows(group.entries).transpose([0, 2, 1]).flatten(), self._tiles(group, batch))
            for group in plan.groups
        ]

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor | None,
        values: Tensor | None,
        cache: Cache,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        self.store(keys, values, cache)
        shape = self._shape
        outputs = []
        for rows, tiles in self._groups:
            size = [tiles[0].mask.shape[0], shape.kv_heads, -1, shape.head_size]
            context = [paddle.gather(stored, rows).reshape(size).astype("float32") for stored in cache]
            keys, values = context if len(context) == 2 else (context[0], context[0][..., -shape.output_size :])
            mixed = [self._attend(queries, tile, keys, values, sink_logits) for tile in tiles]
            outputs.append(joined(mixed, axis=1).flatten(0, 1))
        return paddle.gather(joined(outputs), self._order).astype(queries.dtype).flatten(1)

    def _tiles(self, group: PaddedGroup, batch: Batch) -> list[_Tile]:
        """The scores are held in full, so a long context takes its queries a few at a time."""
        at_once = max(WORKING_ELEMENTS // (group.entries.size * self._shape.heads), 1)
        key_positions, real_keys = upload(group.key_positions[:, None]), upload(group.real_keys[:, None])
        tiles = []
        for first in range(0, group.query_rows.shape[1], at_once):
            some = slice(first, first + at_once)
            query_positions = group.query_positions[:, some, None]
            last_seen = None
            if len(batch.last_seen):
                last_seen = upload(batch.last_seen[self._shape.group][group.query_rows[:, some, None]].astype(np.int64))
            visible = self._shape.sees(upload(query_positions), key_positions, last_seen) & real_keys
            biases = None
            if self._shape.offset_biases:
                columns = self._shape.bias_columns(query_positions, group.key_positions[:, None])
                biases = upload(np.array(self._shape.offset_biases, np.float32)[:, columns].swapaxes(0, 1).copy())
            tiles.append(_Tile(upload(group.query_rows[:, some].ravel()), (~visible).unsqueeze([1, 2]), biases))
        return tiles

    def _attend(self, queries: Tensor, tile: _Tile, keys: Tensor, values: Tensor, sink_logits: Tensor | None) -> Tensor:
        """`[pieces, queries, heads, head_size]`, from keys and values of `[pieces, kv_heads, keys, head_size]`."""
        pieces, kv_heads, length, head_size = keys.shape
        count = tile.mask.shape[3]
        # The query heads of one KV head are stacked as rows, so that one product serves them all.
        chosen = paddle.gather(queries, tile.rows).astype("float32") * self._shape.scale
        stacked = chosen.reshape([pieces, count, -1, head_size]).transpose([0, 2, 1, 3])
        scores = paddle.matmul(stacked.reshape([pieces, kv_heads, -1, head_size]), keys, transpose_y=True)
        if cap := self._shape.soft_cap:
            scores = paddle.tanh(scores / cap) * cap
        scores = scores.reshape([pieces, kv_heads, -1, count, length]) + tile.mask.astype("float32") * MASKED
        if tile.biases is not None:
            scores += tile.biases.reshape(scores.shape)
        if sink_logits is None:
            weights = functional.softmax(scores)
        else:
            sinks = sink_logits.reshape([1, kv_heads, -1, 1, 1]).expand([*scores.shape[:-1], 1])
            weights = functional.softmax(paddle.concat([scores, sinks], axis=4))[..., :-1]
        mixed = paddle.matmul(weights.reshape([pieces, kv_heads, -1, length]), values)
        return mixed.reshape([pieces, -1, count, values.shape[3]]).transpose([0, 2, 1, 3])


def joined(tensors: list[Tensor], axis: int = 0) -> Tensor:
    return tensors[0] if len(tensors) == 1 else paddle.concat(tensors, axis)
