"""Mistral and Mixtral."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec, MlpNames
from .common import read_attention, read_decoder, read_mlp, read_windows
from .experts import read_experts, read_router

MIXTRAL_EXPERTS = MlpNames("block_sparse_moe.experts.{}", gate="w1", up="w3", down="w2")


def mistral(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, sliding_window=4096)
    attention, mlp = read_attention(config), read_mlp(config)
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in read_windows(config)])


def mixtral(config: Fields) -> DecoderSpec:
    config = config.with_defaults(
        num_key_value_heads=8, rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2
    )
    attention = read_attention(config)
    router = replace(read_router(config, normalise=True), name="block_sparse_moe.gate")
    mlp = replace(read_experts(config, router, "intermediate_size"), names=MIXTRAL_EXPERTS)
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in read_windows(config)])
