"""Learned sinks and latent attention on A2 and A3, through the operators of `InferAttention`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..model import AttentionShape
from ..torch.step import TorchStep
from .attention_a2 import Call, InferAttention
from .step import AscendStep

_V2_NAMES = {
    "actual_seq_lengths": "actual_seq_qlen",
    "actual_seq_lengths_kv": "actual_seq_kvlen",
    "num_heads": "num_query_heads",
    "scale": "softmax_scale",
}
_LARGEST_HEAD_WITH_SINKS = 128
_ROPE, _LATENT, _MOST_LATENT_HEADS = 64, 512, 128


class InferWithSinks(InferAttention):
    """Only the operator's second version takes learned sinks, and only in bfloat16."""

    name = "npu_fused_infer_attention_score_v2 with learnable_sink"
    operator = "npu_fused_infer_attention_score_v2"

    @staticmethod
    def lacks(shape: AttentionShape) -> str | None:
        if shape.head_size > _LARGEST_HEAD_WITH_SINKS:
            return f"learned sinks with a head size of {shape.head_size}"
        return InferAttention.lacks(replace(shape, sink_logits=()))

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        assert self.sink_logits is not None
        self._sinks = self.sink_logits.to(torch.bfloat16)

    def _tensors(self, query_parts: Sequence[Tensor]) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        return super()._tensors(query_parts)[0], {"learnable_sink": self._sinks}

    def _options(self, call: Call) -> dict[str, Any]:
        return {_V2_NAMES.get(name, name): value for name, value in super()._options(call).items()}


class InferLatent(InferAttention):
    """The operator wants a key in two caches. So `keys` holds only its rope part, and `values` the latent."""

    name = "npu_fused_infer_attention_score with query_rope, and npu_scatter_nd_update_"

    @staticmethod
    def lacks(shape: AttentionShape) -> str | None:
        if (shape.kv_heads, shape.head_size, shape.value_size) != (1, _ROPE + _LATENT, _LATENT):
            return f"latent attention other than of {_LATENT} + {_ROPE} features"
        if shape.heads > _MOST_LATENT_HEADS:
            return f"latent attention with {shape.heads} heads"
        return InferAttention.lacks(replace(shape, heads=1, head_size=_ROPE, value_size=None))

    @property
    def caches(self) -> tuple[Tensor, ...]:
        return self.keys, self.values

    def allocate(self, blocks: int) -> None:
        self.keys = self.values = torch.empty(0)
        self.keys, self.values = (
            torch.zeros((blocks, self.block_size, 1, size), dtype=self.dtype, device=self.device)
            for size in (_ROPE, _LATENT)
        )

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        assert isinstance(step, AscendStep)
        entries = step.entries(self.shape.group, self.block_size)[:, None]
        for cache, rows in zip(self.caches, (keys[..., :_ROPE], keys[..., _ROPE:]), strict=True):
            self._api.npu_scatter_nd_update_(cache.flatten(0, 1), entries, rows.contiguous())

    def attend(self, queries: Tensor, step: TorchStep) -> Tensor:
        if spare := self._padded_heads - self.shape.heads:
            queries = functional.pad(queries, (0, 0, 0, spare))
        return super().attend(queries, step)[:, : self.shape.heads]

    @cached_property
    def _padded_heads(self) -> int:
        """The operator takes only a power of two."""
        return 1 << (self.shape.heads - 1).bit_length()

    def _query_parts(self, queries: Tensor) -> Sequence[Tensor]:
        return queries[..., _ROPE:], queries[..., :_ROPE]

    def _tensors(self, query_parts: Sequence[Tensor]) -> tuple[Sequence[Tensor], dict[str, Tensor]]:
        latents = self.values.flatten(2)
        return (query_parts[0], latents, latents), {"query_rope": query_parts[1], "key_rope": self.keys.flatten(2)}

    def _options(self, call: Call) -> dict[str, Any]:
        return super()._options(call) | {"num_heads": self._padded_heads}
