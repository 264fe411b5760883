"""The inputs of a CUDA graph, which stay at fixed addresses."""

import math

import numpy as np
import paddle

from ...batch import Batch
from ...runtime.graphs import pad_states, pad_tables
from ...runtime.memo import StepMemo
from ..step import PaddleStep
from .paged import BLOCK_SIZE, PagedRows, on_host


class DecodeBuffers:
    """For `size` sequences of up to `context` tokens. Padding is at position 0, so it writes nothing to the cache."""

    def __init__(self, size: int, context: int, group: int, spare_state: int | None) -> None:
        self._spare_state = spare_state
        self.states = paddle.zeros([size], "int64"), paddle.full([size], spare_state or 0, "int64")
        self._group = group
        self.tokens = paddle.zeros([size], "int64")
        self.positions = paddle.zeros([size], "int64")
        tables = np.zeros((size, math.ceil(context / BLOCK_SIZE)), np.int32)
        self.rows = PagedRows(np.zeros(size, np.int32), tables, context)

    def fill(self, batch: Batch) -> None:
        """The copies are queued. CUDA has read a source in pageable memory by the time the call returns."""
        size, width = self.rows.tables.shape
        padding = size - len(batch.tokens)
        positions = np.pad(batch.positions, (0, padding))
        self.tokens.copy_(on_host(np.pad(batch.tokens.astype(np.int64), (0, padding))), False)
        self.positions.copy_(on_host(positions.astype(np.int64)), False)
        self.rows.cached.copy_(on_host(positions[:, None]), False)
        self.rows.tables.copy_(on_host(pad_tables(batch, size, width)[self._group]), False)
        if self._spare_state is not None:
            for buffer, states in zip(self.states, pad_states(batch, size, self._spare_state), strict=True):
                buffer.copy_(on_host(states.astype(np.int64)), False)


class StaticStep(PaddleStep):
    """It has no batch, since a graph would freeze whatever was read from one."""

    def __init__(self, buffers: DecodeBuffers) -> None:
        StepMemo.__init__(self)
        self.tokens = buffers.tokens
        self.positions = buffers.positions
        self.rows = buffers.rows
        self.decoding_states = buffers.states
