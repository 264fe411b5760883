"""Launches of the kernels that treat each token by itself."""

import math
from dataclasses import dataclass

from torch import Tensor
from triton import next_power_of_2

from ...model import Activation
from ..step import TorchStep
from .kernels import rowwise

TILE_WIDTH = 1024  # features that one program takes


@dataclass(frozen=True)
class TritonRotary:
    table: Tensor
    head_size: int

    def __call__(self, queries: Tensor, keys: Tensor, step: TorchStep) -> tuple[Tensor, Tensor]:
        turned = queries.new_empty(queries.shape), keys.new_empty(keys.shape)
        rowwise.rotate[len(queries), math.ceil(queries.shape[1] / TILE_WIDTH)](
            *turned, queries, keys, self.table, step.positions, **self._sizes(queries, keys)
        )
        return turned

    def store(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        step: TorchStep,
        caches: tuple[Tensor, Tensor],
        entries: Tensor,
    ) -> Tensor:
        """Writes the turned keys and the values to those `entries` of their `caches`, and gives the turned queries."""
        turned = queries.new_empty(queries.shape)
        rowwise.rotate_and_store[len(queries), math.ceil(queries.shape[1] / TILE_WIDTH)](
            turned,
            *caches,
            queries,
            keys,
            values,
            self.table,
            step.positions,
            entries,
            value_stride=values.stride(0),
            **self._sizes(queries, keys),
        )
        return turned

    def _sizes(self, queries: Tensor, keys: Tensor) -> dict[str, int]:
        return {
            "query_stride": queries.stride(0),
            "key_stride": keys.stride(0),
            "query_width": queries.shape[1],
            "key_width": keys.shape[1],
            "head_size": self.head_size,
            "pairs": self.table.shape[1] // 2,
            "tile_width": TILE_WIDTH,
        }


def gate(gate_up: Tensor, activation: Activation) -> Tensor:
    rows = len(gate_up)
    width = gate_up.shape[1] // 2
    output = gate_up.new_empty(rows, width)
    rowwise.gate[rows, math.ceil(width / TILE_WIDTH)](output, gate_up, gate_up.stride(0), width, activation, TILE_WIDTH)
    return output


def add_norm(weight: Tensor, eps: float, left: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    normed, total = left.new_empty(left.shape), left.new_empty(left.shape)
    padded_width = next_power_of_2(len(weight))
    rowwise.add_norm[(len(left),)](
        normed,
        total,
        left.contiguous(),
        right.contiguous(),
        weight,
        eps,
        width=len(weight),
        padded_width=padded_width,
        num_warps=4 if padded_width <= 2048 else 8,
    )
    return normed, total
