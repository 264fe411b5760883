"""The two halves of a draw, between which a program's own processors run."""

from typing import NamedTuple

import numpy as np

from . import rules, truncation
from .arrays import Array
from .draws import Draws


class Picked(NamedTuple):
    """A token for each row, on the device."""

    tokens: Array  # `[rows, 1]` integers
    summary: Array  # `[1, 2 * rows]` floats: each id, then each id's logit. float32 holds ids up to 2**24 exactly


class Stages:
    """Both halves, built from the array primitives. `Arrays` that fuse them into kernels also subclass this."""

    def penalize(self, logits: Array, draws: Draws) -> None:
        """Apply `min_tokens`, the biases and the penalties in place."""
        for rule in rules.BEFORE_TEMPERATURE:
            rule(logits, draws)

    def pick(self, logits: Array, draws: Draws) -> Picked:
        """Apply the temperature and the floors, and draw. A device with its own `token_ids` gets the ids there too."""
        arrays = draws.arrays
        rules.temperature(logits, draws)
        tokens = _draw(logits, draws)
        if not arrays.shares_host_memory:
            _store(tokens, draws)
        parts = (arrays.to_float(tokens), arrays.take(logits, tokens))
        return Picked(tokens, arrays.concat([part.reshape((1, -1)) for part in parts]))


def _draw(logits: Array, draws: Draws) -> Array:
    arrays = draws.arrays
    noisy = draws.host.temperature[draws.slots] > 0
    if not noisy.any():
        return arrays.argmax(logits)
    floor = truncation.lowest_kept(logits, draws)
    return arrays.draw(logits, floor, arrays.upload(draws.noise_keys()), draws.per_row(noisy))


def _store(tokens: Array, draws: Draws) -> None:
    """Write each id after its row's tokens. A sequence that fills its row has no next step, and is left out."""
    arrays = draws.arrays
    rows = np.flatnonzero(draws.lengths < draws.host.token_ids.shape[1])
    if len(rows):
        places = arrays.upload(np.stack([rows, draws.slots[rows], draws.lengths[rows]]).astype(np.int64))
        arrays.assign(draws.device.token_ids, (places[1], places[2]), arrays.to_int32(tokens)[places[0]][:, 0])
