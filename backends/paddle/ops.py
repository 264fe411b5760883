"""`Ops` from stock Paddle operators."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import paddle
from paddle import Tensor
from paddle.nn import functional

from ..batch import Batch, Ints
from ..model import (
    Attention,
    AttentionShape,
    Embedding,
    ExpertWeights,
    Function,
    LookupKey,
    Mixture,
    Ops,
    Rotary,
    Weight,
    WeightMover,
)
from ..model.architecture import Activation, Experts
from ..runtime.padding import Index
from ..runtime.selfcheck import SelfCheck
from .arrays import upload
from .attention import PagedAttention, joined
from .device import Device
from .flash import FlashAttention, Span, fits_flash
from .step import PaddleStep


class PaddleOps(Ops):
    """Norms, rotation and routing work in float32, whatever the model's dtype."""

    block_size = 16

    def __init__(
        self, device: Device, precision: str, *, flash: bool = False, cache_share: float | None = None
    ) -> None:
        self.precision, self.cache_share = precision, cache_share or device.cache_share
        self._device, self._flash = device, flash
        self._check = SelfCheck(self, self.weight, lambda tensor: self.to_float(tensor).numpy())

    def weight(self, weight: Weight) -> Tensor:
        """On the device, in the model's dtype."""
        if weight.dtype.name == "bfloat16":
            weight = weight.view(np.uint16)  # which is how Paddle spells it in NumPy
        return upload(weight).astype(self.precision)

    def free_memory(self) -> int:
        return self._device.free_memory()

    def prepare(self, batch: Batch) -> PaddleStep:
        return PaddleStep(batch)

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return _Embedding(self.weight(weight), scale)

    def lookup(self, table: Weight, by: LookupKey) -> Callable[[PaddleStep], Tensor]:
        def keys(batch: Batch) -> Tensor:
            return upload((batch.positions if by == "positions" else batch.token_adapters).astype(np.int64))

        rows = self.weight(table)
        return lambda step: paddle.gather(rows, step.once(by, lambda: keys(step.batch)))

    def weight_mover(self) -> WeightMover:
        return _Mover(self)

    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        product = _product(self.weight(weight))
        if bias is None:
            return product
        offset = self.weight(bias)
        return lambda tensor: product(tensor) + offset

    def norm(self, weight: Weight, eps: float) -> Function:
        gain = upload(weight.astype(np.float32))

        def normalise(tensor: Tensor) -> Tensor:
            runs = self.to_float(tensor).reshape([-1, len(weight)])
            inverse = paddle.rsqrt(paddle.mean(runs * runs, axis=1, keepdim=True) + eps)
            return (runs * inverse * gain).astype(self.precision).reshape(tensor.shape)

        return normalise

    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function:
        scale, offset = self.norm(weight, eps), self.weight(bias)
        return lambda tensor: scale(self.to_float(tensor) - self.to_float(tensor).mean(axis=1, keepdim=True)) + offset

    def rotary(self, table: Weight, head_size: int) -> Rotary:
        angles, pairs = upload(table.astype(np.float32)), table.shape[1] // 2
        widths = [width for width in (pairs, pairs, head_size - 2 * pairs) if width]

        def look_up(batch: Batch) -> list[Tensor]:
            return list(paddle.split(self.select(angles, batch.positions).unsqueeze(1), 2, axis=2))

        def turn(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            first, second, *rest = paddle.split(self.to_float(tensor).reshape([len(cos), -1, head_size]), widths, 2)
            turned = paddle.concat([first * cos - second * sin, second * cos + first * sin, *rest], axis=2)
            return turned.astype(self.precision).flatten(1)

        def rotate(queries: Tensor, keys: Tensor, step: PaddleStep) -> tuple[Tensor, Tensor]:
            cos, sin = step.once(look_up, lambda: look_up(step.batch))
            return turn(queries, cos, sin), turn(keys, cos, sin)

        return rotate

    def attention(self, shape: AttentionShape) -> Attention:
        def portable(shape: AttentionShape) -> Attention:
            return PagedAttention(shape, self.block_size, self._device, self.precision)

        def flash(spans: Sequence[Span], shape: AttentionShape) -> Attention:
            return FlashAttention(shape, self.block_size, self._device, self.precision, spans)

        def passes(span: Span) -> bool:
            name = f"flash_attn_unpadded, for {span.value},"
            return isinstance(self._check.attention(name, partial(flash, [span]), portable, shape), FlashAttention)

        if not (self._flash and fits_flash(shape)):
            return portable(shape)
        # An encoder's sequences come whole, and its trial has no single token to check decoding on.
        spans = [span for span in (Span if shape.causal else [Span.START]) if passes(span)]
        return flash(spans, shape) if spans else portable(shape)

    def mixture(self, experts: Experts, weights: Iterable[ExpertWeights], activation: Activation) -> Mixture:
        mlps = [(self.linear(expert.gate_up), self.linear(expert.down)) for expert in weights]

        def mix(hidden: Tensor, router_logits: Tensor) -> Tensor:
            shares, chosen = paddle.topk(functional.softmax(self.to_float(router_logits)), experts.per_token, axis=1)
            if experts.normalise:
                shares = shares / paddle.sum(shares, axis=1, keepdim=True)
            choices = chosen.numpy().ravel()  # the host must know how many rows each expert takes
            by_expert = np.argsort(choices, kind="stable")
            used, counts = np.unique(choices, return_counts=True)
            inputs = paddle.split(self.select(hidden, by_expert // experts.per_token), counts.tolist())
            outputs = []
            for expert, rows in zip(used, inputs, strict=True):
                gate_up, down = mlps[expert]
                outputs.append(down(self.gate(gate_up(rows), activation)))
            by_token = self.to_float(self.select(joined(outputs), np.argsort(by_expert))).reshape([*shares.shape, -1])
            return paddle.sum(by_token * shares.unsqueeze(2), axis=1).astype(self.precision)

        return mix

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = paddle.split(gate_up, 2, axis=1)
        return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate=True)) * up

    def gelu(self, tensor: Tensor) -> Tensor:
        return functional.gelu(tensor)

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return left * right

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return list(paddle.split(tensor, list(widths), axis=1))

    def select(self, tensor: Tensor, rows: Ints | Index) -> Tensor:
        return paddle.gather(tensor, upload(rows.astype(np.int64)))

    def to_float(self, tensor: Tensor) -> Tensor:
        return tensor.astype("float32")


def _product(matrix: Tensor) -> Function:
    return lambda tensor: paddle.matmul(tensor, matrix, transpose_y=True)


@dataclass(frozen=True)
class _Embedding:
    table: Tensor
    scale: float

    def __call__(self, step: PaddleStep) -> Tensor:
        rows = paddle.gather(self.table, upload(step.batch.tokens.astype(np.int64)))
        return rows if self.scale == 1 else rows * self.scale

    def as_head(self) -> Function:
        return _product(self.table)


@dataclass(frozen=True)
class _Mover:
    """Copies are queued on the computing stream: the host does not wait for them, but the arithmetic does."""

    ops: PaddleOps

    def pin(self, weight: Weight) -> tuple[Tensor, bool]:
        converted = self.ops.weight(weight)
        return (converted.pin_memory(), True) if converted.place.is_gpu_place() else (converted, False)

    def fetch(self, pinned: Sequence[tuple[Tensor, bool]]) -> Callable[[], Sequence[Tensor]]:
        copies = [tensor.cuda(blocking=False) if for_gpu else tensor.clone() for tensor, for_gpu in pinned]
        return lambda: copies

    def linear(self, tensor: Tensor, *parts: Tensor) -> Tensor:
        product = _product(parts[0])(tensor)
        return product + parts[1] if len(parts) > 1 else product
