"""The inputs of every graph, at addresses that never change, and the step that a graph is captured from."""

from collections.abc import Collection
from functools import cached_property
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...batch import Batch
from ...runtime.graphs import pad_rows
from ...runtime.memo import StepMemo
from .buckets import Bucket, Buckets
from .chunks import COLUMNS, ChunkTable
from .step import KernelStep, Tiles


class StepBuffers:
    def __init__(
        self,
        buckets: Buckets,
        tile_sizes: Collection[tuple[int, int]],
        groups: int,
        length: int,
        block_size: int,
        device: torch.device,
        is_recurrent: bool = False,
    ) -> None:
        """`tile_sizes` are the arguments that the layers give to `KernelStep.tiles`."""
        self.device = device
        self._block_size = block_size
        # Its rows are tokens, positions, adapters, and each group's cache entries.
        self.per_token = torch.zeros((3 + groups, buckets.most_tokens), dtype=torch.int64, device=device)
        longest = max(length, *(long for _, long in tile_sizes))  # a tile of padding may be longer than any context
        size = (groups, buckets.most_sequences, -(-longest // block_size))
        self.tables = torch.zeros(size, dtype=torch.int32, device=device)
        self.tiles = {}
        for sizes in tile_sizes:
            most = max(sum(bucket.tile_counts(*sizes)) for bucket in buckets.decoding + buckets.mixed)
            self.tiles[sizes] = torch.zeros((most, 3), dtype=torch.int32, device=device)
        most = max(sum(bucket.chunk_counts) for bucket in buckets.decoding + buckets.mixed)
        self.chunks = torch.zeros((most, COLUMNS), dtype=torch.int32, device=device)
        self._is_recurrent = is_recurrent

    def fill(self, step: KernelStep, bucket: Bucket) -> None:
        """Rows past the batch are padding, and write nothing to the cache."""
        batch = step.batch
        rows = pad_rows(batch, bucket.tokens, self._block_size)
        per_token = np.vstack([np.zeros(bucket.tokens, np.int64), rows.positions, rows.adapters, rows.entries])
        self.per_token[:, : bucket.tokens].copy_(step.upload(per_token))
        self.per_token[0, : len(batch.positions)].copy_(step.tokens)  # some ids may be known only on the device
        tables = batch.block_tables[:, :, : self.tables.shape[2]]
        self.tables[:, : tables.shape[1], : tables.shape[2]].copy_(step.upload(tables))
        for sizes, buffer in self.tiles.items():
            tiles = bucket.tiles(batch, *sizes)
            buffer[: len(tiles)].copy_(step.upload(tiles))
        if self._is_recurrent:
            self.chunks[: sum(bucket.chunk_counts)].copy_(step.upload(bucket.chunks(batch)))


class StaticStep(KernelStep):
    """It has no batch and refuses uploads, so an op that a graph would freeze with stale values fails at capture."""

    sees_ahead = False

    def __init__(self, buffers: StepBuffers, bucket: Bucket) -> None:
        StepMemo.__init__(self)
        self.device = buffers.device
        self.tokens, self.positions, self.adapters = buffers.per_token[:3, : bucket.tokens]
        self.entries = buffers.per_token[3:, : bucket.tokens]
        self.tables = buffers.tables
        self.chunks = ChunkTable.parted(buffers.chunks, bucket.chunk_counts)
        self._tiles = buffers.tiles
        self._bucket = bucket

    def tiles(self, short: int, long: int) -> Tiles:
        return _parted(self._tiles[short, long], *self._bucket.tile_counts(short, long))

    def upload(self, array: NDArray[Any]) -> NoReturn:
        raise RuntimeError("a graph can read only its static buffers")


class TrialStep(KernelStep):
    """An eager step with a bucket's empty tiles. So it splits contexts as the graph does, and rounds the same way."""

    def __init__(self, batch: Batch, device: torch.device, block_size: int, bucket: Bucket) -> None:
        super().__init__(batch, device, block_size)
        self._bucket = bucket._replace(tokens=len(batch.positions))

    @cached_property
    def chunks(self) -> ChunkTable:
        return ChunkTable.parted(self.upload(self._bucket.chunks(self.batch)), self._bucket.chunk_counts)

    def tiles(self, short: int, long: int) -> Tiles:
        tiles = self.once(("tiles", short, long), lambda: self.upload(self._bucket.tiles(self.batch, short, long)))
        return _parted(tiles, *self._bucket.tile_counts(short, long))


def _parted(tiles: Tensor, short_count: int, long_count: int) -> Tiles:
    return Tiles(tiles[:short_count], tiles[short_count : short_count + long_count])
