"""Context parallelism on A2 and A3, from the fused operator's log-sum-exp."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..model import AttentionShape
from ..runtime.context_share import ContextShare
from ..torch.attention import NO_KEYS
from ..torch.partial_attention import PortablePartial, merge
from ..torch.step import TorchStep
from .attention_a2 import CAUSAL, InferAttention, runs_that_fit
from .masks import Masks
from .vendor import Npu

_UNMASKED = 0  # a sparse mode


class _Call(NamedTuple):
    rows: slice
    block_table: Tensor
    query_ends: list[int]  # cumulative
    key_counts: list[int]  # per sequence; at least 1
    keyless: Tensor  # [tokens, 1, 1]: whether the count is really 0


class InferPartial(PortablePartial):
    """The operator's masks assume consecutive keys, and a rank's are not.

    So the cache is read without a mask, and only as far as all of a sequence's queries see it. Where sequences bring
    several tokens, a second call covers those, which every rank has whole: each takes its own query heads.
    """

    name = "npu_fused_infer_attention_score with softmax_lse_flag"
    takes_new_keys_whole = True

    def __init__(
        self, shape: AttentionShape, share: ContextShare, block_size: int, dtype: torch.dtype, npu: Npu, masks: Masks
    ) -> None:
        super().__init__(shape, share, block_size, npu.device, dtype)
        self._api = npu.api
        self._masks = masks
        heads = shape.heads // share.ranks
        self._own_heads = slice(share.rank * heads, (share.rank + 1) * heads)

    @staticmethod
    def lacks(shape: AttentionShape) -> str | None:
        if shape.is_shared:  # it takes the step's keys as they come, and a layer that only reads has none
            return "a cache that layers share"
        return "a sliding window" if shape.window else InferAttention.lacks(shape)

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: TorchStep) -> Tensor:
        assert keys is not None
        assert values is not None
        queries, keys, values = (tensor.unflatten(1, (-1, self.shape.head_size)) for tensor in (queries, keys, values))
        self.store_kv(keys, values, step)
        parts = []
        for call in step.once(("partial calls", self.shape, self.share), lambda: list(self._calls(step))):
            part = self._attend_to_cache(queries[call.rows], call)
            if not _only_decodes(step):
                self._add_new_tokens(part, queries[call.rows], keys[call.rows], values[call.rows], call)
            parts.append(part)
        return torch.cat(parts)

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        def upload() -> tuple[Tensor, Tensor]:
            rows, slots = self.held(step)
            return step.upload(rows), step.upload(slots.astype(np.int32))

        rows, slots = step.once(("held slots", self.shape.group, self.share), upload)
        if len(rows):
            self._api.npu_scatter_pa_kv_cache(
                keys[rows].contiguous(), values[rows].contiguous(), self.keys, self.values, slots, cache_mode="Norm"
            )

    def _attend_to_cache(self, queries: Tensor, call: _Call) -> Tensor:
        part = self._attend(
            queries,
            self.keys.flatten(2),
            self.values.flatten(2),
            atten_mask=None,
            sparse_mode=_UNMASKED,
            block_table=call.block_table,
            block_size=self.block_size,
            actual_seq_lengths=call.query_ends,
            actual_seq_lengths_kv=call.key_counts,
        ).masked_fill(call.keyless, 0)
        part[..., -1:] += call.keyless * NO_KEYS
        return part

    def _add_new_tokens(self, part: Tensor, queries: Tensor, keys: Tensor, values: Tensor, call: _Call) -> None:
        own = self._own_heads
        new = self._attend(
            queries[:, own],
            keys.contiguous(),
            values.contiguous(),
            atten_mask=self._masks.flags,
            sparse_mode=CAUSAL,
            actual_seq_lengths=call.query_ends,
            actual_seq_lengths_kv=call.query_ends,
        )
        both = torch.stack([part[:, own], new])
        part[:, own] = torch.cat([merge(both).view(*new.shape[:2], -1), both[..., -1:].logsumexp(0)], dim=-1)

    def _attend(self, queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
        mixed, log_sum = self._api.npu_fused_infer_attention_score(
            queries.contiguous(),
            keys,
            values,
            input_layout="TND",
            num_heads=queries.shape[1],
            num_key_value_heads=self.shape.kv_heads,
            scale=self.shape.scale,
            softmax_lse_flag=True,
            **options,
        )
        return torch.cat([mixed.float(), log_sum], dim=-1)

    def _calls(self, step: TorchStep) -> Iterator[_Call]:
        batch = step.batch
        held = self.share.count_before(
            batch.context_lengths if _only_decodes(step) else batch.positions[batch.starts[:-1]]
        )
        lengths = np.maximum(held, 1)  # the vendor does not document a length of 0
        counts = -(-lengths // self.block_size)
        for first, end in runs_that_fit(counts, len(self.keys)):
            starts = batch.starts[first : end + 1]
            rows = slice(int(starts[0]), int(starts[-1]))
            table = batch.block_tables[self.shape.group, first:end, : counts[first:end].max()]
            yield _Call(
                rows=rows,
                block_table=step.upload(np.ascontiguousarray(table)),
                query_ends=(starts[1:] - starts[0]).tolist(),
                key_counts=lengths[first:end].tolist(),
                keyless=step.upload(held[batch.token_sequences[rows], None, None] == 0),
            )


def _only_decodes(step: TorchStep) -> bool:
    return len(step.batch.tokens) == len(step.batch.slots)
