"""What the portable recurrences need of torch."""

from dataclasses import dataclass
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..model.stores import Reading
from ..runtime.recurrence import Framework
from .arrays import new_cache, start_download_rows, upload


@dataclass(frozen=True)
class TorchFramework(Framework):
    device: torch.device
    dtype: torch.dtype

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.device)

    def start_download(self, tensor: Tensor) -> Reading:
        return start_download_rows(tensor, self.device, "float32")

    def state_table(self, states: int, size: int) -> Tensor:
        return new_cache((states, size), torch.float32, self.device)

    def take(self, tensor: Tensor, rows: Tensor) -> Tensor:
        return tensor.index_select(0, rows)

    def put(self, table: Tensor, rows: Tensor, values: Tensor) -> None:
        table[rows] = values

    def concatenate(self, tensors: list[Tensor], axis: int = 0) -> Tensor:
        return torch.cat(tensors, axis)

    def permute(self, tensor: Tensor, *axes: int) -> Tensor:
        return tensor.permute(axes)

    def widen(self, tensor: Tensor) -> Tensor:
        return tensor.float()

    def narrow(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.dtype)

    def softplus(self, tensor: Tensor) -> Tensor:
        return functional.softplus(tensor)
