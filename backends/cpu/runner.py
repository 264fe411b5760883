"""Records the decoder's two passes, and replays them."""

from typing import Any

from ..batch import Batch, Ints
from ..model import Decoder
from ..stepping import Runner
from .ops import KernelOps
from .program import Matrix, Program


class ReplayRunner(Runner):
    def __init__(self, decoder: Decoder, ops: KernelOps, max_tokens: int, max_logit_rows: int) -> None:
        super().__init__(decoder, max_tokens, max_logit_rows)
        self._ops = ops

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        ops = self._ops
        self._layers = ops.program = Program(ops.library, self.max_tokens)
        self._hidden: Matrix = self.decoder.forward(ops.step)
        self._head = ops.program = Program(ops.library, self.max_logit_rows)
        self._selected = self._head.matrix(self._head.row_count(), self._hidden.width)
        self._logits: Matrix = self.decoder.logits(self._selected)

    def forward(self, batch: Batch) -> Matrix:
        if len(batch.tokens) > self.max_tokens:
            raise ValueError(f"a batch of {len(batch.tokens)} tokens exceeds the limit of {self.max_tokens}")
        self._ops.prepare(batch)
        self._layers.run()
        return self._hidden

    def logits(self, hidden: Matrix, rows: Ints) -> Any:
        self._selected.rows[0] = len(rows)
        self._selected.values()[:] = self._ops.select(hidden, rows)
        self._head.run()
        return self._ops.to_float(self._logits)
