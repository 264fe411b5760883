"""A batch's hidden states on their way round the ring of stages, as the first stage sees them."""

import time

import torch
from torch import Tensor, distributed

_POLL_SECONDS = 0.0002


class Circuit:
    def __init__(self, leaving: Tensor, next_rank: int, last_rank: int) -> None:
        self._leaving = leaving  # kept until it has been sent
        self._returning = torch.empty_like(leaving)
        # Posted together. Otherwise the last stage would block in its send, and this one in the next batch's.
        posted = (distributed.isend(leaving, next_rank), distributed.irecv(self._returning, last_rank))
        self._transfers = [transfer for transfer in posted if transfer is not None]

    def wait(self) -> None:
        """Blocks the calling thread, which may be any, until the states are back. It does not hold up the device."""
        device = self._returning.device
        if device.type == "cpu":
            self.result()
            return
        # On an accelerator, a transfer's `wait` would block the computing stream, and not the thread.
        torch.get_device_module(device).set_device(device)  # a new thread would otherwise open device 0
        while not all(transfer.is_completed() for transfer in self._transfers):
            time.sleep(_POLL_SECONDS)

    def result(self) -> Tensor:
        """The whole model's hidden states."""
        while self._transfers:
            self._transfers.pop(0).wait()  # only once: gloo would wait for another message
        return self._returning
