"""`--attention-window` and `--sink-tokens`: the same model, with narrower layers."""

from collections.abc import Callable
from dataclasses import replace

from ..errors import StartupError
from ..interface import LoadConfig
from ..model import Architecture, DecoderSpec, Window


def narrowed(architecture: Architecture, config: LoadConfig) -> Architecture:
    """Gives the operator's window to each layer, except those whose own is no wider."""
    size = config.attention_window
    if size is None:
        if config.sink_tokens:
            raise StartupError("--sink-tokens needs --attention-window")
        return architecture
    if not isinstance(architecture, DecoderSpec):
        raise StartupError("--attention-window applies to decoders only, and this model is an encoder")
    if architecture.is_recurrent:
        raise StartupError("--attention-window does not apply to a model with recurrent layers, which forget no token")
    return with_windows(
        architecture, lambda own: own if own.size and own.size <= size else Window(size, config.sink_tokens)
    )


def with_windows(spec: DecoderSpec, change: Callable[[Window], Window]) -> DecoderSpec:
    layers = (
        replace(layer, mixer=replace(attention, window=change(attention.window)))
        if (attention := layer.attention)
        else layer
        for layer in spec.layers
    )
    return replace(spec, layers=tuple(layers))
