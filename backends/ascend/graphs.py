"""Replays steps that only decode as graphs, which saves launching each operator from Python."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..batch import Batch
from ..model import Transformer
from ..runtime.graphs import (
    only_decodes,
    pad_states,
    pad_tables,
    replay_mismatch,
    size_for,
    sizes_up_to,
    stateless,
    through_a_state,
)
from ..runtime.runner import Pass
from ..runtime.synthetic import synthetic_batch
from ..torch.ops import TorchOps
from .attention_a2 import InferAttention
from .capture import GraphStep
from .vendor import Npu

# Few, since each graph takes streams and events, of which an NPU has a fixed number.
_SIZES = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192)
_MOST_ROWS = 256


class DecodeGraphs:
    """A graph for each of a few batch sizes. They hold the cache's addresses, and so last only as long as it does.

    On A2 and A3 no slot is documented to mean "write nothing", so padding writes to a spare block at the cache's end.
    """

    def __init__(self, model: Transformer, npu: Npu, most_rows: int, blocks: Sequence[int]) -> None:
        """Each cache group has one block more than `blocks` says, and so has a table of states."""
        assert isinstance(model.ops, TorchOps)
        self._model = model
        self._ops = model.ops
        self._spare_state, blocks = blocks[-1], blocks[: len(model.windows)]
        self._spare_blocks = np.array(blocks, np.int32)
        self._width = math.ceil(model.length / self._ops.block_size)
        self._limited = {shape: each for shape, each in model.attentions if isinstance(each, InferAttention)}
        self.sizes = sizes_up_to(min(most_rows, _MOST_ROWS, *blocks), _SIZES)  # a decoding row has a block of its own
        shape = (self.sizes[-1], model.architecture.hidden_size)
        self._hidden = torch.empty(shape, dtype=self._ops.dtype, device=npu.device)

        api = npu.api.npu
        self._update_stream = api.Stream(npu.device)
        stream, pool = api.Stream(npu.device), api.graph_pool_handle()
        workspaces: list[Tensor] = []
        self._steps: dict[int, GraphStep] = {}
        for size in reversed(self.sizes):  # so that the smaller graphs fit in memory that the pool already has
            batch = synthetic_batch([(0, 1)] * size, np.arange(size)[:, None], len(blocks))
            self._steps[size] = GraphStep(self._padded(stateless(batch, self._spare_state), size), npu, workspaces)
            self._steps[size].capture(partial(_run, model, self._hidden[:size]), stream, pool)

    def replay(self, batch: Batch) -> Tensor | None:
        """The hidden states, which last until the next replay, or None for a batch that no graph takes."""
        if (padded := self._fit(batch)) is None:
            return None
        self._steps[len(padded.slots)].replay(padded, self._ops.prepare(batch).tokens, self._update_stream)
        return self._hidden[: len(batch.slots)]

    def mismatch(self, eager: Pass) -> str | None:
        def at_the_same_size(batch: Batch) -> Tensor:
            """Another number of rows might be summed in another order."""
            padded = self._fit(batch)
            assert padded is not None
            hidden: Tensor = eager(padded)
            return hidden[: len(batch.slots)]

        replay, expected = (
            through_a_state(self._model, run, self._spare_state) for run in (self.replay, at_the_same_size)
        )
        return replay_mismatch(self._trials(), replay, expected, lambda rows: rows.float().cpu().numpy())

    def _fit(self, batch: Batch) -> Batch | None:
        """The batch, padded to a graph's size."""
        size = size_for(self.sizes, len(batch.slots))
        if size is None or not only_decodes(batch) or size - len(batch.slots) > self._model.length:
            return None
        padded = self._padded(batch, size)
        return padded if all(attention.takes_one_call(padded) for attention in self._limited.values()) else None

    def _padded(self, batch: Batch, size: int) -> Batch:
        """Each further row takes the next position in the spare block. Sizes lie closer than a block is long."""
        count = len(batch.slots)
        tables = pad_tables(batch, size, self._width)
        tables[:, count:, 0] = self._spare_blocks[:, None]
        sources, targets = pad_states(batch, size, self._spare_state)
        return replace(
            batch,
            slots=np.arange(size, dtype=np.int32),
            starts=np.arange(size + 1, dtype=np.int32),
            tokens=np.pad(batch.tokens, (0, size - count)),
            positions=np.concatenate([batch.positions, np.arange(size - count, dtype=np.int32)]),
            block_tables=tables,
            state_sources=sources,
            state_targets=targets,
        )

    def _trials(self) -> Iterator[Batch]:
        """For each graph, a batch with other tokens, lengths and blocks than its capture's, and with padding."""
        model, block_size = self._model, self._ops.block_size
        rng = np.random.default_rng(0)
        for smaller, size in zip([0, *self.sizes], self.sizes, strict=False):
            count = max(size - 1, smaller + 1)
            positions = rng.integers(1, 9, count).clip(max=model.length - 1)
            tables = np.zeros((count, 2), np.int32)
            tables[:, 0] = self._spare_blocks.min() - 1 - np.arange(count)
            if count > 1 and model.length > block_size:  # one context goes on in a second block
                positions[0] = block_size
                tables[0] = tables[1, 0], tables[0, 0]
            tokens = rng.integers(model.architecture.vocab_size, size=count)
            yield synthetic_batch([(first, 1) for first in positions.tolist()], tables, len(model.windows), tokens)


def _run(model: Transformer, hidden: Tensor, step: GraphStep) -> None:
    hidden.copy_(model.forward(step, {}))
