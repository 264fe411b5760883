"""Rotary embedding through the fused operators, which want tensors as `[1, tokens, heads, features]`."""

import torch
from torch import Tensor

from ..torch.step import TorchStep
from .chips import Chip
from .vendor import Npu

_PAIRED = "npu_apply_rotary_pos_emb"  # turns queries and keys in one call, and in place
_SINGLE = "npu_rotary_mul"


def rotary_operator(chip: Chip, turned: int) -> str | None:
    """The operator that turns `turned` features of a head, if the chip has one."""
    if turned in (64, 128):
        return _PAIRED
    return _SINGLE if chip is not Chip.P310 and turned < 896 else None


class FusedRotary:
    def __init__(self, npu: Npu, table: Tensor, head_size: int) -> None:
        self._api, self._table, self._head_size, self._turned = npu.api, table, head_size, table.shape[1]
        self._paired = rotary_operator(npu.chip, self._turned) == _PAIRED

    def __call__(self, queries: Tensor, keys: Tensor, step: TorchStep) -> tuple[Tensor, Tensor]:
        cos, sin = step.once(self, lambda: self._angles(step))
        heads = [tensor.unflatten(1, (-1, self._head_size))[None] for tensor in (queries, keys)]
        parts = [tensor[..., : self._turned].contiguous() for tensor in heads]
        if self._paired:
            parts = self._api.npu_apply_rotary_pos_emb(*parts, cos, sin)
        else:
            parts = [self._api.npu_rotary_mul(part, cos, sin) for part in parts]
        if self._turned < self._head_size:
            parts = [
                torch.cat([part, whole[..., self._turned :]], -1) for part, whole in zip(parts, heads, strict=True)
            ]
        return parts[0].reshape(queries.shape), parts[1].reshape(keys.shape)

    def _angles(self, step: TorchStep) -> list[Tensor]:
        halves = self._table.index_select(0, step.positions).chunk(2, dim=1)
        return [torch.cat([half, half], dim=1)[None, :, None] for half in halves]
