"""Attention on A2 and A3: one fused call covers prompts, chunks and decoding together."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batch import Ints
from ..model import AttentionShape
from ..torch.attention import PortableAttention
from ..torch.step import TorchStep
from .masks import Masks
from .vendor import Npu

_CAUSAL, _BAND = 3, 4  # sparse modes; both align the last query with the last key
_MOST_SEQUENCES = 4096


class _Call(NamedTuple):
    rows: slice
    block_table: Tensor
    query_ends: list[int]  # cumulative
    key_counts: list[int]  # per sequence


class InferAttention(PortableAttention):
    """The cache has the portable layout, so it is allocated and copied in the same way."""

    name = "npu_fused_infer_attention_score with npu_scatter_pa_kv_cache"

    def __init__(self, shape: AttentionShape, block_size: int, dtype: torch.dtype, npu: Npu, masks: Masks) -> None:
        super().__init__(shape, block_size, npu.device, dtype)
        self._api, self._masks = npu.api, masks
        # `pre_tokens` counts the keys before a query's own.
        self._sparsity = (
            {"sparse_mode": _CAUSAL}
            if shape.window is None
            else {"sparse_mode": _BAND, "pre_tokens": shape.window - 1, "next_tokens": 0}
        )

    @staticmethod
    def lacks(shape: AttentionShape) -> str | None:
        """Which head sizes work depends on the CANN release, so within these bounds the check at load decides."""
        if not shape.causal or shape.sink_tokens:
            return "sink tokens" if shape.causal else "bidirectional attention"
        if shape.head_size % 16 or shape.head_size > 256:
            return f"a head size of {shape.head_size}"
        return "more than 64 query heads to a KV head" if shape.heads > 64 * shape.kv_heads else None

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        group = self.shape.group
        slots = step.once(("slots", group), lambda: step.upload(step.batch.cache_entries(group, self.block_size)))
        self._api.npu_scatter_pa_kv_cache(
            keys.contiguous(), values.contiguous(), self.keys, self.values, slots, cache_mode="Norm"
        )

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        outputs: list[Tensor] = [
            self._api.npu_fused_infer_attention_score(
                queries[call.rows].contiguous(),
                self.keys.flatten(2),
                self.values.flatten(2),
                input_layout="TND",
                atten_mask=self._masks.flags,
                block_table=call.block_table,
                block_size=self.block_size,
                actual_seq_lengths=call.query_ends,
                actual_seq_lengths_kv=call.key_counts,
                num_heads=self.shape.heads,
                num_key_value_heads=self.shape.kv_heads,
                scale=self.shape.scale,
                **self._sparsity,
            )[0]
            for call in step.once(("calls", self.shape), lambda: list(self._calls(step)))
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _calls(self, step: TorchStep) -> Iterator[_Call]:
        batch, size = step.batch, self.block_size
        tables, lengths = batch.block_tables[self.shape.group], batch.context_lengths
        if self.shape.window is not None:
            # Blocks behind the window have been freed. The band is measured from the end, so they can be cut off.
            behind = np.maximum(batch.positions[batch.starts[:-1]] - self.shape.window + 1, 0) // size
            columns = np.minimum(behind[:, None] + np.arange(tables.shape[1]), tables.shape[1] - 1)
            tables, lengths = np.take_along_axis(tables, columns, axis=1), lengths - behind * size
        counts = -(-lengths // size)
        for first, end in _runs(counts, len(self.keys)):
            starts = batch.starts[first : end + 1]
            yield _Call(
                rows=slice(int(starts[0]), int(starts[-1])),
                block_table=step.upload(np.ascontiguousarray(tables[first:end, : counts[first:end].max()])),
                query_ends=(starts[1:] - starts[0]).tolist(),
                key_counts=lengths[first:end].tolist(),
            )


def _runs(block_counts: Ints, cache_blocks: int) -> Iterator[tuple[int, int]]:
    """A call may list no more blocks than the cache has. Only sequences that share a prefix can exceed that."""
    first = 0
    while first < len(block_counts):
        fitting = np.searchsorted(block_counts[first : first + _MOST_SEQUENCES].cumsum(), cache_blocks, side="right")
        yield first, (first := first + max(int(fitting), 1))
