"""Speculative decoding. A draft token is kept only if the sampler draws it too, so the output never changes."""

from collections.abc import Callable
from dataclasses import replace

from ...checkpoint import Fields
from ...errors import StartupError
from ...interface import LoadConfig
from ...model import Architecture, Decoder
from ..runner import Runner
from .draft_model import DraftModel, read_draft
from .medusa import Medusa
from .ngram import NgramLookup
from .proposer import Proposer
from .speculator import Speculator

__all__ = ["Proposer", "Speculator", "check", "create_proposer", "settled"]


def settled(config: LoadConfig, target: Architecture) -> LoadConfig:
    """The settings without an optional speculation that the model cannot have. Any other such is refused."""
    if config.speculation is None or not target.is_recurrent:
        return config
    if not config.speculation.optional:
        raise StartupError("--speculative does not apply to a model with recurrent layers, which cannot undo a draft")
    return replace(config, speculation=None)


def check(config: LoadConfig, target: Architecture) -> None:
    """Refuse a draft model or Medusa heads by their config alone."""
    if config.speculation is None or config.speculation.path is None:
        return
    if config.speculation.kind == "medusa":
        Fields.read(config.speculation.path / "config.json").count("medusa_num_heads")
    else:
        read_draft(config, config.speculation.path, target)


def create_proposer(
    config: LoadConfig, target: Runner, load_runner: Callable[[LoadConfig, Architecture], Runner]
) -> Proposer | None:
    if config.speculation is None:
        return None
    if config.speculation.path is None:
        return NgramLookup()
    assert isinstance(target.model, Decoder)
    if config.speculation.kind == "medusa":
        return Medusa(config.speculation.path, target.model, target)
    return DraftModel(config, config.speculation.path, target.model.architecture, load_runner)
