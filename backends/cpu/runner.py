"""Records the model's passes, and replays them."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any

from ..batch import Batch, Ints
from ..model import Decoder, Function, ImageRows, Transformer, Updates
from ..runtime.runner import Head, ImagePass, Pass, Runner
from .ops import KernelOps
from .program import Matrix, Program
from .recurrence import STATE_KERNELS


class _Deferred:
    """The end of the last pass, if it was left out because no hidden states were wanted. A head runs it after all."""

    def __init__(self) -> None:
        self._program: weakref.ref[Program] | None = None  # weak, since it would keep an unloaded adapter's weights

    def set(self, program: Program | None) -> None:
        self._program = None if program is None else weakref.ref(program)

    def run(self) -> None:
        if self._program and (program := self._program()):
            program.run()
        self._program = None


class ReplayRunner(Runner):
    """Its passes and heads do not refer back to it, so dropping it frees the weights with no garbage collection."""

    def __init__(self, model: Transformer, ops: KernelOps, max_tokens: int, max_logit_rows: int) -> None:
        super().__init__(model, max_tokens, max_logit_rows)
        self._ops = ops
        self._deferred = _Deferred()
        self._replayer = partial(_replayer, ops, self._deferred, max_tokens)

    def allocate(self, blocks: Sequence[int]) -> None:
        super().allocate(blocks)
        self._forward = self.pass_of({})
        self._head = self.head_of(self.model.head)

    def forward(self, batch: Batch) -> Any:
        return self._forward(batch)

    def head(self, hidden: Matrix, rows: Ints) -> Any:
        return self._head(hidden, rows)

    def pass_of(self, updates: Updates) -> Pass:
        with self._ops.recording((self.model, updates), self.max_tokens) as program:
            hidden = self.model.forward(self._ops.step, updates)
        return self._replayer(program, hidden)

    def image_pass_of(self, updates: Updates) -> ImagePass:
        model, ops, max_tokens, replayer = self.model, self._ops, self.max_tokens, self._replayer
        assert isinstance(model, Decoder)
        recorded: dict[tuple[int, ...], tuple[ImageRows, Pass]] = {}  # by the widths of the rows that a step has

        def run(batch: Batch, rows: ImageRows) -> Any:
            widths = tuple(array.shape[1] for array in rows.tensors)
            if widths not in recorded:
                with ops.recording((model, updates), max_tokens) as program:
                    inputs = rows.map(lambda array: program.matrix(ops.step.rows, array.shape[1]))
                    hidden = model.forward_with_images(ops.step, updates, inputs)
                recorded[widths] = inputs, replayer(program, hidden)
            inputs, replay = recorded[widths]
            for matrix, array in zip(inputs.tensors, rows.tensors, strict=True):
                matrix.data[: len(array), : matrix.width] = array
            return replay(batch)

        return run

    def head_of(self, function: Function) -> Head:
        ops = self._ops
        deferred = self._deferred
        with ops.recording(function, self.max_logit_rows) as program:
            selected = program.matrix(program.row_count(), self.model.architecture.hidden_size)
            result = function(selected)

        def replay(hidden: Matrix, rows: Ints) -> Any:
            deferred.run()
            selected.rows[0] = len(rows)
            selected.values()[:] = ops.select(hidden, rows)
            program.run()
            return ops.to_float(result)

        return replay


def _replayer(ops: KernelOps, deferred: _Deferred, max_tokens: int, program: Program, hidden: Matrix) -> Pass:
    # Midway through a prompt, nothing is wanted after the last write to the cache.
    caching, rest = program.split_after_last(("store_kv", *STATE_KERNELS))

    def replay(batch: Batch) -> Any:
        if len(batch.tokens) > max_tokens:
            raise ValueError(f"a batch of {len(batch.tokens)} tokens exceeds the limit of {max_tokens}")
        ops.prepare(batch)
        wanted = len(batch.draw_at) or len(batch.score_at)
        deferred.set(None if wanted else rest)
        (program if wanted else caching).run()
        return hidden

    return replay
