"""The tensors that pass between ranks, through torch.distributed."""

import os
import socket
import sys
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed import PrefixStore, Store, TCPStore, rendezvous  # type: ignore[attr-defined]

from ...machine.ranks import torchrun_rank
from .layout import Layout

__all__ = ["Collectives", "Store", "host_store", "reach_store", "torchrun_store"]

_LIBRARIES = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
_LOOPBACK = "127.0.0.1"
# Ranks wait for work on their links, never in a collective, so this does not bound how long a server may idle.
_TIMEOUT = timedelta(minutes=30)


def host_store() -> TCPStore:
    """Where the ranks of one host meet. Given no socket, torch would listen on every interface."""
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    return TCPStore(_LOOPBACK, port, is_master=True, timeout=_TIMEOUT, master_listen_fd=listener.detach())


def reach_store(port: int) -> Store:
    return TCPStore(_LOOPBACK, port, timeout=_TIMEOUT)


def torchrun_store() -> Store:
    store, _, _ = next(rendezvous("env://", timeout=_TIMEOUT))
    # The store outlives a restart of the ranks, and their old addresses with it.
    return PrefixStore(f"slotserve/{os.environ['TORCHELASTIC_RESTART_COUNT']}", store)


class Collectives:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._stage: distributed.ProcessGroup | None = None

    def join(self, store: Store, device: torch.device) -> None:
        layout, seat = self._layout, torchrun_rank()
        if seat is None or seat.local_ranks == seat.ranks:
            for library in _LIBRARIES.values():
                os.environ[f"{library.upper()}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        distributed.init_process_group(
            _LIBRARIES[device.type], store=store, rank=layout.rank, world_size=layout.ranks, timeout=_TIMEOUT
        )
        if layout.width > 1 and layout.stages > 1:  # otherwise a stage is one rank, or all of them
            self._stage, _ = distributed.new_subgroups(layout.width, timeout=_TIMEOUT)

    def leave(self) -> None:
        self._stage = None
        if distributed.is_initialized():
            distributed.destroy_process_group()

    def summed(self, tensor: Tensor) -> Tensor:
        """Over the ranks of this stage. It may overwrite `tensor`."""
        if self._layout.width > 1:
            tensor = tensor.contiguous()
            distributed.all_reduce(tensor, group=self._stage)
        return tensor

    def side_by_side(self, tensor: Tensor) -> Tensor:
        """The features of every rank of this stage, in order."""
        if self._layout.width == 1:
            return tensor
        tensor = tensor.contiguous()
        parts = [torch.empty_like(tensor) for _ in range(self._layout.width)]
        distributed.all_gather(parts, tensor, group=self._stage)
        return torch.cat(parts, dim=1)

    def pass_on(self, tensor: Tensor) -> None:
        """To the next stage. The one after the last is the first."""
        distributed.send(tensor.contiguous(), self._neighbour(1))

    def receive(self, into: Tensor) -> Tensor:
        distributed.recv(into, self._neighbour(-1))
        return into

    def _neighbour(self, stages: int) -> int:
        return (self._layout.rank + stages * self._layout.width) % self._layout.ranks
