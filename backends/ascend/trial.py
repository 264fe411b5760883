"""Attention's trial at load. The answers come from the host, since portable attention has not met an NPU either."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch, Ints
from ..model import Attention, AttentionShape
from ..runtime.synthetic import Chunks, trial_batch, trial_shape
from ..torch.ops import TorchOps
from .masks import MASK_SIDE

_COMPARED = 24  # of a sequence's queries in a step, the last


class AttentionTrial:
    """Fresh prompts, a mixed batch and decoding, in part from a copied block and past the end of the fixed masks."""

    def __init__(self, ops: TorchOps, shape: AttentionShape) -> None:
        self.shape = trial_shape(shape)
        self._ops = ops
        self._widths = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]

    def outputs(self, create: Callable[[AttentionShape], Attention]) -> list[Tensor]:
        ops, attention = self._ops, create(self.shape)
        batches = self._batches()
        spare = max(int(batch.block_tables.max()) for batch in batches) + 1
        attention.allocate(spare + 1)
        outputs = []
        for index, batch in enumerate(batches):
            if index == 2:  # one sequence goes on in a copy of its first block
                attention.copy_blocks(batch.block_tables[0, 0, :1].copy(), np.array([spare], np.int32))
                batch.block_tables[0, 0, 0] = spare
            queries, keys, values = ops.split(self._inputs(index, batch).to(ops.device), self._widths)
            outputs.append(ops.select(attention(queries, keys, values, ops.prepare(batch)), _compared_rows(batch)))
        return outputs

    def expected(self) -> list[Tensor]:
        shape = self.shape
        cached: dict[int, Tensor] = {}  # each sequence's keys and values
        outputs = []
        for index, batch in enumerate(self._batches()):
            rows = []
            for sequence, inputs in enumerate(self._inputs(index, batch).float().split(np.diff(batch.starts).tolist())):
                new = inputs[:, self._widths[0] :]
                cached[sequence] = torch.cat([cached.get(sequence, new[:0]), new])
                keys, values = cached[sequence].unflatten(1, (2, shape.kv_heads, -1)).unbind(1)
                values = keys[..., -shape.value_size :] if shape.value_size else values
                queries = inputs[-_COMPARED:, : self._widths[0]].unflatten(1, (shape.kv_heads, -1, shape.head_size))
                positions = torch.arange(len(keys))
                hidden = ~shape.sees(positions[-len(queries) :, None], positions)
                scores = torch.einsum("qhgd,khd->hgqk", queries, keys) * shape.scale
                if shape.soft_cap:
                    scores = (scores / shape.soft_cap).tanh() * shape.soft_cap
                if shape.offset_biases:
                    columns = shape.bias_columns(positions[-len(queries) :, None], positions)
                    scores += torch.tensor(shape.offset_biases)[:, columns].view(scores.shape)
                scores = scores.masked_fill(hidden, -torch.inf)
                sinks = torch.tensor(shape.sink_logits or [-torch.inf] * shape.heads).view(shape.kv_heads, -1, 1, 1)
                weights = (scores - scores.logsumexp(-1, keepdim=True).logaddexp(sinks)).exp()
                rows.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1))
            outputs.append(torch.cat(rows))
        return outputs

    def _batches(self) -> list[Batch]:
        long = MASK_SIDE + 7
        steps: list[Chunks] = [[(0, 5), (0, long)], [(5, 1), (long, 21), (0, 3)], [(6, 1), (long + 21, 1), (3, 1)]]
        if not self.shape.causal:
            steps = [[(0, 5), (0, 135), (0, 1)]]
        return [trial_batch(chunks, self._ops.block_size) for chunks in steps]

    def _inputs(self, index: int, batch: Batch) -> Tensor:
        generator = torch.Generator().manual_seed(index)
        return torch.randn(len(batch.tokens), sum(self._widths), generator=generator).to(self._ops.dtype)


def _compared_rows(batch: Batch) -> Ints:
    rows = np.arange(len(batch.tokens), dtype=np.int32)
    return rows[rows >= batch.starts[1:][batch.token_sequences] - _COMPARED]
