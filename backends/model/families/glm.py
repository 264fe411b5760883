"""GLM-4, in its two transformers layouts, and the mixtures of GLM-4.5 to 4.7."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec, NormNames
from .common import layer_count, read_attention, read_decoder, read_mlp
from .experts import read_biased_router, read_sparse_after_dense


def glm(config: Fields) -> DecoderSpec:
    return _glm(config, NormNames())


def glm4(config: Fields) -> DecoderSpec:
    return _glm(config, NormNames(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm"))


def glm4_moe(config: Fields) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8,
        rms_norm_eps=1e-5,
        partial_rotary_factor=0.5,
        num_experts_per_tok=8,
        first_k_dense_replace=1,
    )
    attention = replace(
        read_attention(config),
        qkv_bias=config.flag("attention_bias"),
        qk_norm="each head" if config.flag("use_qk_norm") else None,
    )
    mlps = read_sparse_after_dense(config, read_biased_router(config))
    return read_decoder(config, [LayerSpec(attention, mlp) for mlp in mlps])


def _glm(config: Fields, norms: NormNames) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=2, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5
    )
    attention = replace(read_attention(config), qkv_bias=config.flag("attention_bias", True), interleaved_rope=True)
    return read_decoder(config, [LayerSpec(attention, read_mlp(config), norms)] * layer_count(config))
