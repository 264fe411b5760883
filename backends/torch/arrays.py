"""Uploads, downloads, new caches and the sampler's primitives, on a torch device."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...sampling import Arrays
from ..kv import Rows
from ..machine import host
from ..model.stores import Reading

_WITHOUT_PINNED_MEMORY = ("cpu", "mps")


def new_cache(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros, since padding and trials read what nothing has written. On the host, only written pages take memory."""
    if device.type == "cpu":
        return torch.from_numpy(host.untouched(shape, f"i{dtype.itemsize}")).view(dtype)
    return torch.zeros(shape, dtype=dtype, device=device)


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Always a copy. Going by way of pinned memory lets the host run on while the device fetches it."""
    return _to_device(torch.from_numpy(np.array(array)), device)


def upload_rows(rows: Rows, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Their bits as `dtype`, since torch cannot read NumPy's narrow floats."""
    return _to_device(torch.from_numpy(np.array(rows, order="C").view(np.uint8)).view(dtype), device)


def start_download_rows(tensor: Tensor, device: torch.device, dtype: str) -> Reading:
    """Its bits as `dtype`. Nothing may write to the tensor afterwards."""
    wait = _start_copy(tensor.contiguous(), device)
    return lambda: wait().view(torch.uint8).numpy().view(dtype)


def _start_copy(tensor: Tensor, device: torch.device) -> Callable[[], Tensor]:
    """To the host. What it returns waits for the copy, on any thread."""
    if device.type in _WITHOUT_PINNED_MEMORY:
        copy = tensor.cpu()
        return lambda: copy
    module = torch.get_device_module(device)
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    copy.copy_(tensor, non_blocking=True)
    copied = module.Event()
    copied.record()

    def wait() -> Tensor:
        module.set_device(device)  # a new thread would otherwise open device 0
        copied.synchronize()  # unlike the stream, the event does not wait for steps launched since
        return copy

    return wait


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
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
        wait = _start_copy(array, self.device)
        return lambda: wait().numpy()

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
