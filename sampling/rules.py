"""The rules that edit logits before a draw. Each leaves the rows that do not use it exactly as they were."""

from typing import Protocol

import numpy as np

from .arrays import Array
from .draws import Draws

# Far milder than a grammar's mask, so a grammar that allows only the end token still gets it.
TOO_EARLY = -1e10


class LogitsProcessor(Protocol):
    def __call__(self, logits: Array, draws: Draws) -> None:
        """Edit float32 `[rows, vocabulary]` logits in place. Return at once if no row needs it."""


def min_tokens(logits: Array, draws: Draws) -> None:
    """Bar the stop ids of rows whose output is still too short."""
    early = draws.output_lengths < draws.host.min_tokens[draws.slots]
    counts = np.where(early, draws.host.stop_count[draws.slots], 0).astype(np.int64)
    if width := int(counts.max()):
        arrays = draws.arrays
        barred = arrays.arange(width)[None, :] < draws.per_row(counts)
        arrays.add_at(logits, draws.table(draws.device.stop_ids, width), arrays.to_float(barred) * TOO_EARLY)


def logit_bias(logits: Array, draws: Draws) -> None:
    """Add each row's biases. The unused entries of its table add 0 to token 0."""
    if width := int(draws.host.bias_count[draws.slots].max()):
        ids = draws.table(draws.device.bias_ids, width)
        values = draws.table(draws.device.bias_values, width)
        draws.arrays.add_at(logits, ids, values)


def repetition_penalty(logits: Array, draws: Draws) -> None:
    """Scale the logits of the tokens in the prompt or the output, once each."""
    if (draws.host.repetition_penalty[draws.slots] != 1).any():
        arrays = draws.arrays
        penalty = draws.column(draws.device.repetition_penalty)
        seen, _ = draws.history(with_prompt=True)
        values = arrays.take(logits, seen)
        arrays.put(logits, seen, arrays.where(values < 0, values * penalty, values / penalty))


def frequency_penalty(logits: Array, draws: Draws) -> None:
    """Subtract the penalty for each time that a token is in the output."""
    if (draws.host.frequency_penalty[draws.slots] * draws.output_lengths).any():
        seen, real = draws.history(with_prompt=False)
        draws.arrays.add_at(logits, seen, draws.arrays.to_float(real) * -draws.column(draws.device.frequency_penalty))


def presence_penalty(logits: Array, draws: Draws) -> None:
    """Subtract the penalty from the tokens in the output, once each."""
    if (draws.host.presence_penalty[draws.slots] * draws.output_lengths).any():
        arrays = draws.arrays
        seen, real = draws.history(with_prompt=False)
        # A row with no output yet is all padding, which repeats its last prompt token.
        penalty = arrays.where(real[:, :1], draws.column(draws.device.presence_penalty), 0.0)
        arrays.put(logits, seen, arrays.take(logits, seen) - penalty)


def temperature(logits: Array, draws: Draws) -> None:
    """Divide by the temperature, except in greedy rows."""
    asked = draws.host.temperature[draws.slots]
    if ((asked != 0) & (asked != 1)).any():
        divisor = draws.column(draws.device.temperature)
        draws.arrays.divide(logits, draws.arrays.where(divisor > 0, divisor, 1.0))


BEFORE_TEMPERATURE: tuple[LogitsProcessor, ...] = (
    min_tokens,
    logit_bias,
    repetition_penalty,
    frequency_penalty,
    presence_penalty,
)
