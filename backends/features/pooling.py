"""Embeddings: a step that pools each prompt's hidden states into one vector, and samples nothing."""

from dataclasses import replace

import numpy as np

from ...sampling import Arrays, HostSlots
from ..batch import Batch, SlotResult
from ..checkpoint import Architecture
from ..checkpoint.sentence import SentenceSettings, read_sentence_settings
from ..errors import StartupError
from ..interface import LoadConfig
from ..runner import Pass, Runner


def settings_for(config: LoadConfig, architecture: Architecture) -> SentenceSettings | None:
    """None where the model is to generate."""
    if config.task == "generate":
        if architecture.encoder:
            raise StartupError("this model is an encoder, and cannot generate; leave out --task generate")
        return None
    settings = read_sentence_settings(config.model, architecture.hidden_size)
    if settings is None and (architecture.encoder or config.task == "embed"):
        settings = SentenceSettings(modes=("mean",) if architecture.encoder else ("lasttoken",), normalise=True)
    if settings is not None and config.speculation and config.speculation.path:
        raise StartupError("--speculative does not apply to an embedding model")
    if architecture.encoder and (config.adapters or config.dynamic_adapters):
        raise StartupError("--lora-modules and --lora-dir apply to decoders only, and this model is an encoder")
    if settings is not None and config.attention_window and settings.needs_whole_prompts(architecture):
        raise StartupError("--attention-window does not apply to a model that pools over whole prompts")
    return settings


def headless(architecture: Architecture, settings: SentenceSettings | None) -> Architecture:
    """An embedding model needs no output head, and its checkpoint often has none."""
    if settings is None:
        return architecture
    length = min(architecture.max_length, settings.max_length or architecture.max_length)
    return replace(architecture, tied_embeddings=True, max_length=length)


class Pooler:
    def __init__(self, settings: SentenceSettings, runner: Runner, forward: Pass, arrays: Arrays) -> None:
        self._settings, self._forward, self._arrays = settings, forward, arrays
        self._states, self._rows_at_once = runner.head_of(runner.decoder.norm), runner.max_logit_rows
        self._last_only = settings.modes == ("lasttoken",)

    def __call__(self, batch: Batch, slots: HostSlots) -> list[SlotResult]:
        hidden = self._forward(batch)
        if not len(batch.draw_at):
            return []
        rows = batch.draw_at if self._last_only else np.arange(len(batch.tokens), dtype=np.int32)
        parts = np.split(rows, range(self._rows_at_once, len(rows), self._rows_at_once))
        states = np.concatenate([self._arrays.download(self._states(hidden, part)).copy() for part in parts])
        prompts = states[:, None] if self._last_only else np.split(states, batch.starts[1:-1])
        results = []
        for slot, prompt in zip(batch.token_slots[batch.draw_at].tolist(), prompts, strict=True):
            vector = self._settings.pool(prompt)
            error = None if np.isfinite(vector).all() else "the model's hidden states are not finite numbers"
            results.append(SlotResult(slot, vector=vector, finish_reason="stop", error=error))
        return results
