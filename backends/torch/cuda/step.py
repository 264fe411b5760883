"""What the kernels need to know about a step: made from a batch, or held in fixed buffers for a graph."""

from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...batch import Batch
from ...runtime.memo import StepMemo
from ..arrays import upload
from ..step import TorchStep

NO_ENTRY = -1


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

    def tiles(self, short: int, long: int) -> Tiles:
        """The arguments are the most tokens that a tile of each kind holds."""
        return self.once(("tiles", short, long), lambda: self._cut(short, long))

    def _cut(self, short: int, long: int) -> Tiles:
        starts, owners = self.batch.starts, self.batch.token_sequences
        firsts = np.flatnonzero((np.arange(len(owners)) - starts[owners]) % long == 0)
        tiles = np.stack([owners[firsts], firsts, np.diff(firsts, append=len(owners))], axis=1).astype(np.int32)
        is_short = tiles[:, 2] <= short
        both, count = self.upload(np.concatenate([tiles[is_short], tiles[~is_short]])), int(is_short.sum())
        return Tiles(both[:count], both[count:])


class DecodeBuffers:
    """The inputs of every graph, at addresses that never change. Row i is sequence i's one token."""

    def __init__(self, rows: int, groups: int, length: int, block_size: int, device: torch.device) -> None:
        self.device = device
        self._block_size = block_size
        self.per_token = torch.zeros((2 + groups, rows), dtype=torch.int64, device=device)
        self.tokens, self.positions, self.entries = self.per_token[0], self.per_token[1], self.per_token[2:]
        self.entries.fill_(NO_ENTRY)
        self.tables = torch.zeros((groups, rows, -(-length // block_size)), dtype=torch.int32, device=device)
        self.tiles = upload(np.array([(row, row, 1) for row in range(rows)], np.int32), device)

    def fill(self, batch: Batch) -> None:
        """Rows past the batch are padding. Each reads one entry of whichever block it last named, and writes none."""
        _, count, width = batch.block_tables.shape
        per_token = np.zeros(self.per_token.shape, np.int64)
        per_token[:, :count] = np.vstack([batch.tokens, batch.positions, _entries(batch, self._block_size)])
        per_token[2:, count:] = NO_ENTRY
        self.per_token.copy_(upload(per_token, self.device))
        if batch.device_tokens is not None:
            self.tokens[:count].copy_(batch.device_tokens)
        width = min(width, self.tables.shape[2])
        self.tables[:, :count, :width].copy_(upload(batch.block_tables[:, :, :width], self.device))


class StaticStep(KernelStep):
    """It has no batch and refuses uploads, so an op that a graph would freeze with stale values fails at capture."""

    def __init__(self, buffers: DecodeBuffers, rows: int) -> None:
        StepMemo.__init__(self)
        self.device = buffers.device
        self.tokens, self.positions = buffers.tokens[:rows], buffers.positions[:rows]
        self.entries, self.tables = buffers.entries[:, :rows], buffers.tables
        self._tiles = Tiles(buffers.tiles[:rows], buffers.tiles[:0])

    def tiles(self, short: int, long: int) -> Tiles:
        return self._tiles

    def upload(self, array: NDArray[Any]) -> NoReturn:
        raise RuntimeError("a graph can read only its static buffers")


def _entries(batch: Batch, block_size: int) -> NDArray[np.int64]:
    return np.stack(
        [batch.cache_entries(group, block_size) for group in range(len(batch.block_tables))], dtype=np.int64
    )
