"""Checks at load. A fused operator is used only once it has matched the portable one on the device at hand."""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.quantized import Quantized, Weight
from ..errors import one_line
from ..model import (
    AddNorm,
    Attention,
    AttentionShape,
    EagerOps,
    Experts,
    ExpertWeights,
    Function,
    Ops,
    Rotary,
    Routing,
    Tensor,
)
from .synthetic import TRIAL_SEQUENCES, trial_batch, trial_shape

F = TypeVar("F")

logger = logging.getLogger(__name__)

_TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}  # as shares of the largest value in a row
_TRIAL_EXPERTS = 3
_TRIAL_OUTPUTS = 512


class SelfCheck:
    """Each method takes two factories, fused then portable, and calls the one whose result should be used."""

    def __init__(
        self,
        ops: Ops,
        upload: Callable[[NDArray[np.float32]], Tensor],
        download: Callable[[Tensor], NDArray[Any]],
        guard: Callable[[str], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        """`upload` makes a tensor of the model's dtype, and `download` a float32 array.

        Each check runs within `guard`, which gets its name, and may end the load if the device did not survive it.
        """
        self._ops = ops
        self._guard = guard
        self._upload = upload
        self._download = download
        self._verdicts: dict[Hashable, bool] = {}

    def function(
        self, name: str, fused: Callable[[], Function], portable: Callable[[], Function], *sizes: int
    ) -> Function:
        """Checks a function of one tensor, once for each set of `sizes`. The first is the input's width."""

        def trial(function: Function) -> list[Tensor]:
            return [function(self.random(rows, sizes[0])) for rows in (1, 19)]

        return (fused if self.agree(name, sizes, fused, portable, trial) else portable)()

    def add_norm(self, name: str, fused: Callable[[], AddNorm], portable: Callable[[], AddNorm], width: int) -> AddNorm:
        """Checks both the norm and the sum, once for each width."""

        def trial(add_norm: AddNorm) -> list[Tensor]:
            pairs = (add_norm(self.random(rows, width), self.random(rows, width, seed=1)) for rows in (1, 19))
            return [tensor for pair in pairs for tensor in pair]

        return (fused if self.agree(name, width, fused, portable, trial) else portable)()

    def rotary(
        self,
        name: str,
        fused: Callable[[], Rotary],
        portable: Callable[[], Rotary],
        widths: tuple[int, int],
        length: int,
    ) -> Rotary:
        """Checks a rotary at both ends of its table of `length` rows. `widths` are the queries' and the keys'."""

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
        """Checks attention on fresh prompts, a chunk after cached context beside decoding, and decoding alone."""
        small = trial_shape(shape)
        size = self._ops.block_size
        long = max(size, 64) + 7
        steps = [[(0, 5), (0, long)], [(5, 1), (long, 21), (0, 3)], [(6, 1), (long + 21, 1), (3, 1)]]

        def trial(attention: Attention) -> Iterator[Tensor]:
            for seed, chunks in enumerate(steps if shape.causal else steps[:1]):
                batch = trial_batch(chunks, size)
                if seed == 0:
                    attention.allocate(TRIAL_SEQUENCES * (-(-(long + 22) // size)) + 1)
                widths = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
                fused_input = self.random(len(batch.tokens), sum(widths), seed=seed)
                queries, keys, values = self._ops.split(fused_input, widths)
                yield attention(queries, keys, values, self._ops.prepare(batch))

        agreed = self.agree(name, small, lambda: fused(small), lambda: portable(small), lambda made: list(trial(made)))
        return (fused if agreed else portable)(shape)

    def experts(
        self,
        name: str,
        fused: Callable[[ExpertWeights], Experts],
        portable: Callable[[ExpertWeights], Experts],
        weights: ExpertWeights,
        tokens: Sequence[int] = (1, 19),
    ) -> Experts:
        """Checks a layer's first few experts, once for each size of expert, on each number of `tokens`.

        They stand between two experts that are not held, and each token passes over one of them all.
        """
        ops = self._ops
        assert isinstance(ops, EagerOps)
        count = min(len(weights.held), _TRIAL_EXPERTS)
        biases = tuple(stack[:count] for stack in weights.biases)
        few = ExpertWeights(weights.gate_up[:count], weights.down[:count], range(1, count + 1), biases)
        routing = Routing(experts=count + 2, per_token=count + 1, normalise=False)
        route = EagerOps.router(ops, routing)
        hidden_size = weights.down.shape[1]

        def trial(experts: Experts) -> list[Tensor]:
            return [
                experts(self.random(rows, hidden_size), route(self.random(rows, routing.experts, seed=1)))
                for rows in tokens
            ]

        agreed = self.agree(name, (few.down.shape, bool(biases)), lambda: fused(few), lambda: portable(few), trial)
        return (fused if agreed else portable)(weights)

    def packed(
        self,
        name: str,
        product: Callable[[Quantized, Weight | None], Function],
        matrix: Quantized,
        bias: Weight | None,
        inputs: Callable[[int], NDArray[np.float32]] | None = None,
    ) -> bool:
        """Whether a packed product agrees with the widened one, on the first rows of the first matrix of its kind.

        `inputs` gives so many tokens' activations, where random ones will not do.
        """
        rows = slice(_TRIAL_OUTPUTS)
        few, their_bias = matrix.rows(rows), None if bias is None else bias[rows]

        def trial(function: Function) -> list[Tensor]:
            return [function(self._upload(inputs(n)) if inputs else self.random(n, matrix.inputs)) for n in (1, 19)]

        case = few.layout, few.shape, bias is None
        return self.agree(
            name, case, lambda: product(few, their_bias), lambda: self._ops.linear(few.dense(), their_bias), trial
        )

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
        problem = self.problem(name, lambda: trial(fused()), lambda: trial(portable()))
        if problem:
            logger.warning("%s failed its check at load, so the portable operator runs instead: %s", name, problem)
        self._verdicts[name, case] = not problem
        return not problem

    def problem(
        self, name: str, tried: Callable[[], Sequence[Tensor]], reference: Callable[[], Sequence[Tensor]]
    ) -> str | None:
        """How the results of `tried` differ from the reference's, if they do. Only the reference's errors escape."""
        with self._guard(name):
            expected = [self._download(tensor) for tensor in reference()]
            try:
                pairs = zip([self._download(tensor) for tensor in tried()], expected, strict=True)
                return next(filter(None, (self._mismatch(*pair) for pair in pairs)), None)
            except Exception as error:  # vendors raise all kinds, and each means the same here
                return f"it raised {type(error).__name__}: {one_line(error)}"

    def random(self, rows: int, width: int, seed: int = 0) -> Tensor:
        return self._upload(np.random.default_rng(seed).standard_normal((rows, width), np.float32))

    def _mismatch(self, result: NDArray[Any], expected: NDArray[Any]) -> str | None:
        if result.shape != expected.shape:
            return f"it gave shape {result.shape}, not {expected.shape}"
        error = (np.abs(result - expected).max(axis=-1) / (np.abs(expected).max(axis=-1) + 1e-6)).max()
        return None if error <= _TOLERANCES[self._ops.precision] else f"it is off by {error:.1%}"
