"""Moves streamed weights from pinned host memory to the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from ..model import Movable, Weight


class TorchMover:
    """On a device with streams, a transfer runs on one of its own, beside the arithmetic."""

    def __init__(self, device: torch.device, on_host: Callable[[Weight], Tensor]) -> None:
        self._device = device
        self._on_host = on_host
        self._module = None if device.type in ("cpu", "mps") else torch.get_device_module(device)
        self._stream = self._module and self._module.Stream(device)

    def pin(self, weight: Weight) -> Tensor:
        return self._on_host(weight) if self._module is None else self._on_host(weight).pin_memory()

    def fetch(self, pinned: Sequence[Tensor]) -> Callable[[], Sequence[Tensor]]:
        # Allocated on the computing stream, so that its allocator may reuse the memory as soon as the layer is done.
        targets = [torch.empty_like(tensor, device=self._device) for tensor in pinned]
        module, stream = self._module, self._stream
        if module is None or stream is None:
            return lambda: [target.copy_(tensor) for target, tensor in zip(targets, pinned, strict=True)]
        stream.wait_stream(module.current_stream(self._device))  # whose earlier work may still be reading that memory
        with module.stream(stream):
            for target, tensor in zip(targets, pinned, strict=True):
                target.copy_(tensor, non_blocking=True)
        copied = stream.record_event()

        def arrive() -> Sequence[Tensor]:
            module.current_stream(self._device).wait_event(copied)
            return targets

        return arrive


def off_device(function: Any) -> Movable:
    """Takes apart a function that is made of named tuples and lists, and moves its tensors to the host."""
    leaves, structure = tree_flatten(function)
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    frame = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def assemble(fetched: Sequence[Tensor]) -> Any:
        copies = iter(fetched)
        return tree_unflatten([next(copies) if leaf is Tensor else leaf for leaf in frame], structure)

    return Movable([each.cpu().pin_memory() if each.is_cuda else each.cpu() for each in tensors], assemble)
