"""Expert parallelism. Every rank routes every token, and computes only the experts that it holds."""

import copy
from collections.abc import Iterable
from functools import partial
from itertools import islice

import torch
from torch import Tensor

from ...model import ExpertWeights, Mixture
from ...model.architecture import Activation, Experts
from ..arrays import upload
from ..ops import TorchOps
from .layout import Layout


def with_held_experts(ops: TorchOps, layout: Layout) -> TorchOps:
    """The same ops, but a mixture gives only this rank's terms of its sum."""
    changed = copy.copy(ops)
    vars(changed)["mixture"] = partial(_mixture, ops, layout)
    return changed


def _mixture(
    ops: TorchOps, layout: Layout, experts: Experts, weights: Iterable[ExpertWeights], activation: Activation
) -> Mixture:
    held = layout.share(experts.count)
    mlps = [(ops.linear(expert.gate_up), ops.linear(expert.down)) for expert in islice(weights, len(held))]

    def mix(hidden: Tensor, router_logits: Tensor) -> Tensor:
        shares, chosen = router_logits.float().softmax(dim=1).topk(experts.per_token, dim=1)
        if experts.normalise:
            shares = shares / shares.sum(dim=1, keepdim=True)
        choices = chosen.flatten().cpu()
        counts = choices.bincount(minlength=experts.count).tolist()
        own = choices.argsort(stable=True)[sum(counts[: held.start]) : sum(counts[: held.stop])]
        if not len(own):
            return torch.zeros_like(hidden)
        order = upload(own.numpy(), ops.device)
        inputs = hidden[order // experts.per_token].split(counts[held.start : held.stop])
        outputs = [
            down(ops.gate(gate_up(rows), activation))
            for (gate_up, down), rows in zip(mlps, inputs, strict=True)
            if len(rows)
        ]
        results = hidden.new_zeros(len(choices), hidden.shape[1]).index_put_((order,), torch.cat(outputs))
        return (results.view(*shares.shape, -1) * shares[..., None]).sum(dim=1).to(hidden.dtype)

    return mix
