"""Attention on A2 and A3: one fused call covers prompts, chunks and decoding together."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch, Ints
from ..model import AttentionShape
from ..torch.attention import PortableAttention
from ..torch.step import TorchStep
from .capture import GraphStep
from .masks import Masks
from .step import AscendStep
from .vendor import Npu

CAUSAL, _BAND = 3, 4  # sparse modes; both align the last query with the last key
_MOST_SEQUENCES = 4096
_LARGEST_ENCODER_HEAD = 768
_MOST_ENCODER_SEQUENCES = 1024


class Call(NamedTuple):
    rows: slice
    block_table: Tensor
    query_ends: list[int]  # cumulative
    key_counts: list[int]  # per sequence


class InferAttention(PortableAttention):
    """The cache has the portable layout, so it is allocated and copied in the same way."""

    name = "npu_fused_infer_attention_score with npu_scatter_pa_kv_cache"
    operator = "npu_fused_infer_attention_score"

    def __init__(self, shape: AttentionShape, block_size: int, dtype: torch.dtype, npu: Npu, masks: Masks) -> None:
        super().__init__(shape, block_size, npu.device, dtype)
        self._api, self._masks = npu.api, masks
        # `pre_tokens` counts the keys before a query's own.
        self._sparsity = (
            {"sparse_mode": CAUSAL}
            if shape.window is None
            else {"sparse_mode": _BAND, "pre_tokens": shape.window - 1, "next_tokens": 0}
        )

    @staticmethod
    def lacks(shape: AttentionShape) -> str | None:
        """Which head sizes work depends on the CANN release, so within these bounds the check at load decides."""
        if shape.sink_tokens:
            return "sink tokens"
        if shape.extras:
            return shape.extras[0]
        if shape.head_size % 16 or shape.head_size > 256:
            return f"a head size of {shape.head_size}"
        return "more than 64 query heads to a KV head" if shape.heads > 64 * shape.kv_heads else None

    def takes_one_call(self, batch: Batch) -> bool:
        """Whether a graph, which has one call for each layer, can take the batch."""
        return bool((-(-self._key_counts(batch) // self.block_size)).sum() <= len(self.keys))

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        assert isinstance(step, AscendStep)
        slots = step.entries(self.shape.group, self.block_size)
        self._api.npu_scatter_pa_kv_cache(
            keys.contiguous(), values.contiguous(), self.keys, self.values, slots, cache_mode="Norm"
        )

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        if isinstance(step, GraphStep):
            return self._attend_in_graph(queries, step)
        outputs: list[Tensor] = []
        for call in step.once(("calls", self._planned), lambda: list(self._calls(step))):
            tensors, named = self._tensors([part[call.rows].contiguous() for part in self._query_parts(queries)])
            outputs.append(getattr(self._api, self.operator)(*tensors, **named, **self._options(call))[0])
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _attend_in_graph(self, queries: Tensor, step: GraphStep) -> Tensor:
        """The lengths are lists, which a graph freezes. So each replay makes the call again, on the same tensors."""
        shape, parts = self._planned, self._query_parts(queries)
        table = step.derive(("table", shape), self._table)
        # The layers take turns with these, since each one's output is used before the next one attends.
        sizes = (parts[0].shape, (1,), *(part.shape for part in parts))
        output, unused, *inputs = step.keep(("buffers", shape), lambda: [queries.new_zeros(size) for size in sizes])
        tensors, named = self._tensors(inputs)

        def options(step: TorchStep) -> dict[str, Any]:
            def make() -> dict[str, Any]:
                ends, counts = step.batch.starts[1:].tolist(), self._key_counts(step.batch).tolist()
                return self._options(Call(slice(None), table, ends, counts))

            return step.once(("options", shape), make) | named

        operator, needs = (getattr(self._api, name) for name in (self.operator, f"_{self.operator}_get_max_workspace"))
        workspace = step.keep(("workspace", shape), lambda: step.workspace(needs(*tensors, **options(step))))
        for buffer, part in zip(inputs, parts, strict=True):
            buffer.copy_(part)
        step.updatable(lambda step: operator.out(*tensors, **options(step), workspace=workspace, out=[output, unused]))
        return output

    def _query_parts(self, queries: Tensor) -> Sequence[Tensor]:
        """As the operator takes them. Its result has the shape of the first."""
        return (queries,)

    def _tensors(self, query_parts: Sequence[Tensor]) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        """This layer's own arguments: by place, and by name."""
        return (query_parts[0], self.keys.flatten(2), self.values.flatten(2)), {}

    def _options(self, call: Call) -> dict[str, Any]:
        return {
            "input_layout": "TND",
            "atten_mask": self._masks.flags,
            "block_table": call.block_table,
            "block_size": self.block_size,
            "actual_seq_lengths": call.query_ends,
            "actual_seq_lengths_kv": call.key_counts,
            "num_heads": self.shape.heads,
            "num_key_value_heads": self.shape.kv_heads,
            "scale": self.shape.scale,
            **self._sparsity,
        }

    def _calls(self, step: TorchStep) -> Iterator[Call]:
        batch = step.batch
        tables, lengths = self._table(batch), self._key_counts(batch)
        counts = -(-lengths // self.block_size)
        for first, end in runs_that_fit(counts, len(self.keys)):
            starts = batch.starts[first : end + 1]
            yield Call(
                rows=slice(int(starts[0]), int(starts[-1])),
                block_table=step.upload(np.ascontiguousarray(tables[first:end, : counts[first:end].max()])),
                query_ends=(starts[1:] - starts[0]).tolist(),
                key_counts=lengths[first:end].tolist(),
            )

    def _table(self, batch: Batch) -> Ints:
        tables: Ints = batch.block_tables[self.shape.group]
        if self.shape.window is None:
            return tables
        columns = np.minimum(self._blocks_behind(batch)[:, None] + np.arange(tables.shape[1]), tables.shape[1] - 1)
        return np.take_along_axis(tables, columns, axis=1)

    def _key_counts(self, batch: Batch) -> Ints:
        return batch.context_lengths - self._blocks_behind(batch) * np.int32(self.block_size)

    def _blocks_behind(self, batch: Batch) -> Ints:
        """Blocks behind the window have been freed. The band is measured from the end, so they can be cut off."""
        firsts = batch.positions[batch.starts[:-1]]
        if self.shape.window is None:
            return np.zeros_like(firsts)
        return np.asarray(np.maximum(firsts - self.shape.window + 1, 0) // self.block_size, np.int32)


class EncoderAttention(PortableAttention):
    """Bidirectional. Each sequence comes whole in one step, so nothing is cached."""

    name = "npu_fusion_attention"

    def __init__(self, shape: AttentionShape, block_size: int, dtype: torch.dtype, npu: Npu, masks: Masks) -> None:
        super().__init__(shape, block_size, npu.device, dtype)
        self._api = npu.api

    @staticmethod
    def lacks(shape: AttentionShape) -> str | None:
        if shape.extras:
            return shape.extras[0]
        return f"a head size of {shape.head_size}" if shape.head_size > _LARGEST_ENCODER_HEAD else None

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: TorchStep) -> Tensor:
        assert keys is not None
        assert values is not None
        shape = self.shape
        tensors = [tensor.unflatten(1, (-1, shape.head_size)).contiguous() for tensor in (queries, keys, values)]
        outputs: list[Tensor] = []
        for first in range(0, len(step.batch.slots), _MOST_ENCODER_SEQUENCES):
            starts = step.batch.starts[first : first + _MOST_ENCODER_SEQUENCES + 1]
            rows, ends = slice(int(starts[0]), int(starts[-1])), (starts[1:] - starts[0]).tolist()
            options = {"scale": shape.scale, "actual_seq_qlen": ends, "actual_seq_kvlen": ends}
            parts = (tensor[rows] for tensor in tensors)
            outputs.append(self._api.npu_fusion_attention(*parts, shape.heads, "TND", **options)[0])
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs)).flatten(1)


def runs_that_fit(block_counts: Ints, cache_blocks: int) -> Iterator[tuple[int, int]]:
    """A call may list no more blocks than the cache has. Only sequences that share a prefix can exceed that."""
    first = 0
    while first < len(block_counts):
        fitting = np.searchsorted(block_counts[first : first + _MOST_SEQUENCES].cumsum(), cache_blocks, side="right")
        yield first, (first := first + max(int(fitting), 1))
