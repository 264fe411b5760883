"""Mistral, Ministral and Mixtral."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec, MlpNames
from ..rope import with_query_growth
from .common import read_attention, read_decoder, read_mlp, read_windows, rope_section
from .experts import read_experts, read_router

MIXTRAL_EXPERTS = MlpNames("block_sparse_moe.experts.{}", gate="w1", up="w3", down="w2")

_YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16_384,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def mistral(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, sliding_window=4096)
    attention, mlp = read_attention(config), read_mlp(config)
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in read_windows(config)])


def ministral3(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, head_dim=128, rms_norm_eps=1e-5, rope_parameters=_YARN)
    attention, mlp = read_attention(config), read_mlp(config)
    attention = replace(attention, rope=attention.rope and with_query_growth(attention.rope, rope_section(config)))
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in read_windows(config)])


def mixtral(config: Fields) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2
    )
    attention = read_attention(config)
    router = replace(read_router(config, normalise=True), name="block_sparse_moe.gate")
    mlp = replace(read_experts(config, router, "intermediate_size"), names=MIXTRAL_EXPERTS)
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in read_windows(config)])
