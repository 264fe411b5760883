"""Llama, and the families that differ from it in a setting or two."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec
from .common import layer_count, read_attention, read_decoder, read_mlp, read_windows


def llama(config: Fields) -> DecoderSpec:
    attention = read_attention(config, bias=config.flag("attention_bias"))
    mlp = read_mlp(config, bias=config.flag("mlp_bias"))
    return read_decoder(config, [LayerSpec(attention, mlp)] * layer_count(config))


def phi3(config: Fields) -> DecoderSpec:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    attention, mlp = read_attention(config), read_mlp(config)
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in read_windows(config)])


def ernie4_5(config: Fields) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=2, rms_norm_eps=1e-5, rope_theta=5e5, tie_word_embeddings=True
    )
    bias = config.flag("use_bias")
    attention = replace(read_attention(config, bias=bias), interleaved_rope=True)
    return read_decoder(config, [LayerSpec(attention, read_mlp(config, bias=bias))] * layer_count(config))
