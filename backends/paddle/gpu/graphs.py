"""Replays steps that only decode as CUDA graphs, which saves launching each kernel from Python."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle import Tensor
from paddle.device.cuda import graphs as cuda_graphs

from ...batch import Batch
from ...model import Transformer
from ...runtime import graphs
from ...runtime.synthetic import synthetic_batch
from ..device import Gpu
from ..runner import GpuRunner
from . import paged
from .attention import FusedAttention
from .ops import GpuOps
from .step import DecodeBuffers, StaticStep

logger = logging.getLogger(__name__)

# A graph fixes the paged kernel's shared memory. Sized for a longer context, it would leave room for few threads.
LONGEST_CONTEXT = 8192


def graph_obstacle(model: Transformer) -> str | None:
    """Why the model's steps are not to be captured, if so."""
    assert isinstance(model.ops, GpuOps)
    if not model.architecture.gives_logits:
        return "the model does not decode"
    return model.ops.graph_obstacle or (None if _decodes_paged(model) else f"not every layer uses {paged.NAME}")


def _decodes_paged(model: Transformer) -> bool:
    return all(isinstance(attention, FusedAttention) and attention.is_paged for _, attention in model.attentions)


class _Graph(NamedTuple):
    buffers: DecodeBuffers
    graph: Any
    hidden: Tensor

    def __call__(self, batch: Batch) -> Tensor:
        """The result lasts until the next replay of any graph."""
        self.buffers.fill(batch)
        self.graph.replay()
        return self.hidden[: len(batch.tokens)]


class GraphRunner(GpuRunner):
    """The graphs hold the cache's addresses, and so last only as long as it does."""

    _graphs: dict[int, _Graph] | None = None  # by batch size
    _failed = False

    @property
    def _context(self) -> int:
        return min(self.model.length, LONGEST_CONTEXT)

    def allocate(self, blocks: Sequence[int]) -> None:
        self._graphs = None
        groups = len(self.model.windows)
        blocks, states = blocks[:groups], blocks[groups:]
        spare = states[0] if states else None  # a recurrent model gets one more state, for padding to write
        super().allocate([*blocks, *(count + 1 for count in states)])
        if not _decodes_paged(self.model):
            logger.warning("decoding runs without CUDA graphs, because the KV cache is too large for %s", paged.NAME)
        elif not self._failed:
            mismatch = partial(self._mismatch, min(blocks), spare)
            self._graphs = graphs.checked_graphs("CUDA graphs", partial(self._capture, spare), mismatch)
            self._failed = self._graphs is None
            paddle.device.synchronize(self.gpu.name)  # if the check failed because the GPU did, so must the load

    def forward(self, batch: Batch) -> Tensor:
        size = graphs.size_for(sorted(self._graphs or ()), len(batch.slots))
        if self._graphs and size and paged.can_page(batch, self._context).all():
            return self._graphs[size](batch)
        return super().forward(batch)

    def _capture(self, spare: int | None) -> dict[int, _Graph]:
        pool = cuda_graphs.CoreCUDAGraph.gen_new_memory_pool_id()  # shared, as no two graphs run at once
        capture = partial(_capture, self.model, self.gpu, pool, self._context, spare)
        # Largest first, so that the smaller graphs fit in memory that the pool already has.
        sizes = reversed(graphs.decode_sizes(self.max_logit_rows))
        # After a capture that CUDA refuses, Paddle can never again allocate on that thread. So captures get their own.
        with ThreadPoolExecutor(1, initializer=paddle.set_device, initargs=(self.gpu.name,)) as thread:
            return {size: thread.submit(capture, size).result() for size in sizes}

    def _mismatch(self, blocks: int, spare: int | None, captured: dict[int, _Graph]) -> str | None:
        eager = super().forward
        context = graphs.trial_context(self.model, blocks)
        eager(graphs.graph_trial(self.model, [context], blocks))  # fills the first blocks
        return graphs.replay_mismatch(
            (self._trial(size, context) for size in captured),
            graphs.through_a_state(self.model, lambda batch: captured[len(batch.slots)](batch), spare or 0),
            graphs.through_a_state(self.model, eager, spare or 0),
            lambda tensor: tensor.astype("float32").numpy(),
        )

    def _trial(self, size: int, context: int) -> Batch:
        """Sequences that share a block are alike, because in the paged kernel one's write races another's read."""
        blocks = (np.arange(size) + size) % max(context // paged.BLOCK_SIZE, 1)
        chunks = [(min(context, paged.BLOCK_SIZE) - 1 - block, 1) for block in blocks.tolist()]
        tokens = (blocks + size) % self.model.architecture.vocab_size
        return synthetic_batch(chunks, blocks[:, None], len(self.model.windows), tokens)


def _capture(model: Transformer, gpu: Gpu, pool: int, context: int, spare: int | None, size: int) -> _Graph:
    (group,) = {shape.group for shape, _ in model.attentions}  # a draft model may use one of several
    buffers = DecodeBuffers(size, context, group, spare)
    model.forward(StaticStep(buffers), {})  # libraries cannot set themselves up during a capture
    paddle.device.synchronize(gpu.name)
    graph = cuda_graphs.CUDAGraph(paddle.CUDAPlace(gpu.index), "thread_local", pool)
    graph.capture_begin()
    try:
        hidden = model.forward(StaticStep(buffers), {})  # a new step, which holds nothing made outside the graph
    finally:
        graph.capture_end()
    return _Graph(buffers, graph, hidden)
