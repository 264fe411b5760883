"""What a correct backend computes: the NumPy model and the shared sampler, on the host."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends import LoadConfig, Runner
from ...backends.checkpoint import open_weights
from ...backends.model import Decoder, Encoder
from ...backends.model.families import read_architecture
from ...backends.model.reference import NumpyOps
from ...backends.runtime import embed, windows
from ...backends.runtime.lora import AdaptedPass
from ...backends.runtime.selfcheck import trial_batch
from ...sampling import Draws, NumpyArrays, SamplingParams, SlotBuffer, rules
from ...sampling.noise import draw_keys

Floats = NDArray[np.float32]


class Reference:
    """Follows the settings that change what a model computes, and none that should only change how fast."""

    def __init__(self, config: LoadConfig, length: int) -> None:
        self._config, self._length = config, length
        architecture = read_architecture(config.model)
        self._pooling = embed.settings_for(config, architecture)
        architecture = windows.narrowed(embed.headless(architecture, self._pooling), config)
        with open_weights(config.model) as weights:
            kind = Encoder if architecture.encoder else Decoder
            self._decoder = kind(architecture, weights, NumpyOps(block_size=length), length)
        self._decoder.allocate(4)

    @cached_property
    def _adapted(self) -> AdaptedPass:
        adapted = AdaptedPass(Runner(self._decoder, self._length, self._length))
        adapted.load(dict(enumerate(self._config.adapters.values(), 1)))
        return adapted

    def logits(self, tokens: Sequence[int], first: int, adapter: int = 0) -> Floats:
        """The rows that predict `tokens[first:]`."""
        return np.array(self._decoder.logits(self._hidden(tokens[:-1], adapter)[first - 1 :]), np.float32)

    def vector(self, tokens: Sequence[int]) -> Floats:
        assert self._pooling is not None
        return self._pooling.pool(self._decoder.norm(self._hidden(tokens, 0)))

    def _hidden(self, tokens: Sequence[int], adapter: int) -> Any:
        batch = trial_batch([(0, len(tokens))], self._length, len(self._decoder.windows))
        batch = replace(batch, tokens=np.array(tokens, np.int32), adapters=np.array([adapter], np.int32))
        return self._adapted(batch) if adapter else self._decoder.forward(batch)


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
