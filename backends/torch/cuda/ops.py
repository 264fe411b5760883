"""The torch ops with Triton kernels swapped in, each once it has passed its check."""

import math
from functools import partial

import torch
from torch import Tensor

from ...batch import Batch
from ...model import Attention, AttentionShape, Function, Rotary, Weight
from ...model.architecture import Activation, Architecture
from ..ops import TorchOps
from ..step import TorchStep
from .attention import SPAN, TritonAttention
from .kernels import rowwise
from .step import KernelStep


class TritonOps(TorchOps):
    def __init__(self, device: torch.device, precision: str, model: Architecture, processors: int) -> None:
        super().__init__(device, precision)
        self._processors = processors
        self._rotary_widths = (model.heads * model.head_size, model.kv_heads * model.head_size)
        self._gates = {model.activation: self._checked_gate(model.activation, 2 * model.intermediate_size)}

    def prepare(self, batch: Batch) -> KernelStep:
        return KernelStep(batch, self.device, self.block_size)

    def attention(self, shape: AttentionShape) -> Attention:
        def fused(shape: AttentionShape) -> Attention:
            return TritonAttention(shape, self.block_size, self.device, self.dtype, self._processors)

        portable = super().attention
        return self.check.attention("Triton attention", fused, portable, shape) if shape.causal else portable(shape)

    def rotary(self, table: Weight, head_size: int) -> Rotary:
        def fused() -> Rotary:
            return partial(_rotate, self.weight(table), head_size)

        portable = partial(super().rotary, table, head_size)
        return self.check.rotary("Triton rotary", fused, portable, self._rotary_widths, len(table))

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if activation not in self._gates:  # such as a Medusa head's
            return super().gate(gate_up, activation)
        gated: Tensor = self._gates[activation](gate_up)
        return gated

    def _checked_gate(self, activation: Activation, width: int) -> Function:
        fused, portable = partial(_gate, activation=activation), partial(super().gate, activation=activation)
        return self.check.function("Triton gate", lambda: fused, lambda: portable, width)


def _rotate(table: Tensor, head_size: int, queries: Tensor, keys: Tensor, step: TorchStep) -> tuple[Tensor, Tensor]:
    turned = queries.new_empty(queries.shape), keys.new_empty(keys.shape)
    rowwise.rotate[len(queries), math.ceil(queries.shape[1] / SPAN)](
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
        span=SPAN,
    )
    return turned


def _gate(gate_up: Tensor, activation: Activation) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    rowwise.gate[rows, math.ceil(width / SPAN)](output, gate_up, gate_up.stride(0), width, activation != "silu", SPAN)
    return output
