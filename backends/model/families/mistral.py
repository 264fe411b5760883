"""Mistral."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec
from .common import read_attention, read_decoder, read_mlp, read_windows


def mistral(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, sliding_window=4096)
    attention, mlp = read_attention(config), read_mlp(config)
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in read_windows(config)])
