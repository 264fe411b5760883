"""The check at load that the kernels read each kind of packed matrix as `Quantized.dense` does."""

import logging
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.quantized import Quantized
from ..runtime.synthetic import trial_batch
from .codes import GROUP, Codes
from .library import Library
from .program import KernelStep, Matrix, Program

logger = logging.getLogger(__name__)

_OUTPUTS = 40  # more than a panel
_ROWS = 5  # some that are taken together, and one alone
_TOLERANCE = 1e-3  # as a share of the largest value


class CodesCheck:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._verdicts: dict[Hashable, bool] = {}

    def passes(self, matrix: Quantized, codes: Codes) -> bool:
        """Tries the first rows of the first matrix of each kind. A failure is a warning."""
        kind = (matrix.layout, codes.zero, codes.zeros.data is None, codes.zeros.type)
        if kind not in self._verdicts:
            expected = matrix.rows(slice(_OUTPUTS)).dense()
            if not np.isfinite(expected).all():
                return False  # nothing can be learnt from it, and widening keeps what it holds
            self._verdicts[kind] = self._agrees(codes._replace(outputs=len(expected)), expected)
            if not self._verdicts[kind]:
                logger.warning(
                    "the kernel for %d-bit weights in groups of %d failed its check at load, so they are widened",
                    matrix.bits,
                    matrix.group_size,
                )
        return self._verdicts[kind]

    def _agrees(self, codes: Codes, weights: NDArray[np.float32]) -> bool:
        program = Program(self._library, max(_ROWS, codes.outputs))
        step = KernelStep()
        batch = trial_batch([(0, codes.outputs)], self._library.block_size)
        batch.tokens[:] = range(codes.outputs)
        step.fill(batch)
        embedded = program.matrix(step.rows, codes.inputs)
        program.record("embed_codes", step.struct, 0, codes, 1.0, embedded)

        rows = np.array([_ROWS], np.int64)
        inputs, blocks = program.matrix(rows, codes.inputs), program.matrix(rows, codes.inputs)
        products = program.matrix(rows, codes.outputs)
        inputs.values()[:] = exact_inputs(_ROWS, codes.inputs, codes.order)
        program.record("codes_inputs", inputs, codes, blocks.data)
        program.record("codes_matmul", blocks.data, codes, None, products)
        program.run()
        # Not by `@`, which would start the threads of NumPy's BLAS.
        return _is_near(embedded, weights) and _is_near(products, np.einsum("ri,oi->ro", inputs.values(), weights))


def exact_inputs(rows: int, width: int, order: NDArray[np.int32] | None) -> NDArray[np.float32]:
    """Random inputs that rounding to bytes leaves as they are, so that any error is the kernel's."""
    inputs = np.random.default_rng(0).integers(-63, 64, (rows, width)).astype(np.float32)
    inputs[:, ::GROUP] = 127
    inputs[:, 1::GROUP] = 0
    return inputs if order is None else inputs[:, np.argsort(order)]


def _is_near(result: Matrix, expected: NDArray[np.float32]) -> bool:
    return bool(np.abs(result.values() - expected).max() <= _TOLERANCE * np.abs(expected).max())
