"""Turns a checkpoint's tensors into the few shapes that `Ops` take."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from ..checkpoint import Weights
from .architecture import Architecture, Experts
from .ops import ExpertWeights, Function, Ops, Weight
from .rope import Rope


@dataclass(frozen=True)
class Parts:
    architecture: Architecture
    weights: Weights
    ops: Ops

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        model = self.architecture
        return model.heads * model.head_size, model.kv_heads * model.head_size, model.kv_heads * model.head_size

    def norm(self, name: str, size: int | None = None) -> Function:
        model = self.architecture
        weight = self.weights.read(f"{name}.weight", size or model.hidden_size).astype(np.float32)
        return self.ops.norm(weight + np.float32(model.norm_offset), model.norm_eps)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool = False) -> Function:
        weight = self.weights.read(f"{name}.weight", outputs, inputs)
        return self.ops.linear(weight, self.weights.read(f"{name}.bias", outputs) if bias else None)

    def qkv(self, prefix: str, rope: Rope) -> Function:
        model = self.architecture
        pieces = dict(zip(("q_proj", "k_proj", "v_proj"), self.qkv_widths, strict=True))
        order = rope_order(model, rope)
        weight = self._fused(prefix, "qkv_proj", pieces, "weight", model.hidden_size)[order]
        return self.ops.linear(
            weight, self._fused(prefix, "qkv_proj", pieces, "bias")[order] if model.qkv_bias else None
        )

    def gate_up(self, prefix: str) -> Function:
        model = self.architecture
        pieces = dict.fromkeys(("gate_proj", "up_proj"), model.intermediate_size)
        weight = self._fused(prefix, "gate_up_proj", pieces, "weight", model.hidden_size)
        return self.ops.linear(weight, self._fused(prefix, "gate_up_proj", pieces, "bias") if model.mlp_bias else None)

    def experts(self, prefix: str, experts: Experts) -> Iterator[ExpertWeights]:
        hidden, inner = self.architecture.hidden_size, experts.intermediate_size
        pieces = dict.fromkeys(("gate_proj", "up_proj"), inner)
        for index in range(experts.count):
            yield ExpertWeights(
                self._fused(f"{prefix}.{index}", "gate_up_proj", pieces, "weight", hidden),
                self.weights.read(f"{prefix}.{index}.down_proj.weight", hidden, inner),
            )

    def _fused(self, prefix: str, whole: str, pieces: Mapping[str, int], kind: str, *inputs: int) -> Weight:
        """Projections of one input as one tensor, whether or not they were stored so."""
        if f"{prefix}.{whole}.{kind}" in self.weights:
            return self.weights.read(f"{prefix}.{whole}.{kind}", sum(pieces.values()), *inputs)
        tensors = [self.weights.read(f"{prefix}.{piece}.{kind}", size, *inputs) for piece, size in pieces.items()]
        mixed = len({tensor.dtype for tensor in tensors}) > 1
        return np.concatenate([tensor.astype(np.float32) for tensor in tensors] if mixed else tensors)


def rope_order(model: Architecture, rope: Rope) -> Weight | slice:
    """The order of the fused query, key and value outputs, with any interleaved pairs moved half a head apart.

    Queries and keys move alike, so their products do not change.
    """
    if not model.interleaved_rope:
        return slice(None)
    order = np.arange((model.heads + 2 * model.kv_heads) * model.head_size).reshape(-1, model.head_size)
    turned = order[: model.heads + model.kv_heads, : 2 * len(rope.frequencies)]
    turned[:] = np.concatenate([turned[:, 0::2], turned[:, 1::2]], axis=1)
    return order.ravel()
