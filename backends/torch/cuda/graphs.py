"""Replays steps that only decode as CUDA graphs, which saves launching each kernel from Python."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch
from ...errors import one_line
from ...model import Transformer
from ...runtime.synthetic import synthetic_batch
from ..ops import TorchOps
from ..runner import AcceleratorRunner
from .step import DecodeBuffers, StaticStep

logger = logging.getLogger(__name__)

_MOST_ROWS = 512  # beyond this, launching costs little beside the arithmetic
_TOLERANCE = 0.02  # of a row's largest value. Both sides run the same kernels, so they should hardly differ at all


def bucket_sizes(most: int) -> list[int]:
    return [*(size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most), most]


class DecodeGraphs:
    """A graph for each of a few batch sizes. They hold the cache's addresses, and so last only as long as it does."""

    def __init__(self, model: Transformer, device: torch.device, sizes: list[int]) -> None:
        self.sizes = sizes
        self._buffers = DecodeBuffers(sizes[-1], len(model.windows), model.length, model.ops.block_size, device)
        assert isinstance(model.ops, TorchOps)
        self._hidden = torch.empty((sizes[-1], model.architecture.hidden_size), dtype=model.ops.dtype, device=device)
        recorder = _Recorder(device)
        # Largest first, so that the smaller graphs fit in memory that the pool already has.
        self._graphs = {size: recorder.capture(self._pass(model, size)) for size in reversed(sizes)}

    def covers(self, batch: Batch) -> bool:
        return len(batch.slots) <= self.sizes[-1] and bool((np.diff(batch.starts) == 1).all())

    def replay(self, batch: Batch) -> Tensor:
        """The result lasts until the next replay."""
        count = len(batch.tokens)
        self._buffers.fill(batch)
        self._graphs[self.sizes[bisect_left(self.sizes, count)]].replay()
        return self._hidden[:count]

    def _pass(self, model: Transformer, size: int) -> Callable[[], object]:
        # A new step each time: one kept from the warm-up would hold values derived outside the graph.
        return lambda: self._hidden[:size].copy_(model.forward(StaticStep(self._buffers, size), {}))


class _Recorder:
    """Its graphs never run at the same time, so they share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream(device)

    def capture(self, run: Callable[[], object]) -> torch.cuda.CUDAGraph:
        """Not through `torch.cuda.graph`, which leaves the thread on the side stream if a capture fails."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.stream(self._stream):
            run()  # compiling, and cuBLAS's set-up for this stream, cannot happen during a capture
            torch.cuda.synchronize(self._device)
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                run()
            finally:
                graph.capture_end()
        return graph


class GraphRunner(AcceleratorRunner):
    graphs: DecodeGraphs | None = None
    _failed = False

    def allocate(self, blocks: Sequence[int]) -> None:
        self.graphs = None
        torch.cuda.empty_cache()  # the old graphs' pool is of no use to anything else until it goes back to the driver
        super().allocate(blocks)
        if self._failed:
            return
        try:
            graphs = DecodeGraphs(self.model, self.device, bucket_sizes(min(self.max_logit_rows, _MOST_ROWS)))
            problem = next(filter(None, (self._mismatch(graphs, size, min(blocks)) for size in graphs.sizes)), None)
        except Exception as error:  # whatever an op does that a capture forbids
            problem = f"capture raised {type(error).__name__}: {one_line(error)}"
        if problem:
            logger.warning("CUDA graphs failed their check at load, so decoding runs without them: %s", problem)
            self._failed = True
        else:
            self.graphs = graphs

    def forward(self, batch: Batch) -> Tensor:
        return self.graphs.replay(batch) if self.graphs and self.graphs.covers(batch) else super().forward(batch)

    def _mismatch(self, graphs: DecodeGraphs, size: int, blocks: int) -> str | None:
        batch = self._trial(size, blocks)
        replayed = graphs.replay(batch).float()  # first, so that it cannot lean on what the eager step caches
        eager = super().forward(batch).float()
        error = float(((replayed - eager).abs().amax(dim=1) / (eager.abs().amax(dim=1) + 1e-6)).max())
        return None if error <= _TOLERANCE else f"a replay of {size} rows is off by {error:.1%}"

    def _trial(self, size: int, blocks: int) -> Batch:
        """Each row takes one position of the same text, which gives it a context and fits a cache of any size."""
        block_size = self.ops.block_size
        positions = np.arange(size, dtype=np.int32) % min(self.model.length, blocks * block_size)
        table = np.arange(positions.max() // block_size + 1, dtype=np.int32)[::-1]
        text = np.random.default_rng(size).integers(self.model.architecture.vocab_size, size=size, dtype=np.int32)
        chunks = [(position, 1) for position in positions.tolist()]
        return synthetic_batch(chunks, np.tile(table, (size, 1)), len(self.model.windows), text[positions])
