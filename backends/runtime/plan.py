"""What the settings and a model's small files decide, before any weights are read."""

from typing import NamedTuple

from ..checkpoint.sentence import SentenceSettings
from ..interface import LoadConfig
from ..model import Architecture, Window
from ..model.families import read_architecture
from . import embed
from .sizing import context_length
from .windows import narrowed


class ModelPlan(NamedTuple):
    architecture: Architecture  # as it is to be served
    pooling: SentenceSettings | None  # None where it generates
    length: int  # of the longest context

    @property
    def whole_prompts(self) -> bool:
        return self.pooling is not None and embed.needs_whole_prompts(self.pooling, self.architecture)

    @property
    def held_windows(self) -> tuple[Window, ...]:
        """What each cache group must hold of a sequence. A prompt that comes whole is held whole."""
        windows = self.architecture.windows
        return (Window(),) * len(windows) if self.whole_prompts else windows


def plan_model(config: LoadConfig) -> ModelPlan:
    architecture = read_architecture(config.model)
    pooling = embed.settings_for(config, architecture)
    if pooling:
        architecture = embed.for_embedding(architecture, pooling)
    return ModelPlan(narrowed(architecture, config), pooling, context_length(config, architecture.max_length))
