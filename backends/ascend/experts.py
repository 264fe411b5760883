"""A mixture of experts through the grouped operators, which read each expert's number of rows on the device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..model import Choices, Function
from .chips import Chip
from .vendor import FRACTAL_NZ, Npu

GroupedProduct = Callable[[Tensor, Tensor], Tensor]  # of rows sorted by expert, and the sizes of their groups

_MOST_GROUPS = 1024
_CUMULATIVE, _COUNTS = 0, 1  # the two forms of a list of group sizes


class GroupedExperts:
    name = "npu_moe_init_routing_v2, npu_grouped_matmul and npu_moe_token_unpermute"

    def __init__(
        self,
        npu: Npu,
        gate_up: GroupedProduct,
        down: GroupedProduct,
        gate: Function,
        held: range,
        holds_all: bool,
        biases: Sequence[Tensor] = (),
    ) -> None:
        """Any `biases` are as in `ExpertWeights`."""
        self._api = npu.api
        self._gate_up, self._down = gate_up, down
        self._biases = biases
        self._gate = gate
        self._held = held
        self._holds_all = holds_all
        # Rows for experts that are not held form a further group, which no product reaches. A 310P must be given
        # every row, so there they join the last group. Either way their share is zero.
        self._groups = len(held) if holds_all or npu.chip is Chip.P310 else len(held) + 1

    @staticmethod
    def lacks(chip: Chip, experts: int, hidden_size: int) -> str | None:
        if experts > _MOST_GROUPS:
            return f"more than {_MOST_GROUPS} experts"
        return f"a hidden size of {hidden_size}" if chip is Chip.P310 and hidden_size % 16 else None

    def __call__(self, hidden: Tensor, choices: Choices) -> Tensor:
        experts, shares = choices.experts.int(), choices.shares.to(hidden.dtype)
        if not self._holds_all:  # not by `active_expert_range`, which a 310P ignores
            experts = experts - self._held.start
            is_held = experts == experts.clamp(0, len(self._held) - 1)
            experts, shares = torch.where(is_held, experts, self._groups - 1), shares * is_held
        rows, places, sizes, _ = self._api.npu_moe_init_routing_v2(
            hidden.contiguous(),
            experts,
            active_num=experts.numel(),
            expert_num=self._groups,
            active_expert_range=[0, self._groups],
            expert_tokens_num_type=_COUNTS,  # a 310P gives cumulative sizes all the same, as int32
            expert_tokens_num_flag=True,
        )
        sizes = sizes[: len(self._held)].long()
        features = self._gate_up(rows, sizes)
        if self._biases:
            flat = experts.flatten().clamp(max=len(self._held) - 1)
            owners = torch.zeros_like(flat).scatter_(0, places.long(), flat)  # each sorted row's expert
            first, second = (stack.index_select(0, owners) for stack in self._biases)
            outputs = self._down(self._gate(features + first), sizes) + second
        else:
            outputs = self._down(self._gate(features), sizes)
        mixed: Tensor = self._api.npu_moe_token_unpermute(outputs, places, shares)
        return mixed


def plain_product(npu: Npu, matrices: Tensor) -> GroupedProduct:
    """With matrices of `[experts, outputs, inputs]`."""
    matrices = matrices.transpose(1, 2).contiguous()
    if npu.chip is Chip.P310:
        matrices = npu.api.npu_format_cast(matrices, FRACTAL_NZ)
    return lambda rows, sizes: grouped_matmul(npu, rows, matrices, sizes)


def grouped_matmul(npu: Npu, rows: Tensor, matrices: Tensor, sizes: Tensor, **options: Any) -> Tensor:
    form = _CUMULATIVE if npu.chip is Chip.P310 or len(sizes) == 1 else _COUNTS  # one count alone is refused
    results: list[Tensor] = npu.api.npu_grouped_matmul(
        [rows], [matrices], group_list=sizes, group_list_type=form, group_type=0, split_item=2, **options
    )
    return results[0]
