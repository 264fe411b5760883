"""A mixture of experts through the Triton kernels: chooses tile sizes, and launches. Nothing waits for the GPU."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from ...model import Choices, ClampedSwiglu, Gating, Routing
from ...model.operands import is_gated
from .kernels import experts


class _Tiling(NamedTuple):
    """How `multiply` is compiled. Each fits the 99 KiB of shared memory that the smaller GPUs give a program."""

    rows: int  # pairs
    columns: int  # outputs, of which the gate and the up projection each have half
    chunk: int  # inputs
    warps: int
    stages: int
    trial_tokens: int  # a number for which the check at load comes to this tiling


# Few pairs only stream the weights, which takes many narrow programs. Many pairs need large tiles to fill tensor cores.
_TILINGS_BY_ITEM_SIZE = {
    2: (
        _Tiling(rows=16, columns=64, chunk=128, warps=4, stages=4, trial_tokens=5),
        _Tiling(rows=64, columns=128, chunk=64, warps=4, stages=3, trial_tokens=30),
        _Tiling(rows=128, columns=128, chunk=64, warps=8, stages=3, trial_tokens=170),
    ),
    4: (_Tiling(rows=16, columns=64, chunk=32, warps=4, stages=2, trial_tokens=23),),
}
BAND = 8  # tiles that go through the columns together
_ROUTER_ROWS = 4
_GROUP_CHUNK = 2048
_COMBINE_WIDTH = 512
_COMBINE_CHUNK = 8


def trial_tokens(dtype: torch.dtype) -> list[int]:
    return [tiling.trial_tokens for tiling in _TILINGS_BY_ITEM_SIZE[dtype.itemsize]]


def route(routing: Routing, logits: Tensor, bias: Tensor | None = None, scales: Tensor | None = None) -> Choices:
    size = (len(logits), routing.per_token)
    choices = Choices(logits.new_empty(size, dtype=torch.int64), logits.new_empty(size, dtype=torch.float32))
    experts.route[(math.ceil(len(logits) / _ROUTER_ROWS),)](
        *choices,
        logits.contiguous(),
        bias,
        scales,
        len(logits),
        experts=routing.experts,
        padded_experts=next_power_of_2(routing.experts),
        per_token=routing.per_token,
        padded_per_token=next_power_of_2(routing.per_token),
        normalise=routing.normalise,
        sigmoid=routing.scores == "sigmoid",
        groups=routing.groups,
        kept_groups=routing.kept_groups,
        tile_rows=_ROUTER_ROWS,
    )
    return choices


class _Groups(NamedTuple):
    """What `group_pairs` writes."""

    order: Tensor
    tiles: Tensor
    tiling: _Tiling


class TritonExperts:
    """The arguments are those of `ExpertWeights`, on the device."""

    def __init__(
        self, gate_up: Tensor, down: Tensor, held: range, activation: Gating, biases: Sequence[Tensor] = ()
    ) -> None:
        self._gate_up = gate_up
        self._down = down
        self._biases = biases or (None, None)
        self._held = held
        self._activation = activation
        self._tilings = _TILINGS_BY_ITEM_SIZE[down.dtype.itemsize]

    def __call__(self, hidden: Tensor, choices: Choices) -> Tensor:
        chosen, shares = (tensor.contiguous() for tensor in choices)
        groups = self._group(chosen)
        gated = _multiply(hidden.contiguous(), self._gate_up, self._biases[0], groups, self._activation)
        terms = _multiply(gated, self._down, self._biases[1], groups, None)
        return combine(terms, chosen, shares, self._held)

    def _group(self, chosen: Tensor) -> _Groups:
        pairs, held = chosen.numel(), self._held
        tiling = next((each for each in self._tilings if pairs <= each.rows * len(held)), self._tilings[-1])
        return _Groups(*group_pairs(chosen, held, tiling.rows), tiling)


def group_pairs(chosen: Tensor, held: range, tile_rows: int) -> tuple[Tensor, Tensor]:
    """The order and the tiles, which fill whole bands."""
    pairs = chosen.numel()
    count = min(pairs, pairs // tile_rows + len(held))  # the most that any choices can need
    if count > BAND:
        count += -count % BAND
    order = chosen.new_empty(pairs, dtype=torch.int32)
    tiles = chosen.new_empty((count, 3), dtype=torch.int32)
    experts.group_pairs[(len(held),)](
        order, tiles, chosen, pairs, held.start, count, tile_rows, chunk=_GROUP_CHUNK, num_warps=8
    )
    return order, tiles


def combine(terms: Tensor, chosen: Tensor, shares: Tensor, held: range) -> Tensor:
    (tokens, per_token), width = chosen.shape, terms.shape[1]
    output = terms.new_empty(tokens, width)
    experts.combine[tokens, math.ceil(width / _COMBINE_WIDTH)](
        output,
        terms,
        chosen,
        shares,
        per_token,
        first_held=held.start,
        end_held=held.stop,
        width=width,
        tile_width=_COMBINE_WIDTH,
        chunk=_COMBINE_CHUNK,
    )
    return output


def _multiply(
    inputs: Tensor, matrices: Tensor, biases: Tensor | None, groups: _Groups, activation: Gating | None
) -> Tensor:
    """Gives a row for each pair. `inputs` has one for each pair too, or for each token."""
    order, tiles, tiling = groups
    projections = 2 if activation and is_gated(activation) else 1
    limit, alpha = activation if isinstance(activation, ClampedSwiglu) else (None, None)
    width, columns = matrices.shape[1] // projections, tiling.columns // projections
    output = inputs.new_empty(len(order), width)
    band = min(len(tiles), BAND)
    experts.multiply[band, math.ceil(width / columns), len(tiles) // band](
        output,
        inputs,
        matrices,
        biases,
        order,
        tiles,
        pairs_per_input=len(order) // len(inputs),
        input_width=inputs.shape[1],
        output_width=width,
        gated=projections == 2,
        activation=activation if limit is None else "silu",
        limit=limit,
        alpha=alpha,
        tile_rows=tiling.rows,
        tile_columns=columns,
        chunk=tiling.chunk,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    return output
