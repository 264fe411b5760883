"""What a correct backend computes: the NumPy model and the shared sampler, on the host."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...backends import LoadConfig, Runner
from ...backends.checkpoint import open_weights
from ...backends.model import DecoderSpec, Loader
from ...backends.model.reference import NumpyOps
from ...backends.runtime.lora import AdaptedPass
from ...backends.runtime.plan import plan_model
from ...backends.runtime.synthetic import synthetic_batch
from ...sampling import Draws, NumpyArrays, SamplingParams, SlotBuffer, rules
from ...sampling.noise import draw_keys

Floats = NDArray[np.float32]

_CHUNK = 256  # a long prompt's scores would not fit in memory at once


class Reference:
    """Follows the settings that change what a model computes, and none that should only change how fast."""

    def __init__(self, config: LoadConfig, length: int) -> None:
        self._config = config
        architecture, self._pooling, _ = plan_model(replace(config, max_model_len=None))
        with open_weights(config.model) as weights:
            self._model = architecture.build(Loader(weights, NumpyOps(block_size=_CHUNK), length, architecture.windows))
        self.windows = architecture.windows
        self._table = np.arange(math.ceil(length / _CHUNK), dtype=np.int32)
        states = [2] * architecture.is_recurrent  # the empty one, and its own
        self._model.allocate([len(self._table)] * len(self.windows) + states)

    @property
    def has_experts(self) -> bool:
        spec = self._model.architecture
        return isinstance(spec, DecoderSpec) and any(site.routing for layer in spec.layers for site in layer.sites)

    @cached_property
    def _adapted(self) -> AdaptedPass:
        adapted = AdaptedPass(Runner(self._model, self._model.length, self._model.length))
        adapted.load(dict(enumerate(self._config.adapters.values(), 1)))
        return adapted

    def logits(self, tokens: Sequence[int], first: int, adapter: int = 0) -> Floats:
        """The rows that predict `tokens[first:]`."""
        inputs = tokens[:-1]
        chunks = [self._hidden(inputs[at : at + _CHUNK], adapter, at) for at in range(0, len(inputs), _CHUNK)]
        return np.array(self._model.head(np.concatenate(chunks)[first - 1 :]), np.float32)

    def kv(self, tokens: Sequence[int]) -> tuple[list[Floats], Floats]:
        """Each cache group's rows for the tokens, and the row of the recurrent state after them, which may be empty."""
        for at in range(0, len(tokens), _CHUNK):
            self._hidden(tokens[at : at + _CHUNK], 0, at)
        assert self._model.stores
        *groups, states = self._model.stores
        blocks = self._table[: math.ceil(len(tokens) / _CHUNK)]
        rows = [group.start_read(blocks, "float32")()[: len(tokens)] for group in groups]
        return rows, states.start_read(np.array([1], np.int32), "float32")()

    def vector(self, tokens: Sequence[int]) -> Floats:
        assert self._pooling is not None
        return self._pooling.pool(self._model.head(self._hidden(tokens, 0)))

    def _hidden(self, tokens: Sequence[int], adapter: int, position: int = 0) -> Any:
        batch = synthetic_batch([(position, len(tokens))], [self._table], len(self.windows), tokens)
        if adapter:
            return self._adapted(replace(batch, adapters=np.array([adapter], np.int32)))
        return self._model.forward(batch, {})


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
