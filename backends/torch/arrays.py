"""The sampler's primitives, on a torch device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...sampling import Arrays

_WITHOUT_PINNED_MEMORY = ("cpu", "mps")


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Always a copy. Going by way of pinned memory lets the host run on while the device fetches it."""
    tensor = torch.from_numpy(np.array(array))
    if device.type in _WITHOUT_PINNED_MEMORY:
        return tensor.to(device)
    return tensor.pin_memory().to(device, non_blocking=True)


class TorchArrays(Arrays):
    def __init__(self, device: torch.device) -> None:
        self.device = device

    def upload(self, array: NDArray[Any]) -> Tensor:
        return upload(array, self.device)

    def download(self, array: Tensor) -> NDArray[Any]:
        return array.cpu().numpy()

    def start_download(self, array: Tensor) -> Callable[[], NDArray[Any]]:
        if self.device.type in _WITHOUT_PINNED_MEMORY:
            return super().start_download(array)
        module = torch.get_device_module(self.device)
        copy = torch.empty(array.shape, dtype=array.dtype, pin_memory=True)
        copy.copy_(array, non_blocking=True)
        copied = module.Event()
        copied.record()

        def wait() -> NDArray[Any]:
            module.set_device(self.device)  # a new thread would otherwise open device 0
            copied.synchronize()  # unlike the stream, the event does not wait for steps launched since
            return copy.numpy()

        return wait

    def arange(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def to_float(self, array: Tensor) -> Tensor:
        return array.float()

    def to_int32(self, array: Tensor) -> Tensor:
        return array.int()

    def to_int64(self, array: Tensor) -> Tensor:
        return array.long()

    def concat(self, arrays: Sequence[Tensor]) -> Tensor:
        return torch.cat(list(arrays), dim=1)

    def where(self, condition: Tensor, chosen: Tensor, otherwise: Tensor | float) -> Tensor:
        return torch.where(condition, chosen, otherwise)

    def exp(self, array: Tensor) -> Tensor:
        return array.exp()

    def log(self, array: Tensor) -> Tensor:
        return array.log()

    def log1p(self, array: Tensor) -> Tensor:
        return array.log1p()

    def row_max(self, array: Tensor) -> Tensor:
        return array.amax(dim=1, keepdim=True)

    def row_sum(self, array: Tensor) -> Tensor:
        return array.sum(dim=1, keepdim=True)

    def argmax(self, array: Tensor) -> Tensor:
        return array.argmax(dim=1, keepdim=True)

    def top(self, array: Tensor, count: int) -> tuple[Tensor, Tensor]:
        values, indices = array.topk(count, dim=1)
        return values, indices

    def take(self, array: Tensor, index: Tensor) -> Tensor:
        return array.gather(1, index.long())

    def put(self, array: Tensor, index: Tensor, values: Tensor) -> None:
        array.scatter_(1, index.long(), values)

    def add_at(self, array: Tensor, index: Tensor, values: Tensor) -> None:
        array.scatter_add_(1, index.long(), values)

    def log_softmax(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(dim=1)
