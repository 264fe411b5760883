"""GLM-4, in its two transformers layouts."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec, NormNames
from .common import layer_count, read_attention, read_decoder, read_mlp


def glm(config: Fields) -> DecoderSpec:
    return _glm(config, NormNames())


def glm4(config: Fields) -> DecoderSpec:
    return _glm(config, NormNames(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"))


def _glm(config: Fields, norms: NormNames) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=2, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5
    )
    attention = replace(read_attention(config), qkv_bias=config.flag("attention_bias", True), interleaved_rope=True)
    return read_decoder(config, [LayerSpec(attention, read_mlp(config), norms)] * layer_count(config))
