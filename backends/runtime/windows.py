"""`--attention-window` and `--sink-tokens`: the same model, with narrower layers."""

from dataclasses import replace

from ..errors import StartupError
from ..interface import LoadConfig
from ..model.architecture import Architecture


def narrowed(architecture: Architecture, config: LoadConfig) -> Architecture:
    """A layer whose own window is no wider stays as it was trained, without sinks."""
    window = config.attention_window
    if window is None:
        if config.sink_tokens:
            raise StartupError("--sink-tokens needs --attention-window")
        return architecture
    layers = tuple(
        layer if layer.window and layer.window <= window else replace(layer, window=window, sinks=config.sink_tokens)
        for layer in architecture.layers
    )
    return replace(architecture, layers=layers)
