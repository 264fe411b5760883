"""Captures a model's pass as CUDA graphs, and replays them."""

import gc
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, cast

import torch
from torch import Tensor

from ...batch import Batch
from ...model import Attention, Transformer, Updates
from ...runtime.graphs import TRIAL_STATE, stateless
from ...runtime.recurrence import Stateful
from ..ops import TorchOps
from ..parallel.context import ContextParallelAttention
from .buckets import Bucket, Buckets
from .buffers import StaticStep, StepBuffers, TrialStep
from .step import KernelStep

if TYPE_CHECKING:
    from .attention import TritonAttention


class Recorder:
    """Its graphs hold the cache's addresses, and so last only as long as it does.

    They never run at the same time, so they share their inputs, their output and one pool of memory.
    """

    def __init__(self, model: Transformer, buckets: Buckets, blocks: Sequence[int]) -> None:
        assert isinstance(model.ops, TorchOps)
        self._model = model
        self._ops = ops = model.ops
        self._blocks = min(blocks[: len(model.windows)])
        self._attentions = [_on_this_rank(attention) for _, attention in model.attentions]
        tile_sizes = {attention.tile_sizes for attention in self._attentions}
        self._buffers = StepBuffers(
            buckets,
            tile_sizes,
            len(model.windows),
            model.length,
            ops.block_size,
            ops.device,
            model.architecture.is_recurrent,
        )
        size = (buckets.most_tokens, model.architecture.hidden_size)
        self._hidden = torch.empty(size, dtype=ops.dtype, device=ops.device)
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(ops.device)

    def trial(self, bucket: Bucket) -> Batch:
        """It reads and writes no state."""
        return stateless(bucket.trial(self._model, self._blocks))

    def run_eagerly(self, batch: Batch, bucket: Bucket, updates: Updates) -> Tensor:
        hidden: Tensor = self._model.forward(TrialStep(batch, self._ops.device, self._ops.block_size, bucket), updates)
        return hidden

    def warm_up(self, bucket: Bucket, updates: Updates) -> None:
        """Compiling, and the set-up of cuBLAS and NCCL, cannot happen during a capture.

        Not on the graphs' stream. torch frees a stream's cuBLAS workspace when any one of its graphs is destroyed,
        which harms the rest unless the workspace was made in a capture, and so lies in their pool.
        """
        self.run_eagerly(self.trial(bucket), bucket, updates)
        torch.cuda.synchronize(self._ops.device)

    def capture(self, bucket: Bucket, updates: Updates) -> torch.cuda.CUDAGraph:
        """Runs nothing on the device, and so waits for no other rank.

        Not through `torch.cuda.graph`, which leaves the thread on the side stream if a capture fails.
        """
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream), _no_collection():
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                self._hidden[: bucket.tokens].copy_(self._model.forward(StaticStep(self._buffers, bucket), updates))
            finally:
                graph.capture_end()
        return graph

    def replay(self, graph: torch.cuda.CUDAGraph, bucket: Bucket, batch: Batch) -> Tensor:
        """The result lasts until the next replay."""
        step = self._ops.prepare(batch)
        assert isinstance(step, KernelStep)
        self._buffers.fill(step, bucket)
        graph.replay()
        return self._hidden[: len(batch.positions)]

    @contextmanager
    def cache_kept(self, bucket: Bucket) -> Iterator[None]:
        """Puts back the blocks and states that the bucket's trial writes to, which requests may be using."""
        count = int(self.trial(bucket).block_tables.max()) + 1
        blocks = [cache[:count] for attention in self._attentions for cache in attention.caches]
        blocks += [cast(Stateful, each).states[TRIAL_STATE] for _, each in self._model.recurrences]
        copies = [each.clone() for each in blocks]
        try:
            yield
        finally:
            for each, copy in zip(blocks, copies, strict=True):
                each.copy_(copy)


def _on_this_rank(attention: Attention) -> "TritonAttention":
    return cast("TritonAttention", attention.partial if isinstance(attention, ContextParallelAttention) else attention)


@contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector might destroy an old graph, which would spoil a capture that is under way."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
