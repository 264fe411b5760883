"""Speculative decoding. A draft token is kept only if the sampler draws it too, so the output never changes."""

from collections.abc import Callable

from ...checkpoint import Architecture
from ...interface import LoadConfig
from ...runner import Runner
from .draft_model import DraftModel
from .medusa import Medusa
from .ngram import NgramLookup
from .proposer import Proposer
from .speculator import Speculator

__all__ = ["Proposer", "Speculator", "create_proposer"]


def create_proposer(
    config: LoadConfig, target: Runner, load_runner: Callable[[LoadConfig, Architecture], Runner]
) -> Proposer | None:
    if config.speculation is None:
        return None
    if config.speculation.path is None:
        return NgramLookup()
    if config.speculation.kind == "medusa":
        return Medusa(config.speculation.path, target)
    return DraftModel(config, config.speculation.path, target, load_runner)
