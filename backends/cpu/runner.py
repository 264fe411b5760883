"""Records the decoder's passes, and replays them."""

from typing import Any

from ..batch import Batch, Ints
from ..model import Decoder, Function
from ..runner import Head, Pass, Runner
from .ops import KernelOps
from .program import Matrix, Program


class ReplayRunner(Runner):
    def __init__(self, decoder: Decoder, ops: KernelOps, max_tokens: int, max_logit_rows: int) -> None:
        super().__init__(decoder, max_tokens, max_logit_rows)
        self._ops = ops
        self._put_off: Program | None = None  # the rest of the last pass

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        self._forward, self._logits = self.pass_of(self.decoder), self.head_of(self.decoder.logits)

    def forward(self, batch: Batch) -> Any:
        return self._forward(batch)

    def logits(self, hidden: Matrix, rows: Ints) -> Any:
        return self._logits(hidden, rows)

    def pass_of(self, variant: Decoder) -> Pass:
        ops, max_tokens = self._ops, self.max_tokens
        ops.program = program = Program(ops.library, max_tokens)
        hidden = variant.forward(ops.step)
        program.owner = variant
        # Midway through a prompt, all that is wanted of the last layer is its keys and values.
        caching, rest = program.split_before_last("attend")

        def replay(batch: Batch) -> Any:
            if len(batch.tokens) > max_tokens:
                raise ValueError(f"a batch of {len(batch.tokens)} tokens exceeds the limit of {max_tokens}")
            ops.prepare(batch)
            self._put_off = None if len(batch.draw_at) or len(batch.score_at) else rest
            (caching if self._put_off else program).run()
            return hidden

        return replay

    def head_of(self, function: Function) -> Head:
        ops = self._ops
        ops.program = program = Program(ops.library, self.max_logit_rows)
        selected = program.matrix(program.row_count(), self.decoder.architecture.hidden_size)
        result = function(selected)

        def replay(hidden: Matrix, rows: Ints) -> Any:
            if self._put_off:
                self._put_off.run()
                self._put_off = None
            selected.rows[0] = len(rows)
            selected.values()[:] = ops.select(hidden, rows)
            program.run()
            return ops.to_float(result)

        program.owner = function
        return replay
