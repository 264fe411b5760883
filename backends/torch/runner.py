"""Sizes the KV cache from the measured peak of the largest steps."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from ...sampling import Arrays, Sampler, SamplingParams, SlotBuffer
from ..batch import Batch
from ..model import Decoder
from ..stepping import Runner
from .arrays import TorchArrays
from .ops import TorchOps

_DECODE_CONTEXT = 4096  # enough for a full batch to fill the portable attention's working set, which is capped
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


class ProfiledRunner(Runner):
    """For any device whose torch module keeps memory statistics, as `torch.cuda` and `torch.npu` do."""

    def __init__(self, decoder: Decoder, max_tokens: int, max_logit_rows: int, arrays: Arrays | None = None) -> None:
        """`arrays` are the sampler's, if they are not `TorchArrays`."""
        super().__init__(decoder, max_tokens, max_logit_rows)
        assert isinstance(decoder.ops, TorchOps)
        self.ops, self.device = decoder.ops, decoder.ops.device
        self._arrays = arrays or TorchArrays(self.device)

    def free_memory(self) -> int:
        """Whatever a subclass's `allocate` holds beside the cache is held here too, and so is not counted as free."""
        module = torch.get_device_module(self.device)
        blocks = math.ceil(self.max_logit_rows / self.ops.block_size) + 1
        self.allocate(blocks)
        module.synchronize(self.device)
        module.reset_peak_memory_stats(self.device)
        at_rest = module.max_memory_allocated(self.device)
        self._run_largest_steps(blocks)
        module.synchronize(self.device)
        peak = module.max_memory_allocated(self.device) - at_rest
        module.empty_cache()
        free, _ = module.mem_get_info(self.device)
        return max(int(free + blocks * self.decoder.block_bytes - peak), 0)

    def _run_largest_steps(self, blocks: int) -> None:
        rows, length = self.max_logit_rows, self.decoder.length
        slots = SlotBuffer.allocate(rows, length)
        for slot in range(rows):
            slots.assign(slot, _COSTLIEST, [0])
        sampler = Sampler(self._arrays, slots)
        every_row = np.arange(rows, dtype=np.int32)
        for spans in self._largest_spans():
            hidden = self.decoder.forward(self.ops.prepare(self._batch(spans, blocks)))
            sampler.sample(self.logits(hidden, every_row), every_row, np.full(rows, length, np.int32))

    def _largest_spans(self) -> Iterator[list[tuple[int, int]]]:
        """As (context, new tokens): prompts at the end of the context, alone and then beside a full batch decoding."""
        length = self.decoder.length
        for decoding in (0, self.max_logit_rows):
            prompts = [(length, min(length, left)) for left in range(self.max_tokens - decoding, 0, -length)]
            yield [(min(length, _DECODE_CONTEXT), 1)] * decoding + prompts

    def _batch(self, spans: Sequence[tuple[int, int]], blocks: int) -> Batch:
        """The tables go round and round a few blocks: the results mean nothing, but take the same memory."""
        positions = np.concatenate([np.arange(end - count, end, dtype=np.int32) for end, count in spans])
        shape = (len(self.decoder.windows), len(spans), int(positions.max()) // self.ops.block_size + 1)
        nothing = np.zeros(0, np.int32)
        return Batch(
            slots=np.arange(len(spans), dtype=np.int32),
            starts=np.cumsum([0, *(count for _, count in spans)], dtype=np.int32),
            tokens=np.arange(len(positions), dtype=np.int32) % self.decoder.architecture.vocab_size,
            positions=positions,
            block_tables=np.arange(math.prod(shape), dtype=np.int32).reshape(shape) % blocks,
            draw_at=nothing,
            score_at=nothing,
            changed_slots=nothing,
        )
