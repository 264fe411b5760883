"""The logprobs that a request is told about. They never affect the draw."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import truncation
from .arrays import MASKED, Array
from .draws import Draws

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for an impossible token; JSON has no infinity


class TokenLogprobs(NamedTuple):
    """One token's logprob, and the best alternatives at its position."""

    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # (token id, logprob), best first


def reported_distribution(logits: Array, draws: Draws) -> Array:
    """Log-softmax of the raw logits, as changed by `temp_scaled_logprobs` and `top_p_normalized_logprobs`."""
    arrays = draws.arrays
    if draws.host.temp_scaled_logprobs[draws.slots].any():
        temperature = draws.column(draws.device.temperature)
        logits = logits / arrays.where(
            draws.column(draws.device.temp_scaled_logprobs) & (temperature > 0), temperature, 1.0
        )
    if draws.host.top_p_normalized_logprobs[draws.slots].any():
        floor = truncation.top_p(logits, draws, truncation.open_floor(draws))
        floor = arrays.where(draws.column(draws.device.top_p_normalized_logprobs), floor, MASKED)
        logits = arrays.where(logits >= floor, logits, MASKED)
    return arrays.log_softmax(logits)


def pack(distribution: Array, tokens: Array, draws: Draws) -> Array:
    """One float row per draw: the token's logprob, then the best logprobs, then their ids."""
    arrays = draws.arrays
    parts = [arrays.take(distribution, tokens)]
    if count := min(int(draws.host.logprob_count[draws.slots].max()), distribution.shape[1]):
        values, ids = arrays.top(distribution, count)
        parts += [values, arrays.to_float(ids)]
    return arrays.concat(parts)


def unpack(packed: NDArray[Any], counts: NDArray[Any]) -> list[TokenLogprobs]:
    """Read the rows that `pack` made, keeping `counts[i]` alternatives in row `i`."""
    width = packed.shape[1] // 2
    values = np.fmax(packed[:, : width + 1], LOWEST_LOGPROB).tolist()
    ids = packed[:, width + 1 :].astype(np.int64).tolist()
    return [
        TokenLogprobs(row[0], tuple(zip(row_ids[:count], row[1:], strict=False)))
        for row, row_ids, count in zip(values, ids, counts.tolist(), strict=True)
    ]
