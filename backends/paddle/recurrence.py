"""What the portable recurrences need of Paddle."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor
from paddle.nn import functional

from ..batch import EMPTY_STATE
from ..model.stores import Reading, at_hand
from ..runtime.recurrence import Framework
from .arrays import upload
from .device import Device


@dataclass(frozen=True)
class PaddleFramework(Framework):
    device: Device
    precision: str

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array)

    def start_download(self, tensor: Tensor) -> Reading:
        return at_hand(tensor.numpy())

    def state_table(self, states: int, size: int) -> Tensor:
        table = self.device.new_cache([states, size], "float32")
        self.put(table, upload(np.array([EMPTY_STATE], np.int64)), paddle.zeros([1, size], "float32"))
        return table

    def take(self, tensor: Tensor, rows: Tensor) -> Tensor:
        return paddle.gather(tensor, rows)

    def put(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        table.scatter_(rows, values)

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        return paddle.concat(tensors, axis)

    def permute(self, tensor: Tensor, *axes: int) -> Tensor:
        return tensor.transpose(list(axes))

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor.astype("float32")

    def narrow(self, tensor: Tensor) -> Tensor:
        return tensor.astype(self.precision)

    def softplus(self, tensor: Tensor) -> Tensor:
        return functional.softplus(tensor)
