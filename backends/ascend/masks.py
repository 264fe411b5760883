"""The fixed causal masks. The operators slide one along a context of any length, and all layers share it."""

from functools import cached_property

import torch
from torch import Tensor

from .vendor import FRACTAL_NZ, Npu

TILE = 16  # values along a side of an NZ tile
MASK_SIDE = 2048


class Masks:
    """Additive masks are finite, because a 310P does not propagate infinities by default."""

    def __init__(self, npu: Npu) -> None:
        self._npu = npu

    @cached_property
    def flags(self) -> Tensor:
        return _future(1, torch.int8).to(self._npu.device)

    @cached_property
    def additive(self) -> Tensor:
        return _future(-10000, torch.float16).to(self._npu.device)

    @cached_property
    def tiled(self) -> Tensor:
        tiles = _future(-60000, torch.float16).view(1, MASK_SIDE, -1, TILE).transpose(1, 2).contiguous()
        mask: Tensor = self._npu.api.npu_format_cast(tiles.to(self._npu.device), FRACTAL_NZ)
        return mask


def _future(value: int, dtype: torch.dtype) -> Tensor:
    return torch.full((MASK_SIDE, MASK_SIDE), value, dtype=dtype).triu(1)
