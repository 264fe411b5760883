"""The tensors that pass between ranks, through torch.distributed."""

import os
import socket
import sys
from collections.abc import Callable
from datetime import timedelta

import torch
from torch import Tensor, distributed
from torch.distributed import PrefixStore, Store, TCPStore, rendezvous  # type: ignore[attr-defined]

from ...machine.ranks import torchrun_rank
from .circuit import Circuit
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
        self.layout = layout
        self.before_leaving: list[Callable[[], None]] = []
        self._tp_group: distributed.ProcessGroup | None = None
        self._dcp_group: distributed.ProcessGroup | None = None

    def join(self, store: Store, device: torch.device) -> None:
        layout = self.layout
        if (info := torchrun_rank()) is None or info.local_ranks == info.ranks:
            for library in _LIBRARIES.values():
                os.environ[f"{library.upper()}_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        distributed.init_process_group(
            _LIBRARIES[device.type], store=store, rank=layout.rank, world_size=layout.world_size, timeout=_TIMEOUT
        )
        if layout.tp_size > 1 and layout.pp_size > 1:  # otherwise a stage is one rank, or all of them
            self._tp_group, _ = distributed.new_subgroups(layout.tp_size, timeout=_TIMEOUT)
        if layout.dcp_size > 1:
            self._dcp_group, _ = distributed.new_subgroups(layout.dcp_size, timeout=_TIMEOUT)

    def leave(self) -> None:
        while self.before_leaving:
            self.before_leaving.pop()()
        self._tp_group = self._dcp_group = None
        if distributed.is_initialized():
            distributed.destroy_process_group()

    def on_all_ranks(self, holds: bool, device: torch.device) -> bool:
        """Whether every rank of this stage says that it holds. It waits for the device."""
        return not self.all_reduce(torch.full((1,), int(not holds), device=device)).item()

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks of this stage. It may overwrite `tensor`."""
        if self.layout.tp_size > 1:
            tensor = tensor.contiguous()
            distributed.all_reduce(tensor, group=self._tp_group)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        """The features of every rank of this stage, in order."""
        return _gather(tensor, self.layout.tp_size, self._tp_group)

    def gather_queries(self, queries: Tensor) -> Tensor:
        """The heads of every rank that shares this one's contexts, in order."""
        return _gather(queries, self.layout.dcp_size, self._dcp_group)

    def exchange_parts(self, parts: Tensor) -> Tensor:
        """Sends `parts[i]` to the i-th of those ranks, and gives what each has sent to this one."""
        parts = parts.contiguous()
        received = torch.empty_like(parts)
        distributed.all_to_all_single(received, parts, group=self._dcp_group)
        return received

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrites every other rank's `tensor` with rank 0's."""
        distributed.broadcast(tensor, 0)
        return tensor

    def circulate(self, tensor: Tensor) -> Circuit:
        """On the first stage: starts `tensor` on its way through the other stages, and does not wait for it."""
        return Circuit(tensor.contiguous(), self._neighbour(1), self._neighbour(-1))

    def send(self, tensor: Tensor) -> None:
        """Sends to the next stage. The one after the last is the first."""
        distributed.send(tensor.contiguous(), self._neighbour(1))

    def recv(self, into: Tensor) -> Tensor:
        distributed.recv(into, self._neighbour(-1))
        return into

    def _neighbour(self, stages: int) -> int:
        return (self.layout.rank + stages * self.layout.tp_size) % self.layout.world_size


def _gather(tensor: Tensor, ranks: int, group: distributed.ProcessGroup | None) -> Tensor:
    if ranks == 1:
        return tensor
    tensor = tensor.contiguous()
    parts = [torch.empty_like(tensor) for _ in range(ranks)]
    distributed.all_gather(parts, tensor, group=group)
    return torch.cat(parts, dim=1)
