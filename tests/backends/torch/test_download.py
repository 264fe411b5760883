"""The copy to the host that a launched step starts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from slotserve.backends.torch.arrays import TorchArrays


class LazyDevice:
    """A device module whose copies happen only when an event that was recorded after them is waited for."""

    def __init__(self, monkeypatch):
        self.queue = []
        self.current = {}  # by thread
        empty, copy = torch.empty, torch.Tensor.copy_

        def pinned(*shape, pin_memory, **options):
            assert pin_memory, "a copy to pageable memory waits"
            return empty(*shape, **options).zero_()

        def queued(target, source, non_blocking):
            assert non_blocking
            self.queue.append(lambda: copy(target, source))

        monkeypatch.setattr(torch, "empty", pinned)
        monkeypatch.setattr(torch.Tensor, "copy_", queued)
        monkeypatch.setattr(torch, "get_device_module", lambda device: self)

    def set_device(self, device):
        self.current[threading.get_ident()] = device

    def Event(self):  # noqa: N802
        return Event(self)


class Event:
    def __init__(self, device):
        self._device = device

    def record(self):
        self._before = list(self._device.queue)

    def synchronize(self):
        assert self._device.current[threading.get_ident()].index == 1
        for call in self._before:
            call()


def test_downloads_start_without_waiting_and_end_on_another_thread(monkeypatch):
    arrays, tensors = TorchArrays(torch.device("cuda", 1)), [torch.tensor([1.0, 2.0]), torch.tensor([3.0])]
    device = LazyDevice(monkeypatch)
    waits = [arrays.start_download(tensor) for tensor in tensors]
    assert (len(device.queue), device.current) == (2, {})
    with ThreadPoolExecutor(1) as thread:
        assert [thread.submit(wait).result().tolist() for wait in waits] == [[1, 2], [3]]
