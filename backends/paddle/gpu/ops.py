"""`Ops` from Paddle's fused operators."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import paddle
from paddle import Tensor
from paddle.incubate.nn import functional as incubate
from paddle.nn import functional

from ...checkpoint.quantized import Matrix, Quantized, parts_with_biases
from ...model import (
    AddNorm,
    Attention,
    AttentionShape,
    Experts,
    Function,
    Gating,
    QuantizedExperts,
    Rotary,
    RotaryShape,
    Router,
    Routing,
    Weight,
    WeightMover,
)
from ...runtime.selfcheck import SelfCheck
from ..device import Gpu
from ..ops import PaddleOps
from ..step import PaddleStep
from . import flash, paged, weight_only
from .attention import FusedAttention
from .kernel import Kernel


class GpuOps(PaddleOps):
    """Fuses attention, if `flash` is set."""

    block_size = paged.BLOCK_SIZE
    graph_obstacle: str | None = None  # why the model's steps cannot be captured, whatever its attention

    def __init__(self, gpu: Gpu, precision: str, *, flash: bool) -> None:
        super().__init__(gpu, precision)
        self._gpu = gpu
        self._flash = flash
        self._check = SelfCheck(self, self.weight, lambda tensor: tensor.astype("float32").numpy())

    def router(self, routing: Routing, bias: Weight | None = None, scales: Weight | None = None) -> Router:
        self.graph_obstacle = "the host chooses each expert's tokens"
        return super().router(routing, bias, scales)

    def weight_mover(self) -> WeightMover:
        self.graph_obstacle = "weights are streamed"
        return super().weight_mover()

    def attention(self, shape: AttentionShape) -> Attention:
        portable = super().attention

        def fused(kernels: Sequence[Kernel], shape: AttentionShape) -> Attention:
            return FusedAttention(shape, self.block_size, self._gpu, self.precision, kernels)

        def passes(kernel: Kernel) -> bool:
            checked = self._check.attention(kernel.name, partial(fused, [kernel]), portable, shape)
            return isinstance(checked, FusedAttention)

        if not (self._flash and flash.fits_flash(shape)):
            return portable(shape)
        decoding = paged.kernel(paged.longest_context(self._gpu.capability))
        kernels = [decoding] if paged.fits_paged(shape) and passes(decoding) else []
        if self._gpu.capability == (9, 0) and passes(flash.VERSION_3):
            return fused([*kernels, flash.VERSION_3], shape)
        return fused([*kernels, *filter(passes, flash.version_2(shape))], shape)


class FusedOps(GpuOps):
    """Fuses norms, rotation and gating as well. Their gains and angles are in the model's dtype.

    Keeps packed the integer weights that `weight_only_linear` takes.
    """

    int4_group_size = weight_only.GROUP_SIZES[0]

    def quantized_linear(self, matrix: Matrix, bias: Weight | None = None) -> Function:
        products = [self._linear_of_part(*pair) for pair in parts_with_biases(matrix, bias)]
        if len(products) == 1:
            return products[0]
        return lambda tensor: paddle.concat([product(tensor) for product in products], axis=1)

    def quantized_experts(self, weights: QuantizedExperts, activation: Gating) -> Experts:
        return self.packed_experts(weights, activation)

    def norm(self, weight: Weight, eps: float) -> Function:
        def fused() -> Function:
            gain = self.weight(weight)

            def normalise(tensor: Tensor) -> Tensor:
                runs = tensor.reshape([-1, len(weight)])
                return incubate.fused_rms_norm(runs, gain, None, eps, 1)[0].reshape(tensor.shape)

            return normalise

        return self._check.function("fused_rms_norm", fused, partial(super().norm, weight, eps), len(weight))

    def add_norm(self, weight: Weight, eps: float) -> AddNorm:
        def fused() -> AddNorm:
            gain = self.weight(weight)

            def add_and_normalise(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
                normalised, total, *_ = incubate.fused_rms_norm(right, gain, None, eps, 1, residual=left)
                return normalised, total

            return add_and_normalise

        portable = partial(super().add_norm, weight, eps)
        return self._check.add_norm("fused_rms_norm, with a residual,", fused, portable, len(weight))

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        portable = partial(super().rotary, table, shape)
        if table.shape[1] != shape.head_size:  # the operator turns whole heads
            return portable()
        fused = partial(self._fused_rotary, table, shape.head_size)
        return self._check.rotary("fused_rotary_position_embedding", fused, portable, shape.widths, len(table))

    def gate(self, activation: Gating, width: int) -> Function:
        portable = partial(super().gate, activation, width)
        if activation != "silu":
            return portable()
        module = functional if hasattr(functional, "swiglu") else incubate  # it moved in Paddle 3.3
        return self._check.function("swiglu", lambda: module.swiglu, portable, 2 * width)

    def _linear_of_part(self, part: Weight | Quantized, bias: Weight | None) -> Function:
        major, minor = self._gpu.capability
        architecture = 10 * major + minor
        if isinstance(part, Quantized) and weight_only.takes(part, architecture, self.precision):
            packed = partial(weight_only.product, self, architecture)
            if self._check.packed(f"weight_only_linear, with {part.bits}-bit weights,", packed, part, bias):
                return packed(part, bias)
        return self.linear(self.widen(part), bias)

    def _fused_rotary(self, table: Weight, head_size: int) -> Rotary:
        cos, sin = (self.weight(np.tile(half, 2).astype(np.float32)) for half in np.split(table, 2, axis=1))

        def look_up(step: PaddleStep) -> dict[str, Tensor]:
            size = [1, -1, 1, head_size]
            return {
                "cos": paddle.gather(cos, step.positions).reshape(size),
                "sin": paddle.gather(sin, step.positions).reshape(size),
            }

        def rotate(queries: Tensor, keys: Tensor, step: PaddleStep) -> tuple[Tensor, Tensor]:
            heads = (tensor.reshape([1, tensor.shape[0], -1, head_size]) for tensor in (queries, keys))
            angles = step.once(look_up, lambda: look_up(step))
            # Paddle's "neox style" turns neighbouring features, which is the opposite of what others mean by it.
            turned = incubate.fused_rotary_position_embedding(*heads, **angles, use_neox_rotary_style=False)
            return turned[0].reshape(queries.shape), turned[1].reshape(keys.shape)

        return rotate
