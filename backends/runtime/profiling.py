"""Sizes the KV cache by running the largest steps, on a device that can report its peak memory."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from ...sampling import Arrays, Sampler, SamplingParams, SlotBuffer
from ..batch import Batch
from ..model import Transformer
from .padding import WORKING_ELEMENTS
from .runner import Runner
from .synthetic import Chunks, synthetic_batch

logger = logging.getLogger(__name__)

DECODE_CONTEXT = 4096  # enough for a full batch to fill the portable attention's working set, which is capped
_COSTLIEST = SamplingParams(
    temperature=0.7,
    top_k=2,
    top_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    frequency_penalty=0.1,
    presence_penalty=0.1,
    seed=0,
    logprobs=1,
    temp_scaled_logprobs=True,
    top_p_normalized_logprobs=True,
)


class ProfiledRunner(Runner, ABC):
    def __init__(self, model: Transformer, max_tokens: int, max_logit_rows: int, arrays: Arrays) -> None:
        super().__init__(model, max_tokens, max_logit_rows)
        self._arrays = arrays

    @abstractmethod
    def peak_memory(self, work: Callable[[], None]) -> int:
        """Runs `work`, and gives the most bytes that it took at once."""

    @abstractmethod
    def device_memory(self) -> int:
        """Bytes free on the device, once the framework has given back what it does not use."""

    def free_memory(self) -> int:
        """What the largest steps leave. Whatever a subclass's `allocate` holds beside the cache is not counted."""
        blocks, batches = self.largest_steps()
        self.allocate([blocks] * len(self.model.block_bytes))
        peak = self.peak_memory(lambda: self._run(_within_states(batch, blocks) for batch in batches))
        logger.info("the largest step takes %.0f MiB", peak / 2**20)
        return max(self.device_memory() + blocks * sum(self.model.block_bytes) - peak, 0)

    def largest_steps(self) -> tuple[int, Iterable[Batch]]:
        """The batches that take the most memory, and the few blocks that their tables go round and round."""
        length = self.model.length
        rows = self.max_logit_rows
        decoding = [(min(length, DECODE_CONTEXT) - 1, 1)] * rows
        steps = [prompt_chunks(self.max_tokens, length), decoding + prompt_chunks(self.max_tokens - rows, length)]
        if length > DECODE_CONTEXT and self.model.attentions:
            # A few full contexts fill the working set, where a small batch of short ones cannot.
            narrowest = min(shape.kv_heads * shape.head_size for shape, _ in self.model.attentions)
            steps.append([(length - 1, 1)] * min(2 * WORKING_ELEMENTS // (length * narrowest) + 1, rows))
        blocks = math.ceil(rows / self.model.ops.block_size) + 1
        return blocks, (self._wound_round(chunks, blocks) for chunks in steps)

    def filler_batch(self, chunks: Chunks, tables: np.ndarray) -> Batch:
        tokens = np.arange(sum(count for _, count in chunks)) % self.model.architecture.vocab_size
        return synthetic_batch(chunks, tables, len(self.model.windows), tokens)

    def _wound_round(self, chunks: Chunks, blocks: int) -> Batch:
        width = math.ceil(max(first + count for first, count in chunks) / self.model.ops.block_size)
        return self.filler_batch(chunks, np.arange(len(chunks) * width).reshape(-1, width) % blocks)

    def _run(self, batches: Iterable[Batch]) -> None:
        """Runs each batch op by op, and then draws the most rows with every rule on."""
        length = self.model.length
        rows = np.arange(self.max_logit_rows, dtype=np.int32)
        slots = SlotBuffer.allocate(len(rows), length)
        for slot in range(len(rows)):
            slots.assign(slot, _COSTLIEST, [0])
        sampler = Sampler(self._arrays, slots)
        for batch in batches:
            hidden = Runner.forward(self, batch)
            outputs = self.head(hidden, rows % len(batch.tokens))
            if self.model.architecture.gives_logits:
                sampler.sample(outputs, rows, np.full_like(rows, length))


def _within_states(batch: Batch, states: int) -> Batch:
    """States are large, so the sequences of a step that only measures go round and round a few."""
    return replace(batch, state_sources=batch.state_sources % states, state_targets=batch.state_targets % states)


def prompt_chunks(tokens: int, context: int) -> list[tuple[int, int]]:
    """As few chunks as hold `tokens`, each at the end of the context."""
    counts = (min(context, left) for left in range(tokens, 0, -context))
    return [(context - count, count) for count in counts]
