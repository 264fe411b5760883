"""Measures a step's memory with batches that the fused operators accept."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from ..batch import Batch
from ..model import Transformer
from ..runtime.profiling import prompt_chunks
from ..runtime.synthetic import Chunks
from ..torch.runner import AcceleratorRunner
from .vendor import Npu

_CONTEXT = 4096  # fused attention works in tiles, so a longer context takes it no more memory


class AscendRunner(AcceleratorRunner):
    def __init__(self, model: Transformer, max_tokens: int, max_logit_rows: int, npu: Npu) -> None:
        super().__init__(model, max_tokens, max_logit_rows)
        self._npu = npu

    @property
    def device_module(self) -> Any:
        return self._npu.api.npu

    def largest_steps(self) -> tuple[int, Iterable[Batch]]:
        """Shorter contexts, which really fit: no entry may be written twice in a step, or a table outgrow the cache."""
        context = min(self.model.length, max(self.max_tokens, _CONTEXT))
        width = math.ceil(context / self.ops.block_size)

        def batch(chunks: Chunks) -> Batch:
            # Each context's worth of tokens shares one run of blocks, in which no two have the same position.
            starts = np.cumsum([0, *(count for _, count in chunks[:-1])])
            return self.filler_batch(chunks, starts[:, None] // context * width + np.arange(width))

        decoding = [(context - 1 - row % context, 1) for row in range(self.max_logit_rows)]
        blocks = math.ceil(self.max_tokens / context) * width
        return blocks, map(batch, (prompt_chunks(self.max_tokens, context), decoding))
