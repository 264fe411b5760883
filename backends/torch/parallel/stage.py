"""Pipeline parallelism: one rank's run of the decoder's layers."""

from dataclasses import replace

import torch
from torch import Tensor

from ...batch import PENDING, Batch
from ...model import Decoder, DecoderSpec, ForwardContext, Updates
from ..ops import TorchOps
from ..step import TorchStep
from .circuit import Circuit
from .context import ContextParallelAttention
from .holdings import Holding
from .loader import ShardLoader


class Stage(Decoder):
    """The stages form a ring, and the first holds both ends of the model.

    So tied embeddings are stored once, and the logits arise on the rank that samples.
    """

    ops: TorchOps

    def __init__(self, spec: DecoderSpec, loader: ShardLoader) -> None:
        self.collectives = loader.collectives
        self.layout = loader.collectives.layout
        super().__init__(spec, loader, self.layout.layers(spec))
        self.holding = Holding.of(self, loader)

    @property
    def block_rows(self) -> int:
        return self.ops.block_size // self.layout.dcp_size

    @property
    def summary(self) -> str:
        """What every rank must have in common. Under torchrun, each host has its own command line and devices."""
        layout = self.layout
        ops = self.ops
        experts = " with whole experts" if layout.expert_parallel else ""
        contexts = f", contexts over {layout.dcp_size} in runs of {layout.interleave}" if layout.dcp_size > 1 else ""
        rounded = f" with {ops.quantization} weights" if ops.quantization else ""
        return (
            f"{layout.pp_size} stage(s) of {layout.tp_size} rank(s){experts}{contexts}, "
            f"on {ops.device.type} in {ops.precision}{rounded}, with blocks of {ops.block_size}"
        )

    @property
    def part_kinds(self) -> tuple[bool, ...]:
        """What ranks that share contexts must have in common too, though each checks its own operators."""
        shared = (each for _, each in self.attentions if isinstance(each, ContextParallelAttention))
        return tuple(attention.partial.takes_new_keys_whole for attention in shared)

    @property
    def begins_ring(self) -> bool:
        return self.layout.pp_size > 1 and self.layout.pp_rank == 0

    def share_tokens(self, batch: Batch) -> Batch:
        """Where only rank 0's device knows some of a batch's ids: the batch with them on this rank's device."""
        if PENDING not in batch.tokens:
            return batch
        tokens = batch.device_tokens
        if tokens is None:
            tokens = torch.empty(len(batch.tokens), dtype=torch.int64, device=self.ops.device)
        return replace(batch, device_tokens=self.collectives.broadcast(tokens))

    def own_share(self, free: int, local_ranks: int) -> int:
        """This rank's part of the device's free memory. On the CPU, all the ranks of a host draw on the same."""
        return free // local_ranks if self.ops.device.type == "cpu" else free

    def forward(self, step: TorchStep, updates: Updates) -> Tensor:
        """Runs this stage's layers. Only on the first stage is the result the whole model's."""
        if self.begins_ring:
            return self.start(step, updates).result()
        entering = self._recv(step) if self.layout.pp_rank else self.embedding(step)
        hidden: Tensor = self.run_layers(entering, ForwardContext(step, updates))
        if self.layout.pp_rank:
            self.collectives.send(hidden)
        return hidden

    def start(self, step: TorchStep, updates: Updates) -> Circuit:
        """On the first of several stages: runs its layers, and leaves it free for another batch."""
        return self.collectives.circulate(self.run_layers(self.embedding(step), ForwardContext(step, updates)))

    def head(self, hidden: Tensor) -> Tensor:
        if self.layout.pp_rank:  # it has no head, and is asked only by the steps that measure memory
            return hidden.new_zeros(len(hidden), self.architecture.vocab_size)
        result: Tensor = super().head(hidden)
        return result

    def _recv(self, step: TorchStep) -> Tensor:
        shape = (len(step.tokens), self.architecture.hidden_size)
        return self.collectives.recv(torch.empty(shape, dtype=self.ops.dtype, device=self.ops.device))
