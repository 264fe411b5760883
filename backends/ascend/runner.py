"""Measures a step's memory with batches that the fused operators accept, and replays decoding steps as graphs."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from ..batch import Batch
from ..model import Transformer
from ..runtime.graphs import checked_graphs
from ..runtime.profiling import prompt_chunks
from ..runtime.synthetic import Chunks
from ..torch.runner import AcceleratorRunner
from .graphs import DecodeGraphs
from .vendor import Npu

logger = logging.getLogger(__name__)

_CONTEXT = 4096  # fused attention works in tiles, so a longer context takes it no more memory


class AscendRunner(AcceleratorRunner):
    def __init__(self, model: Transformer, max_tokens: int, max_logit_rows: int, npu: Npu) -> None:
        super().__init__(model, max_tokens, max_logit_rows)
        self._npu = npu
        self._step_bytes: int | None = None  # once it has been measured

    @property
    def device_module(self) -> Any:
        return self._npu.api.npu

    def peak_memory(self, work: Callable[[], None]) -> int:
        """With the operators' workspace. It has an allocator of its own, and shows only in what emptying that frees."""
        self.device_module.empty_cache()
        peak = super().peak_memory(work)
        unheld = self._unheld_memory()
        self.device_module.empty_cache()
        self._step_bytes = peak + max(self._unheld_memory() - unheld, 0)
        return self._step_bytes

    def device_memory(self) -> int:
        return self._npu.free_memory()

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

    def _unheld_memory(self) -> int:
        """What is free, or held by the allocator of tensors."""
        module = self.device_module
        return int(module.mem_get_info(self.device)[0] + module.memory_reserved(self.device))


class GraphRunner(AscendRunner):
    """Captures once, for the final cache. The graphs' memory comes out of what `cache_share` leaves."""

    graphs: DecodeGraphs | None = None

    def free_memory(self) -> int:
        self._step_bytes = None
        return max(super().free_memory() - sum(self.model.block_bytes), 0)  # less the graphs' spare block

    def allocate(self, blocks: Sequence[int]) -> None:
        self.graphs = None
        if self._step_bytes is None:  # this cache is only for measuring
            super().allocate(blocks)
            return
        super().allocate([count + 1 for count in blocks])
        self.graphs = checked_graphs(
            "decode graphs", lambda: DecodeGraphs(self.model, self._npu, self.max_logit_rows, blocks), self._problem
        )
        self._npu.require_alive("the capture of graphs", "graphs=false")
        self.device_module.empty_cache()
        if self.graphs:
            logger.info("decoding is replayed as graphs, for up to %d sequences", self.graphs.sizes[-1])

    def forward(self, batch: Batch) -> Any:
        hidden = self.graphs.replay(batch) if self.graphs else None
        return super().forward(batch) if hidden is None else hidden

    def _problem(self, graphs: DecodeGraphs) -> str | None:
        if self.device_memory() < (self._step_bytes or 0):
            return "they leave too little memory for the largest step; lower cache_share or --kv-cache-tokens"
        return graphs.mismatch(super().forward)
