"""The sampler on Triton kernels: two launches a step, one more for penalties, and one more for grammars."""

from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from ....sampling import Draws
from ....sampling.stages import Picked, Stages
from ...runtime.sampler_check import passes_check
from ..arrays import TorchArrays
from .kernels import draw, logit_rules

_BLOCK = 1024


def checked_arrays(device: torch.device, vocab_size: int) -> TorchArrays:
    """The fused sampler if it draws what NumPy draws. Otherwise the portable one, with a warning."""
    arrays = TritonArrays(device)
    if passes_check(arrays, vocab_size, "the Triton sampler", "the portable one runs"):
        return arrays
    return TorchArrays(device)


class TritonArrays(TorchArrays, Stages):
    def mask(self, logits: Tensor, rows: NDArray[Any], bits: NDArray[np.int32]) -> None:
        vocab_size = logits.shape[1]
        logit_rules.mask_logits[len(rows), triton.cdiv(vocab_size, _BLOCK)](
            logits, _row_stride(logits), self.upload(rows.astype(np.int64)), self.upload(bits), vocab_size, _BLOCK
        )

    def penalize(self, logits: Tensor, draws: Draws) -> None:
        host = draws.host
        slots = draws.slots
        needs_scratch = (host.repetition_penalty[slots] != 1) | (host.presence_penalty[slots] != 0)
        too_short = draws.output_lengths < host.min_tokens[slots]
        if not (needs_scratch | too_short | (host.bias_count[slots] > 0) | (host.frequency_penalty[slots] != 0)).any():
            return
        scratch = logits.new_empty(len(logits), int(draws.lengths.max(where=needs_scratch, initial=1)))
        device = draws.device
        logit_rules.penalize[(len(logits),)](
            logits,
            _row_stride(logits),
            self.upload(np.column_stack([slots, draws.lengths]).astype(np.int64)),
            scratch,
            scratch.shape[1],
            device.token_ids,
            device.token_ids.shape[1],
            device.prompt_length,
            device.min_tokens,
            device.stop_count,
            device.stop_ids,
            device.bias_count,
            device.bias_ids,
            device.bias_values,
            device.repetition_penalty,
            device.frequency_penalty,
            device.presence_penalty,
            max_stops=device.stop_ids.shape[1],
            max_biases=device.bias_ids.shape[1],
            block=_BLOCK,
            num_warps=8,
        )

    def pick(self, logits: Tensor, draws: Draws) -> Picked:
        rows, vocab_size = logits.shape
        tiles = triton.cdiv(vocab_size, draw.TILE.value * draw.GROUP.value)
        device = draws.device
        table = self.upload(np.column_stack([draws.slots, draws.lengths, draws.noise_keys()]))
        group_maxima = logits.new_empty(rows, tiles * draw.TILE.value)
        tile_summaries = logits.new_empty(rows, tiles, 4)
        draw.summarize[rows, tiles](
            logits, _row_stride(logits), table, device.temperature, group_maxima, tile_summaries, vocab_size
        )
        picked = Picked(table.new_empty(rows, 1), logits.new_empty(1, 2 * rows))
        draw.choose[(rows,)](
            logits,
            _row_stride(logits),
            table,
            group_maxima,
            tile_summaries,
            torch.empty_like(group_maxima, dtype=torch.int32),
            picked.tokens,
            picked.summary,
            device.token_ids,
            device.token_ids.shape[1],
            device.temperature,
            device.min_p,
            device.top_k,
            device.top_p,
            vocab_size,
            tiles,
            triton.next_power_of_2(tiles),
            num_warps=16,
        )
        return picked


def _row_stride(logits: Tensor) -> int:
    assert logits.stride(1) == 1, "the kernels read each row as one run of memory"
    return logits.stride(0)
