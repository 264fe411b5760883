"""Measures the largest step on a GPU, so that the KV cache can take the rest."""

import logging

from ..model import Decoder
from ..runtime.padding import WORKING_ELEMENTS
from ..runtime.profiling import filler_batch, prompt_spans, run_costliest
from ..runtime.runner import Runner
from .arrays import PaddleArrays
from .device import Gpu

logger = logging.getLogger(__name__)


class ProfilingRunner(Runner):
    def __init__(self, decoder: Decoder, max_tokens: int, max_logit_rows: int, gpu: Gpu, max_sequences: int) -> None:
        super().__init__(decoder, max_tokens, max_logit_rows)
        self._gpu, self._max_sequences = gpu, max_sequences

    def free_memory(self) -> int:
        ops = self.decoder.ops
        blocks = -(-self.max_tokens // ops.block_size)
        self.decoder.allocate(blocks)
        peak = self._gpu.peak_memory(lambda: self._run_largest_steps(blocks))
        logger.info("the largest step takes %.0f MiB", peak / 2**20)
        return max(ops.free_memory() - peak, 0)

    def _run_largest_steps(self, blocks: int) -> None:
        """Full-length contexts, first under prompt chunks and then under decoding."""
        model, length, sequences = self.decoder.architecture, self.decoder.length, self._max_sequences
        # Attention gathers a bounded number of keys at once, so further sequences would add only their indices.
        saturating = 2 * WORKING_ELEMENTS // (length * model.kv_heads * model.head_size) + 1
        steps = prompt_spans(self.max_tokens, length), [(length, 1)] * min(saturating, self.max_tokens)
        batches = (filler_batch(self.decoder, spans[:sequences], blocks) for spans in steps)
        run_costliest(self, PaddleArrays(), batches, sequences)
