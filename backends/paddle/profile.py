"""Measures the largest step on a GPU, so that the KV cache can take the rest."""

import logging
from collections.abc import Sequence

import numpy as np

from ...sampling import Sampler, SamplingParams, SlotBuffer
from ..batch import Batch
from ..model import Decoder
from ..model.padding import WORKING_ELEMENTS
from ..stepping import Runner
from .arrays import PaddleArrays
from .device import Gpu

logger = logging.getLogger(__name__)

_COSTLIEST = SamplingParams(temperature=0.5, top_p=0.5, repetition_penalty=2, seed=0, logprobs=1)


class ProfilingRunner(Runner):
    def __init__(self, decoder: Decoder, max_tokens: int, max_logit_rows: int, gpu: Gpu, max_sequences: int) -> None:
        super().__init__(decoder, max_tokens, max_logit_rows)
        self._gpu, self._max_sequences = gpu, max_sequences

    def free_memory(self) -> int:
        ops = self.decoder.ops
        self.decoder.allocate(-(-self.max_tokens // ops.block_size))
        peak = self._gpu.peak_memory(self._run_largest_steps)
        logger.info("the largest step takes %.0f MiB", peak / 2**20)
        return max(ops.free_memory() - peak, 0)

    def _run_largest_steps(self) -> None:
        """Full-length contexts, first under prompt chunks and then under decoding, with the sampler's buffers held."""
        model, length = self.decoder.architecture, self.decoder.length
        slots = SlotBuffer.allocate(self._max_sequences, length)
        for slot in range(self._max_sequences):
            slots.assign(slot, _COSTLIEST, [0])
        sampler, rows = Sampler(PaddleArrays(), slots), np.arange(self.max_logit_rows, dtype=np.int32)

        whole, rest = divmod(self.max_tokens, length)
        chunks = [length] * whole + [rest] * (rest > 0)
        # Attention gathers a bounded number of keys at once, so further sequences would add only their indices.
        saturating = 2 * WORKING_ELEMENTS // (length * model.kv_heads * model.head_size) + 1
        for counts in (chunks[: self._max_sequences], [1] * min(saturating, self._max_sequences, self.max_tokens)):
            logits = self.logits(self.forward(self._batch(counts)), rows % sum(counts))
            sampler.sample(logits, rows % self._max_sequences, np.full(len(rows), length))

    def _batch(self, counts: Sequence[int]) -> Batch:
        """Sequences that end at the longest context. They share a few blocks, since only the sizes matter."""
        length, block_size = self.decoder.length, self.decoder.ops.block_size
        table = np.arange(-(-length // block_size), dtype=np.int32) % -(-self.max_tokens // block_size)
        nothing = np.zeros(0, np.int32)
        return Batch(
            slots=np.arange(len(counts), dtype=np.int32),
            starts=np.cumsum([0, *counts], dtype=np.int32),
            tokens=np.arange(sum(counts), dtype=np.int32) % self.decoder.architecture.vocab_size,
            positions=np.concatenate([np.arange(length - count, length, dtype=np.int32) for count in counts]),
            block_tables=np.tile(table, (len(self.decoder.windows), len(counts), 1)),
            draw_at=nothing,
            score_at=nothing,
            changed_slots=nothing,
        )
