"""`Ops` from stock torch operators, which run on any device. Subclasses swap in fused ones."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..batch import Batch, Ints
from ..machine import host
from ..model import (
    Attention,
    AttentionShape,
    Embedding,
    ExpertWeights,
    Function,
    LookupKey,
    Mixture,
    Ops,
    Rotary,
    Weight,
    WeightMover,
)
from ..model.architecture import Activation, Experts
from ..runtime.selfcheck import SelfCheck
from .arrays import upload
from .attention import PortableAttention
from .moving import TorchMover
from .step import TorchStep


class TorchOps(Ops):
    block_size = 16
    cache_share = 0.5

    def __init__(self, device: torch.device, precision: str) -> None:
        self.device, self.precision = device, precision
        self.dtype: torch.dtype = getattr(torch, precision)
        self.check = SelfCheck(self, self.weight, lambda tensor: tensor.float().cpu().numpy())

    def weight(self, weight: Weight) -> Tensor:
        """On the device, in the model's dtype."""
        return self._on_host(weight).to(self.device)

    def _on_host(self, weight: Weight) -> Tensor:
        weight = np.require(weight, requirements=["C", "W"])
        if weight.dtype.name == "bfloat16":  # torch cannot read NumPy's
            return torch.from_numpy(weight.view(np.int16)).view(torch.bfloat16).to(self.dtype)
        return torch.from_numpy(weight).to(self.dtype)

    def weight_mover(self) -> WeightMover:
        return TorchMover(self.device, self._on_host)

    def free_memory(self) -> int:
        return host.free_memory()

    def prepare(self, batch: Batch) -> TorchStep:
        return TorchStep(batch, self.device)

    def embedding(self, weight: Weight, scale: float) -> Embedding:
        return TorchEmbedding(self.weight(weight), scale)

    def lookup(self, table: Weight, by: LookupKey) -> Callable[[TorchStep], Tensor]:
        rows = self.weight(table)
        return lambda step: functional.embedding(step.positions if by == "positions" else step.adapters, rows)

    def linear(self, weight: Weight, bias: Weight | None = None) -> Function:
        matrix, offset = self.weight(weight), None if bias is None else self.weight(bias)
        return lambda tensor: functional.linear(tensor, matrix, offset)

    def norm(self, weight: Weight, eps: float) -> Function:
        scale = self.weight(weight)
        return lambda tensor: functional.rms_norm(
            tensor.unflatten(1, (-1, len(scale))), scale.shape, scale, eps
        ).flatten(1)

    def layer_norm(self, weight: Weight, bias: Weight, eps: float) -> Function:
        scale, offset = self.weight(weight), self.weight(bias)
        return lambda tensor: functional.layer_norm(tensor, scale.shape, scale, offset, eps)

    def rotary(self, table: Weight, head_size: int) -> Rotary:
        angles, pairs = self.weight(table), table.shape[1] // 2

        def turn(tensor: Tensor, step: TorchStep) -> Tensor:
            cos, sin = step.once(("angles", id(angles)), lambda: angles[step.positions][:, None].chunk(2, dim=-1))
            heads = tensor.unflatten(1, (-1, head_size))
            first, second, rest = heads[..., :pairs], heads[..., pairs : 2 * pairs], heads[..., 2 * pairs :]
            return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1).flatten(1)

        return lambda queries, keys, step: (turn(queries, step), turn(keys, step))

    def attention(self, shape: AttentionShape) -> Attention:
        return PortableAttention(shape, self.block_size, self.device, self.dtype)

    def mixture(self, experts: Experts, weights: Iterable[ExpertWeights], activation: Activation) -> Mixture:
        mlps = [(self.linear(expert.gate_up), self.linear(expert.down)) for expert in weights]

        def mix(hidden: Tensor, router_logits: Tensor) -> Tensor:
            shares, chosen = router_logits.float().softmax(dim=1).topk(experts.per_token, dim=1)
            if experts.normalise:
                shares = shares / shares.sum(dim=1, keepdim=True)
            choices = chosen.flatten().cpu()
            order = upload(choices.argsort(stable=True).numpy(), self.device)
            inputs = hidden[order // experts.per_token].split(choices.bincount(minlength=experts.count).tolist())
            outputs = [
                down(self.gate(gate_up(rows), activation))
                for (gate_up, down), rows in zip(mlps, inputs, strict=True)
                if len(rows)
            ]
            results = hidden.new_empty(len(order), hidden.shape[1]).index_put_((order,), torch.cat(outputs))
            return (results.view(*shares.shape, -1) * shares[..., None]).sum(dim=1).to(hidden.dtype)

        return mix

    def gate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        gate, up = gate_up.chunk(2, dim=1)
        return (functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")) * up

    def gelu(self, tensor: Tensor) -> Tensor:
        return functional.gelu(tensor)

    def multiply(self, left: Tensor, right: Tensor) -> Tensor:
        return left * right

    def add(self, left: Tensor, right: Tensor) -> Tensor:
        return left + right

    def split(self, tensor: Tensor, widths: Sequence[int]) -> Sequence[Tensor]:
        return torch.split(tensor, list(widths), dim=1)

    def select(self, tensor: Tensor, rows: Ints) -> Tensor:
        return tensor[upload(rows.astype(np.int64), self.device)]

    def to_float(self, tensor: Tensor) -> Tensor:
        return tensor.float()


@dataclass(frozen=True)
class TorchEmbedding:
    table: Tensor
    scale: float

    def __call__(self, step: TorchStep) -> Tensor:
        rows = functional.embedding(step.tokens, self.table)
        return rows if self.scale == 1 else rows * self.scale

    def as_head(self) -> Function:
        return lambda tensor: functional.linear(tensor, self.table)
