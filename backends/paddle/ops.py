"""`Ops` from stock Paddle operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from ...sampling import Arrays
from ..batch import Batch, Ints
from ..model import (
    Activation,
    Attention,
    AttentionShape,
    EagerOps,
    Embedding,
    Function,
    LookupKey,
    Rotary,
    RotaryShape,
    Weight,
    WeightMover,
)
from ..model.recurrence import Recurrence, RecurrenceSpec
from ..runtime.padding import Index
from ..runtime.recurrence import portable_recurrence
from .arrays import PaddleArrays, upload
from .attention import PagedAttention, joined
from .device import Device
from .recurrence import PaddleFramework
from .step import PaddleStep


class PaddleOps(EagerOps):
    """Norms, rotation and routing work in float32, whatever the model's dtype."""

    block_size = 16

    def __init__(self, device: Device, precision: str) -> None:
        self.precision = precision
        self.cache_share = device.cache_share
        self.in_host_memory = device.name == "cpu"
        self._device = device
        self.arrays: Arrays = PaddleArrays()  # the sampler's, which work on what `to_float` gives

    def weight(self, weight: Weight) -> Tensor:
        if weight.dtype.name == "bfloat16":
            weight = weight.view(np.uint16)  # which is how Paddle spells it in NumPy
        return upload(weight).astype(self.precision)

    def constant(self, array: NDArray[Any]) -> Tensor:
        return upload(array)

    def free_memory(self) -> int:
        return self._device.free_memory()

    def prepare(self, batch: Batch) -> PaddleStep:
        return PaddleStep(batch)

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return _Embedding(self.weight(weight), scale)

    def lookup(self, table: Weight, by: LookupKey) -> Callable[[PaddleStep], Tensor]:
        def keys(step: PaddleStep) -> Tensor:
            return step.once(by, lambda: upload(step.batch.keys_by(by).astype(np.int64)))

        rows = self.weight(table)
        return lambda step: paddle.gather(rows, step.positions if by == "positions" else keys(step))

    def weight_mover(self) -> WeightMover:
        return _Mover(self)

    def product(self, matrix: Tensor, bias: Tensor | None = None) -> Function:
        product = _product(matrix)
        return product if bias is None else lambda tensor: product(tensor) + bias

    def norm(self, weight: Weight, eps: float) -> Function:
        gain = upload(weight.astype(np.float32))

        def normalise(tensor: Tensor) -> Tensor:
            runs = tensor.astype("float32").reshape([-1, len(weight)])
            inverse = paddle.rsqrt(paddle.mean(runs * runs, axis=1, keepdim=True) + eps)
            return (runs * inverse * gain).astype(self.precision).reshape(tensor.shape)

        return normalise

    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function:
        scale = PaddleOps.norm(self, weight, eps)  # a fused one would not take float32
        offset = self.weight(bias)

        def normalise(tensor: Tensor) -> Tensor:
            wide = tensor.astype("float32")
            return scale(wide - wide.mean(axis=1, keepdim=True)) + offset

        return normalise

    def rotary(self, table: Weight, shape: RotaryShape) -> Rotary:
        angles = upload(table.astype(np.float32))
        pairs, head_size = table.shape[1] // 2, shape.head_size
        widths = [width for width in (pairs, pairs, head_size - 2 * pairs) if width]

        def look_up(step: PaddleStep) -> list[Tensor]:
            return list(paddle.split(paddle.gather(angles, step.positions).unsqueeze(1), 2, axis=2))

        def turn(tensor: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            first, second, *rest = paddle.split(tensor.astype("float32").reshape([len(cos), -1, head_size]), widths, 2)
            turned = paddle.concat([first * cos - second * sin, second * cos + first * sin, *rest], axis=2)
            return turned.astype(self.precision).flatten(1)

        def rotate(queries: Tensor, keys: Tensor, step: PaddleStep) -> tuple[Tensor, Tensor]:
            cos, sin = step.once(look_up, lambda: look_up(step))
            return turn(queries, cos, sin), turn(keys, cos, sin)

        return rotate

    def attention(self, shape: AttentionShape) -> Attention:
        return PagedAttention(shape, self.block_size, self._device, self.precision)

    def attend_to_all(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        scores = paddle.matmul(queries.astype("float32") * scale, keys.astype("float32"), transpose_y=True)
        return paddle.matmul(functional.softmax(scores), values.astype("float32")).astype(self.precision)

    def recurrence(self, spec: RecurrenceSpec) -> Recurrence:
        return portable_recurrence(spec, PaddleFramework(self._device, self.precision))

    def activate(self, tensor: Tensor, activation: Activation) -> Tensor:
        if activation == "silu":
            return functional.silu(tensor)
        if activation == "sigmoid":
            return functional.sigmoid(tensor)
        if activation == "tanh":
            return paddle.tanh(tensor)
        return functional.gelu(tensor, approximate=activation == "gelu_tanh")

    def softmax(self, tensor: Tensor) -> Tensor:
        return functional.softmax(tensor.astype("float32"))

    def top_columns(self, tensor: Tensor, count: int) -> Tensor:
        return paddle.topk(tensor.astype("float32"), count, axis=1)[1]

    def take_columns(self, tensor: Tensor, columns: Tensor) -> Tensor:
        return paddle.take_along_axis(tensor, columns, axis=1, broadcast=False)

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        return joined(tensors, axis)

    def transposed(self, tensor: Tensor) -> Tensor:
        return tensor.transpose([1, 0, 2])

    def zeros_like(self, tensor: Tensor) -> Tensor:
        return paddle.zeros_like(tensor)

    def cast(self, tensor: Tensor, like: Tensor) -> Tensor:
        return tensor.astype(like.dtype)

    def to_host(self, tensor: Tensor) -> NDArray[Any]:
        return np.asarray(tensor.numpy())

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return list(paddle.split(tensor, list(widths), axis=1))

    def select(self, tensor: Tensor, rows: Ints | Index) -> Tensor:
        return paddle.gather(tensor, upload(rows.astype(np.int64)))

    def to_float(self, tensor: Tensor) -> Any:
        widened = tensor.astype("float32")
        return widened.numpy() if self.arrays.shares_host_memory else widened


def _product(matrix: Tensor) -> Function:
    return lambda tensor: paddle.matmul(tensor, matrix, transpose_y=True)


@dataclass(frozen=True)
class _Embedding:
    table: Tensor
    scale: float

    def __call__(self, step: PaddleStep) -> Tensor:
        rows = paddle.gather(self.table, step.tokens)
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
