"""Sizes the KV cache from the measured peak of the largest steps."""

import math
from collections.abc import Iterator

import torch

from ...sampling import Arrays
from ..batch import Batch
from ..model import Decoder
from ..runtime.profiling import Spans, filler_batch, prompt_spans, run_costliest
from ..runtime.runner import Runner
from .arrays import TorchArrays
from .ops import TorchOps

_DECODE_CONTEXT = 4096  # enough for a full batch to fill the portable attention's working set, which is capped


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
        batches = (self._batch(spans, blocks) for spans in self._largest_spans())
        run_costliest(self, self._arrays, batches, self.max_logit_rows)

    def _largest_spans(self) -> Iterator[Spans]:
        """Prompts at the end of the context, alone and then beside a full batch decoding."""
        length = self.decoder.length
        for decoding in (0, self.max_logit_rows):
            yield [(min(length, _DECODE_CONTEXT), 1)] * decoding + prompt_spans(self.max_tokens - decoding, length)

    def _batch(self, spans: Spans, blocks: int) -> Batch:
        return filler_batch(self.decoder, spans, blocks)
