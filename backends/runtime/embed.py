"""Embeddings and classification: a step that pools each prompt's hidden states into one vector, and samples nothing."""

import logging
from dataclasses import replace

import numpy as np

from ...sampling import Arrays, HostSlots
from ..batch import Batch, Ints, SlotResult
from ..checkpoint import read_config
from ..checkpoint.classifier import read_classifier
from ..checkpoint.heads import other_head, task_head
from ..checkpoint.sentence import SentenceSettings, read_sentence_settings
from ..errors import CheckpointError, StartupError
from ..interface import LoadConfig
from ..model import Architecture, DecoderSpec
from .runner import Pass, Runner

logger = logging.getLogger(__name__)


def settings_for(config: LoadConfig, architecture: Architecture) -> SentenceSettings | None:
    """How the model embeds or classifies, or None where it is to generate."""
    is_encoder = not _is_causal(architecture)
    classifier = read_classifier(config.model, config.task)
    if config.task == "auto" and not classifier:
        _refuse_unused_head(config, is_encoder)
    if config.task == "generate":
        if is_encoder:
            raise StartupError("this model is an encoder, and cannot generate; leave out --task generate")
        return None
    settings = classifier or read_sentence_settings(config.model, architecture.hidden_size)
    if settings is None and (is_encoder or config.task != "auto"):
        settings = SentenceSettings(modes=("mean",) if is_encoder else ("lasttoken",), normalise=True)
    if settings is not None and config.speculation and config.speculation.path:
        raise StartupError("--speculative does not apply to an embedding model or a classifier")
    if is_encoder and (config.adapters or config.dynamic_adapters):
        raise StartupError("--lora-modules and --lora-dir apply to decoders only, and this model is an encoder")
    if is_encoder and config.decode_context_parallel_size > 1:
        raise StartupError("--decode-context-parallel-size applies to decoders only, and this model is an encoder")
    if settings is not None and config.attention_window and needs_whole_prompts(settings, architecture):
        raise StartupError("--attention-window does not apply to a model that pools over whole prompts")
    return settings


def needs_whole_prompts(settings: SentenceSettings, architecture: Architecture) -> bool:
    return not (_is_causal(architecture) and settings.last_token_only)


def _is_causal(architecture: Architecture) -> bool:
    return isinstance(architecture, DecoderSpec) and architecture.is_causal


def _refuse_unused_head(config: LoadConfig, is_encoder: bool) -> None:
    if head := task_head(config.model) or other_head(config.model, encoder=is_encoder):
        generate = "" if is_encoder else ", or --task generate if it has a language-model head too"
        raise CheckpointError(
            f"{config.model}: this checkpoint answers with {head}, which slotserve does not run; "
            f"give --task embed for the hidden states beneath it{generate}"
        )


def warn_of_own_code(config: LoadConfig) -> None:
    """Warns of a model's own code, which can make a decoder attend both ways with no sign in its config."""
    if "AutoModel" in read_config(config.model).section("auto_map"):
        logger.warning("this model brings its own code (auto_map), which is not run; its vectors may differ without it")


def for_embedding(architecture: Architecture, settings: SentenceSettings) -> Architecture:
    """The model within the settings' length, and without the output head, which its checkpoint often lacks."""
    if isinstance(architecture, DecoderSpec):
        architecture = replace(architecture, has_head=False)
    return replace(
        architecture, max_length=min(architecture.max_length, settings.max_length or architecture.max_length)
    )


class Pooler:
    def __init__(self, settings: SentenceSettings, runner: Runner, forward: Pass, arrays: Arrays) -> None:
        self._settings = settings
        self._runner = runner
        self._forward = forward
        self._arrays = arrays
        settings.pool(np.ones((1, runner.model.architecture.hidden_size), np.float32))  # reads any dense layers

    def __call__(self, batch: Batch, slots: HostSlots) -> list[SlotResult]:
        hidden = self._forward(batch)
        if not len(batch.draw_at):
            return []
        rows = self._only_rows(batch)
        one_each = rows is not None
        at_once = self._runner.max_logit_rows
        if rows is None:
            rows = np.arange(len(batch.tokens), dtype=np.int32)
        parts = np.split(rows, range(at_once, len(rows), at_once))
        states = np.concatenate([self._arrays.download(self._runner.head(hidden, part)).copy() for part in parts])
        prompts = states[:, None] if one_each else np.split(states, batch.starts[1:-1])
        results = []
        for slot, prompt in zip(batch.token_slots[batch.draw_at].tolist(), prompts, strict=True):
            vector = self._settings.pool(prompt)
            error = None if np.isfinite(vector).all() else "the model's hidden states are not finite numbers"
            results.append(SlotResult(slot, vector=vector, finish_reason="stop", error=error))
        return results

    def _only_rows(self, batch: Batch) -> Ints | None:
        """Each prompt's row, where no other is pooled."""
        if self._settings.last_token_only:
            return batch.draw_at
        return batch.starts[:-1] if self._settings.modes == ("cls",) else None
