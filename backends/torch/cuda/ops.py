"""The torch ops with Triton kernels swapped in, each once it has passed its check."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ...batch import Batch
from ...model import (
    Activation,
    AddNorm,
    Attend,
    Attention,
    AttentionShape,
    Experts,
    ExpertWeights,
    Function,
    Rotary,
    RotaryShape,
    Router,
    Routing,
    Weight,
    WeightMover,
)
from ...runtime.synthetic import TRIAL_SEQUENCES, trial_batch
from ..ops import TorchOps
from ..partial_attention import PartialAttention
from ..step import TorchStep
from . import experts, rowwise
from .attention import TritonAttention, TritonPartial
from .experts import TritonExperts
from .rowwise import TritonRotary
from .step import KernelStep


class TritonOps(TorchOps):
    def __init__(self, device: torch.device, precision: str, processors: int) -> None:
        super().__init__(device, precision)
        self._processors = processors
        self.graph_obstacle: str | None = None  # why a model built from these ops cannot be captured

    def prepare(self, batch: Batch) -> KernelStep:
        return KernelStep(batch, self.device, self.block_size)

    def weight_mover(self) -> WeightMover:
        self.graph_obstacle = "weights are streamed"
        return super().weight_mover()

    def router(self, routing: Routing) -> Router:
        def trial(router: Router) -> list[Tensor]:
            logits = self.check.random(7, routing.experts)
            choices = router(logits)
            return [choices.shares, self.take_columns(logits, choices.experts)]  # equal logits may come in any order

        fused: Router = partial(experts.route, routing)
        portable = super().router(routing)
        return fused if self.check.agree("Triton router", routing, lambda: fused, lambda: portable, trial) else portable

    def experts(self, weights: ExpertWeights, activation: Activation) -> Experts:
        def fused(weights: ExpertWeights) -> Experts:
            return TritonExperts(self.weight(weights.gate_up), self.weight(weights.down), weights.held, activation)

        portable = partial(super().experts, activation=activation)
        name = f"Triton experts with {activation}"
        made = self.check.experts(name, fused, portable, weights, experts.trial_tokens(self.dtype))
        if not isinstance(made, TritonExperts):
            self.graph_obstacle = "the portable experts are grouped on the host"
        return made

    def attention(self, shape: AttentionShape) -> Attention:
        def fused(shape: AttentionShape) -> Attention:
            return TritonAttention(shape, self.block_size, self.device, self.dtype, self._processors)

        portable = super().attention
        made = self.check.attention("Triton attention", fused, portable, shape) if shape.causal else portable(shape)
        if not isinstance(made, TritonAttention):
            self.graph_obstacle = "the portable attention is planned on the host"
        return made

    def partial_attention(self, shape: AttentionShape) -> PartialAttention:
        share = self.context_share
        size = self.block_size // share.ranks
        fused = partial(
            TritonPartial, block_size=size, device=self.device, dtype=self.dtype, processors=self._processors
        )
        if self.partial_agrees("Triton attention over a share of the context", fused, shape):
            return fused(shape, share)
        self.graph_obstacle = "the portable attention is planned on the host"
        return super().partial_attention(shape)

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        def fused() -> Rotary:
            return TritonRotary(self.weight(table), shape.head_size)

        portable = partial(super().rotary, table, shape)
        return self.check.rotary("Triton rotary", fused, portable, shape.widths, len(table))

    def rotary_attention(self, rotary: Rotary, attention: Attention) -> Attend:
        if not (
            isinstance(rotary, TritonRotary)
            and isinstance(attention, TritonAttention)
            and self._stores_as_it_turns(rotary, attention.shape)
        ):
            return super().rotary_attention(rotary, attention)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, step: TorchStep) -> Tensor:
            turned = attention.rotate_and_store(rotary, queries, keys, values, step)
            return attention.attend(turned.unflatten(1, (-1, rotary.head_size)), step).flatten(1)

        return attend

    def add_norm(self, weight: Weight, eps: float) -> AddNorm:
        def fused() -> AddNorm:
            return partial(rowwise.add_norm, self.weight(weight), eps)

        return self.check.add_norm("Triton add and norm", fused, partial(super().add_norm, weight, eps), len(weight))

    def gate(self, activation: Activation, width: int) -> Function:
        fused, portable = partial(rowwise.gate, activation=activation), partial(super().gate, activation, width)
        return self.check.function(f"Triton gate with {activation}", lambda: fused, portable, 2 * width)

    def _stores_as_it_turns(self, rotary: TritonRotary, shape: AttentionShape) -> bool:
        """Checks `rotate_and_store` against the two kernels that it joins, which have passed their own checks."""
        widths = tuple(heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
        last = min(len(rotary.table), self.block_size) - 1

        def trial(fused: bool) -> list[Tensor]:
            attention = TritonAttention(replace(shape, group=0), self.block_size, self.device, self.dtype, 1)
            attention.allocate(TRIAL_SEQUENCES + 1)
            caches = [cache.zero_().flatten(2) for cache in (attention.keys, attention.values)]
            step = self.prepare(trial_batch([(last, 1), (last // 2, 1)], self.block_size))
            queries, keys, values = self.split(self.check.random(2, sum(widths)), widths)
            if fused:
                return [attention.rotate_and_store(rotary, queries, keys, values, step), *caches]
            queries, keys = rotary(queries, keys, step)
            attention.store_kv(keys, values, step)
            return [queries, *caches]

        case = (widths, shape.head_size, rotary.table.shape[1])
        return self.check.agree("Triton rotary with the cache write", case, lambda: True, lambda: False, trial)
