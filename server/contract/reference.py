"""What a correct backend computes: the NumPy model and the shared sampler, on the host."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ...backends.checkpoint import open_weights, read_architecture
from ...backends.model import Decoder
from ...backends.model.reference import NumpyOps
from ...backends.selfcheck import trial_batch
from ...sampling import Draws, NumpyArrays, SamplingParams, SlotBuffer, rules
from ...sampling.noise import draw_keys

Floats = NDArray[np.float32]


class Reference:
    def __init__(self, model: Path, length: int) -> None:
        ops = NumpyOps(block_size=length)
        with open_weights(model) as weights:
            self._decoder = Decoder(read_architecture(model), weights, ops, length)
        self._decoder.allocate(4)

    def logits(self, tokens: Sequence[int], first: int) -> Floats:
        """The rows that predict `tokens[first:]`."""
        batch = trial_batch([(0, len(tokens) - 1)], self._decoder.length, len(self._decoder.windows))
        batch.tokens[:] = tokens[:-1]
        return np.array(self._decoder.logits(self._decoder.forward(batch)[first - 1 :]), np.float32)


def draws_for(prompt: Sequence[int], output: Sequence[int], params: SamplingParams) -> Draws:
    """A row for each token of the output."""
    slots = SlotBuffer.allocate(1, len(prompt) + len(output))
    slots.assign(0, params, [*prompt, *output], prompt_length=len(prompt))
    return Draws(NumpyArrays(), slots, slots, np.zeros(len(output), np.int32), len(prompt) + np.arange(len(output)))


def processed(logits: Floats, draws: Draws) -> Floats:
    """After every rule, temperature included."""
    logits = logits.copy()
    for rule in (*rules.BEFORE_TEMPERATURE, rules.temperature):
        rule(logits, draws)
    return logits


def noise(draws: Draws, vocab_size: int) -> Floats:
    keys = draw_keys(draws.host.seed[draws.slots], draws.host.choice[draws.slots], draws.output_lengths)
    return np.asarray(draws.arrays.gumbel(keys, vocab_size))
