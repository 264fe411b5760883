"""What the kernels need to know about a step."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...batch import Batch, Ints
from ..step import TorchStep
from .chunks import ChunkTable, cut_chunks


class Tiles(NamedTuple):
    """Each is int32 `[tiles, 3]`: sequence, first token, tokens. So the batch itself may come in any order."""

    short: Tensor  # one for each sequence that decodes, or has very few tokens
    long: Tensor  # the prompts, cut into runs


class KernelStep(TorchStep):
    def __init__(self, batch: Batch, device: torch.device, block_size: int) -> None:
        super().__init__(batch, device)
        self._block_size = block_size

    @cached_property
    def entries(self) -> Tensor:
        """`[cache groups, tokens]`."""
        return self.upload(_entries(self.batch, self._block_size))

    @cached_property
    def tables(self) -> Tensor:
        return self.upload(np.ascontiguousarray(self.batch.block_tables))

    @cached_property
    def chunks(self) -> ChunkTable:
        singles, firsts, later = kinds = cut_chunks(self.batch, [])
        return ChunkTable.parted(self.upload(np.concatenate(kinds)), (len(singles), len(firsts), len(later)))

    def tiles(self, short: int, long: int) -> Tiles:
        """The arguments are the most tokens that a tile of each kind holds."""
        return self.once(("tiles", short, long), lambda: self._cut(short, long))

    def _cut(self, short: int, long: int) -> Tiles:
        shorts, longs = cut_tiles(self.batch, short, long)
        both = self.upload(np.concatenate([shorts, longs]))
        return Tiles(both[: len(shorts)], both[len(shorts) :])


def cut_tiles(batch: Batch, short: int, long: int) -> tuple[Ints, Ints]:
    """The short tiles and the long ones, on the host. Only a sequence's last tile can be short."""
    starts, owners = batch.starts, batch.token_sequences
    firsts = np.flatnonzero((np.arange(len(owners)) - starts[owners]) % long == 0)
    tiles = np.stack([owners[firsts], firsts, np.diff(firsts, append=len(owners))], axis=1).astype(np.int32)
    is_short = starts[owners[firsts] + 1] - firsts <= short
    return tiles[is_short], tiles[~is_short]


def _entries(batch: Batch, block_size: int) -> NDArray[np.int64]:
    return np.stack(
        [batch.cache_entries(group, block_size) for group in range(len(batch.block_tables))], dtype=np.int64
    )
