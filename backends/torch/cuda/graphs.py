"""Replays steps that only decode as CUDA graphs, which saves launching each kernel from Python."""

import logging
from bisect import bisect_left
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ...batch import Batch
from ...model import Decoder
from ..runner import ProfiledRunner
from .attention import TritonAttention
from .step import DecodeBuffers, StaticStep

logger = logging.getLogger(__name__)

_MOST_ROWS = 512  # beyond this, launching costs little beside the arithmetic
_TOLERANCE = 0.02  # of a row's largest value. Both sides run the same kernels, so they should hardly differ at all


def obstacle(decoder: Decoder) -> str | None:
    """Why this decoder's steps cannot be captured."""
    if not decoder.replayable:
        return "weights are streamed, or the model is an encoder"
    if any(layer.experts for layer in decoder.architecture.layers):
        return "a mixture of experts is routed on the host"
    if not all(isinstance(layer.attention.paged, TritonAttention) for layer in decoder.layers):
        return "the portable attention is planned on the host"
    return None


def bucket_sizes(most: int) -> list[int]:
    return [*(size for size in (1, 2, 4, 8, *range(16, most, 16)) if size < most), most]


class DecodeGraphs:
    """A graph for each of a few batch sizes. They hold the cache's addresses, and so last only as long as it does."""

    def __init__(self, decoder: Decoder, device: torch.device, sizes: list[int]) -> None:
        self.sizes = sizes
        self._buffers = DecodeBuffers(sizes[-1], len(decoder.windows), decoder.length, decoder.ops.block_size, device)
        self._hidden = torch.empty_like(decoder.embedding(StaticStep(self._buffers, sizes[-1])))
        recorder = _Recorder(device)
        # Largest first, so that the smaller graphs fit in memory that the pool already has.
        self._graphs = {size: recorder.capture(self._pass(decoder, size)) for size in reversed(sizes)}

    def covers(self, batch: Batch) -> bool:
        return len(batch.slots) <= self.sizes[-1] and bool((np.diff(batch.starts) == 1).all())

    def replay(self, batch: Batch) -> Tensor:
        """The result lasts until the next replay."""
        count = len(batch.tokens)
        self._buffers.fill(batch)
        self._graphs[self.sizes[bisect_left(self.sizes, count)]].replay()
        return self._hidden[:count]

    def _pass(self, decoder: Decoder, size: int) -> Callable[[], object]:
        # A new step each time: one kept from the warm-up would hold values derived outside the graph.
        return lambda: self._hidden[:size].copy_(decoder.forward(StaticStep(self._buffers, size)))


class _Recorder:
    """Its graphs never run at the same time, so they share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)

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


class GraphRunner(ProfiledRunner):
    graphs: DecodeGraphs | None = None
    _failed = False

    def allocate(self, blocks: int) -> None:
        self.graphs = None
        torch.cuda.empty_cache()  # the old graphs' pool is of no use to anything else until it goes back to the driver
        super().allocate(blocks)
        if self._failed:
            return
        try:
            graphs = DecodeGraphs(self.decoder, self.device, bucket_sizes(min(self.max_logit_rows, _MOST_ROWS)))
            problem = next(filter(None, (self._mismatch(graphs, size, blocks) for size in graphs.sizes)), None)
        except Exception as error:  # whatever an op does that a capture forbids
            problem = f"capture raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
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
        positions = np.arange(size, dtype=np.int32) % min(self.decoder.length, blocks * block_size)
        table = np.arange(positions.max() // block_size + 1, dtype=np.int32)[::-1]
        text = np.random.default_rng(size).integers(self.decoder.architecture.vocab_size, size=size, dtype=np.int32)
        nothing = np.zeros(0, np.int32)
        return Batch(
            slots=np.arange(size, dtype=np.int32),
            starts=np.arange(size + 1, dtype=np.int32),
            tokens=text[positions],
            positions=positions,
            block_tables=np.tile(table, (len(self.decoder.windows), size, 1)),
            draw_at=nothing,
            score_at=nothing,
            changed_slots=nothing,
        )
