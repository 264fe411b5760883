"""The torch ops with Triton kernels swapped in, each once it has passed its check."""

import math
from functools import partial

import torch
from torch import Tensor

from ...batch import Batch
from ...model import (
    Activation,
    Attention,
    AttentionShape,
    Experts,
    ExpertWeights,
    Function,
    Rotary,
    RotaryShape,
    Weight,
    WeightMover,
)
from ..ops import TorchOps
from ..partial_attention import PartialAttention
from ..step import TorchStep
from .attention import TILE_WIDTH, TritonAttention, TritonPartial
from .kernels import rowwise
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

    def experts(self, weights: ExpertWeights, activation: Activation) -> Experts:
        self.graph_obstacle = "a mixture of experts is routed on the host"
        return super().experts(weights, activation)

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
            return partial(_rotate, self.weight(table), shape.head_size)

        portable = partial(super().rotary, table, shape)
        return self.check.rotary("Triton rotary", fused, portable, shape.widths, len(table))

    def gate(self, activation: Activation, width: int) -> Function:
        portable = partial(super().gate, activation, width)
        if activation == "gelu":
            return portable()
        fused = partial(_gate, activation=activation)
        return self.check.function(f"Triton gate with {activation}", lambda: fused, portable, 2 * width)


def _rotate(table: Tensor, head_size: int, queries: Tensor, keys: Tensor, step: TorchStep) -> tuple[Tensor, Tensor]:
    turned = queries.new_empty(queries.shape), keys.new_empty(keys.shape)
    rowwise.rotate[len(queries), math.ceil(queries.shape[1] / TILE_WIDTH)](
        *turned,
        queries,
        keys,
        table,
        step.positions,
        query_stride=queries.stride(0),
        key_stride=keys.stride(0),
        query_width=queries.shape[1],
        key_width=keys.shape[1],
        head_size=head_size,
        pairs=table.shape[1] // 2,
        tile_width=TILE_WIDTH,
    )
    return turned


def _gate(gate_up: Tensor, activation: Activation) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    rowwise.gate[rows, math.ceil(width / TILE_WIDTH)](
        output, gate_up, gate_up.stride(0), width, activation != "silu", TILE_WIDTH
    )
    return output
