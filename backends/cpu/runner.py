"""Records the decoder's passes, and replays them."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..batch import Batch, Ints
from ..model import Decoder, Function
from ..runtime.runner import Head, Pass, Runner
from .ops import KernelOps
from .program import Matrix, Program


class ReplayRunner(Runner):
    def __init__(self, decoder: Decoder, ops: KernelOps, max_tokens: int, max_logit_rows: int) -> None:
        super().__init__(decoder, max_tokens, max_logit_rows)
        self._ops = ops
        # The rest of the last pass. It is held weakly, since it would keep an unloaded adapter's weights.
        self._put_off: weakref.ref[Program] | None = None

    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        self._forward, self._logits = self.pass_of(self.decoder), self.head_of(self.decoder.logits)

    def forward(self, batch: Batch) -> Any:
        return self._forward(batch)

    def logits(self, hidden: Matrix, rows: Ints) -> Any:
        return self._logits(hidden, rows)

    def pass_of(self, variant: Decoder) -> Pass:
        ops, max_tokens = self._ops, self.max_tokens
        with self._recording(variant, max_tokens) as program:
            hidden = variant.forward(ops.step)
        # Midway through a prompt, all that is wanted of the last layer is its keys and values.
        caching, rest = program.split_before_last("attend")

        def replay(batch: Batch) -> Any:
            if len(batch.tokens) > max_tokens:
                raise ValueError(f"a batch of {len(batch.tokens)} tokens exceeds the limit of {max_tokens}")
            ops.prepare(batch)
            self._put_off = None if len(batch.draw_at) or len(batch.score_at) else weakref.ref(rest)
            (caching if self._put_off else program).run()
            return hidden

        return replay

    def head_of(self, function: Function) -> Head:
        ops = self._ops
        with self._recording(function, self.max_logit_rows) as program:
            selected = program.matrix(program.row_count(), self.decoder.architecture.hidden_size)
            result = function(selected)

        def replay(hidden: Matrix, rows: Ints) -> Any:
            if self._put_off and (rest := self._put_off()):
                rest.run()
                self._put_off = None
            selected.rows[0] = len(rows)
            selected.values()[:] = ops.select(hidden, rows)
            program.run()
            return ops.to_float(result)

        return replay

    @contextmanager
    def _recording(self, owner: object, max_rows: int) -> Iterator[Program]:
        """The ops let go of the program afterwards, so that it and `owner` last no longer than their replay."""
        self._ops.program = program = Program(self._ops.library, max_rows)
        program.owner = owner
        try:
            yield program
        finally:
            del self._ops.program
