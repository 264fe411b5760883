"""Checks at load. A fused operator is used only once it has matched the portable one on the device at hand."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..batch import Batch
from ..model import Attention, AttentionShape, Function, Ops, Rotary, Tensor

F = TypeVar("F")

logger = logging.getLogger(__name__)

_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}  # as shares of the largest value in a row
_TRIAL_WINDOW = 19
_TRIAL_SEQUENCES = 3


class SelfCheck:
    """Each method takes two factories, fused then portable, and calls the one whose result should be used."""

    def __init__(
        self, ops: Ops, upload: Callable[[NDArray[np.float32]], Tensor], download: Callable[[Tensor], NDArray[Any]]
    ) -> None:
        """`upload` makes a tensor of the model's dtype, and `download` a float32 array."""
        self._ops, self._upload, self._download = ops, upload, download
        self._verdicts: dict[Hashable, bool] = {}

    def function(
        self, name: str, fused: Callable[[], Function], portable: Callable[[], Function], *sizes: int
    ) -> Function:
        """For a function of one tensor. `sizes` tell this use from others, and the first is the input's width."""

        def trial(function: Function) -> list[Tensor]:
            return [function(self.random(rows, sizes[0])) for rows in (1, 19)]

        return (fused if self.agree(name, sizes, fused, portable, trial) else portable)()

    def rotary(
        self,
        name: str,
        fused: Callable[[], Rotary],
        portable: Callable[[], Rotary],
        widths: tuple[int, int],
        length: int,
    ) -> Rotary:
        """`widths` are those of the queries and the keys, and `length` that of the table."""

        def trial(rotary: Rotary) -> Sequence[Tensor]:
            count = min(length, 5)
            step = self._ops.prepare(trial_batch([(length - count, count), (0, 1)], self._ops.block_size))
            return rotary(self.random(count + 1, widths[0]), self.random(count + 1, widths[1], seed=1), step)

        return (fused if self.agree(name, None, fused, portable, trial) else portable)()

    def attention(
        self,
        name: str,
        fused: Callable[[AttentionShape], Attention],
        portable: Callable[[AttentionShape], Attention],
        shape: AttentionShape,
    ) -> Attention:
        """Covers fresh prompts, a chunk after cached context beside decoding, and decoding alone."""
        small = replace(shape, group=0, window=shape.window and _TRIAL_WINDOW, sinks=min(shape.sinks, 3))
        size = self._ops.block_size
        long = max(size, 64) + 7
        steps = [[(0, 5), (0, long)], [(5, 1), (long, 21), (0, 3)], [(6, 1), (long + 21, 1), (3, 1)]]

        def trial(attention: Attention) -> Iterator[Tensor]:
            for seed, spans in enumerate(steps if shape.causal else steps[:1]):
                batch = trial_batch(spans, size)
                if seed == 0:
                    attention.allocate(_TRIAL_SEQUENCES * (-(-(long + 22) // size)) + 1)
                widths = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
                fused_input = self.random(len(batch.tokens), sum(widths), seed=seed)
                queries, keys, values = self._ops.split(fused_input, widths)
                yield attention(queries, keys, values, self._ops.prepare(batch))

        agreed = self.agree(name, small, lambda: fused(small), lambda: portable(small), lambda made: list(trial(made)))
        return (fused if agreed else portable)(shape)

    def agree(
        self,
        name: str,
        case: Hashable,
        fused: Callable[[], F],
        portable: Callable[[], F],
        trial: Callable[[F], Sequence[Tensor]],
    ) -> bool:
        """Runs `trial` on both, once for each `case`, or every time if that is None. A failure is a warning."""
        if case is not None and (name, case) in self._verdicts:
            return self._verdicts[name, case]
        expected = [self._download(tensor) for tensor in trial(portable())]
        try:
            results = [self._download(tensor) for tensor in trial(fused())]
            problem = next(filter(None, (self._mismatch(*pair) for pair in zip(results, expected, strict=True))), None)
        except Exception as error:  # vendors raise all kinds, and each means the same here
            problem = f"it raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        if problem:
            logger.warning("%s failed its check at load, so the portable operator runs instead: %s", name, problem)
        self._verdicts[name, case] = not problem
        return not problem

    def random(self, rows: int, width: int, seed: int = 0) -> Tensor:
        return self._upload(np.random.default_rng(seed).standard_normal((rows, width), np.float32))

    def _mismatch(self, result: NDArray[Any], expected: NDArray[Any]) -> str | None:
        if result.shape != expected.shape:
            return f"it gave shape {result.shape}, not {expected.shape}"
        error = (np.abs(result - expected).max(axis=-1) / (np.abs(expected).max(axis=-1) + 1e-6)).max()
        return None if error <= _TOLERANCES[self._ops.precision] else f"it is off by {error:.1%}"


def trial_batch(spans: Sequence[tuple[int, int]], block_size: int, groups: int = 1) -> Batch:
    """Up to three sequences, each given as (first position, tokens), whose blocks interleave."""
    positions = np.concatenate([np.arange(first, first + count) for first, count in spans]).astype(np.int32)
    blocks = np.arange(positions.max() // block_size + 1)
    tables = np.array(
        [
            np.where(blocks * block_size < first + count, blocks * _TRIAL_SEQUENCES + _TRIAL_SEQUENCES - index, 0)
            for index, (first, count) in enumerate(spans)
        ]
    )
    nothing = np.zeros(0, np.int32)
    return Batch(
        slots=np.arange(len(spans), dtype=np.int32),
        starts=np.cumsum([0, *(count for _, count in spans)], dtype=np.int32),
        tokens=np.zeros_like(positions),
        positions=positions,
        block_tables=np.tile(tables.astype(np.int32), (groups, 1, 1)),
        draw_at=nothing,
        score_at=nothing,
        changed_slots=nothing,
    )
