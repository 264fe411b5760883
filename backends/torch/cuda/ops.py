"""The torch ops with Triton kernels swapped in, each once it has passed its check."""

from functools import partial

import torch
from torch import Tensor

from ...batch import Batch
from ...checkpoint.quantized import Quantized
from ...model import (
    AddNorm,
    Attend,
    Attention,
    AttentionShape,
    ClampedSwiglu,
    Experts,
    ExpertWeights,
    Function,
    Gating,
    Movable,
    QuantizedExperts,
    Rotary,
    RotaryShape,
    Router,
    Routing,
    Weight,
    WeightMover,
)
from ...model.recurrence import Recurrence, RecurrenceSpec
from ...runtime.recurrence_check import recurrence_agrees
from ..moving import off_device
from ..ops import TorchOps
from ..packed import Product
from ..partial_attention import PartialAttention
from ..recurrence import TorchFramework
from ..step import TorchStep
from . import checks, experts, rowwise
from .attention import TritonAttention, TritonPartial
from .experts import TritonExperts
from .packing import Packing
from .recurrence import triton_recurrence
from .rowwise import TritonRotary
from .step import KernelStep


class TritonOps(TorchOps):
    def __init__(self, device: torch.device, precision: str, processors: int) -> None:
        super().__init__(device, precision)
        self._processors = processors
        self.packing = Packing(processors)
        self.graph_obstacle: str | None = None  # why a model built from these ops cannot be captured

    def prepare(self, batch: Batch) -> KernelStep:
        return KernelStep(batch, self.device, self.block_size)

    def weight_mover(self) -> WeightMover:
        self.graph_obstacle = "weights are streamed"
        return super().weight_mover()

    @property
    def coarsest_precision(self) -> str:
        return self.quantization or ("int8" if self.packing.rounds_to_fp8 else super().coarsest_precision)

    @property
    def may_pack(self) -> bool:
        return self.packed_weights is not False

    def pack(self, matrix: Quantized, bias: Weight | None) -> Product | None:
        return (self.packing.linear(self, matrix, bias) if self.may_pack else None) or super().pack(matrix, bias)

    def movable_experts(self, weights: QuantizedExperts, activation: Gating) -> Movable | None:
        packed = self.packing.experts(self, weights, activation) if self.may_pack else None
        return off_device(packed) if packed else None

    def router(self, routing: Routing, bias: Weight | None = None, scales: Weight | None = None) -> Router:
        vectors = [None if each is None else self.constant(each) for each in (bias, scales)]
        fused = partial(experts.route, routing, bias=vectors[0], scales=vectors[1])
        portable = super().router(routing, bias, scales)
        return fused if checks.router_agrees(self, fused, portable, routing) else portable

    def experts(self, weights: ExpertWeights, activation: Gating) -> Experts:
        def fused(weights: ExpertWeights) -> Experts:
            gate_up, down, *biases = map(self.weight, (weights.gate_up, weights.down, *weights.biases))
            return TritonExperts(gate_up, down, weights.held, activation, biases)

        portable = partial(super().experts, activation=activation)
        name = f"Triton experts with {activation}"
        made = self.check.experts(name, fused, portable, weights, experts.trial_tokens(self.dtype))
        if not isinstance(made, TritonExperts):
            self.graph_obstacle = "the portable experts are grouped on the host"
        return made

    def quantized_experts(self, weights: QuantizedExperts, activation: Gating) -> Experts:
        if self.may_pack and (packed := self.packing.experts(self, weights, activation)):
            return packed
        if self.packed_weights:
            self.graph_obstacle = "the portable experts are grouped on the host"
        return super().quantized_experts(weights, activation)

    def attention(self, shape: AttentionShape) -> Attention:
        def fused(shape: AttentionShape) -> TritonAttention:
            return TritonAttention(shape, self.block_size, self.device, self.dtype, self._processors)

        shape, portable = self.cached(shape), super().attention
        made = self.check.attention("Triton attention", fused, portable, shape) if shape.causal else portable(shape)
        if isinstance(made, TritonAttention) and checks.long_context_agrees(self, fused, shape):
            return made
        self.graph_obstacle = "the portable attention is planned on the host"
        return portable(shape)

    def partial_attention(self, shape: AttentionShape) -> PartialAttention:
        shape, share = self.cached(shape), self.context_share
        size = self.block_size // share.ranks
        fused = partial(
            TritonPartial, block_size=size, device=self.device, dtype=self.dtype, processors=self._processors
        )
        if self.partial_agrees("Triton attention over a share of the context", fused, shape):
            return fused(shape, share)
        self.graph_obstacle = "the portable attention is planned on the host"
        return super().partial_attention(shape)

    def recurrence(self, spec: RecurrenceSpec) -> Recurrence:
        fused = partial(triton_recurrence, framework=TorchFramework(self.device, self.dtype))
        if recurrence_agrees(self, self.check, f"Triton {type(spec).__name__}", fused, super().recurrence, spec):
            return fused(spec)
        self.graph_obstacle = "the portable recurrences are planned on the host"
        return super().recurrence(spec)

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        def fused() -> Rotary:
            return TritonRotary(self.weight(table), shape.head_size)

        portable = partial(super().rotary, table, shape)
        return self.check.rotary("Triton rotary", fused, portable, shape.widths, len(table))

    def rotary_attention(self, rotary: Rotary, attention: Attention) -> Attend:
        if not (
            isinstance(rotary, TritonRotary)
            and isinstance(attention, TritonAttention)
            and not attention.shape.value_size
            and checks.cache_write_agrees(self, rotary, attention.shape)
        ):
            return super().rotary_attention(rotary, attention)

        def attend(queries: Tensor, keys: Tensor, values: Tensor, step: TorchStep) -> Tensor:
            turned = attention.rotate_and_store(rotary, queries, keys, values, step)
            return attention.attend_as_asked(turned.unflatten(1, (-1, rotary.head_size)), step).flatten(1)

        return attend

    def add_norm(self, weight: Weight, eps: float) -> AddNorm:
        def fused() -> AddNorm:
            return partial(rowwise.add_norm, self.weight(weight), eps)

        return self.check.add_norm("Triton add and norm", fused, partial(super().add_norm, weight, eps), len(weight))

    def gate(self, activation: Gating, width: int) -> Function:
        if activation == "squared_relu" or isinstance(activation, ClampedSwiglu):
            return super().gate(activation, width)
        fused, portable = partial(rowwise.gate, activation=activation), partial(super().gate, activation, width)
        return self.check.function(f"Triton gate with {activation}", lambda: fused, portable, 2 * width)
