"""Measures a step's memory with batches that the fused operators accept."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...sampling import Arrays
from ..batch import Batch
from ..model import Decoder
from ..torch.runner import ProfiledRunner
from .vendor import Npu

_CONTEXT = 4096  # fused attention works in tiles, so a longer context takes it no more memory


class AscendRunner(ProfiledRunner):
    """The base class winds a long context round a few blocks. Here no slot may be written twice in a step, and no
    sequence may have more blocks than the cache, so the contexts are shorter and really fit."""

    def __init__(self, decoder: Decoder, max_tokens: int, max_logit_rows: int, arrays: Arrays, npu: Npu) -> None:
        super().__init__(decoder, max_tokens, max_logit_rows, arrays)
        self._npu = npu
        self._context = min(decoder.length, max(max_tokens, _CONTEXT))
        self._table_width = math.ceil(self._context / self.ops.block_size)

    def free_memory(self) -> int:
        runtime = self._npu.api.npu
        blocks = math.ceil(self.max_tokens / self._context) * self._table_width
        self.allocate(blocks)
        runtime.reset_peak_memory_stats(self.device)
        at_rest = runtime.max_memory_allocated(self.device)
        self._run_largest_steps(blocks)
        runtime.synchronize(self.device)
        peak: int = runtime.max_memory_allocated(self.device) - at_rest
        return max(self.ops.free_memory() + blocks * self.decoder.block_bytes - peak, 0)

    def _largest_spans(self) -> Iterator[list[tuple[int, int]]]:
        context = self._context
        yield [(context, min(context, left)) for left in range(self.max_tokens, 0, -context)]
        yield [(context - row % context, 1) for row in range(self.max_logit_rows)]

    def _batch(self, spans: Sequence[tuple[int, int]], blocks: int) -> Batch:
        """Each context's worth of tokens shares one run of blocks, in which no two have the same position."""
        batch = super()._batch(spans, blocks)
        tables = (batch.starts[:-1, None] // self._context) * self._table_width + np.arange(self._table_width)
        return replace(batch, block_tables=np.tile(tables.astype(np.int32), (len(batch.block_tables), 1, 1)))
