"""MiniMax M2."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec
from .common import layer_count, read_attention, read_decoder
from .experts import read_biased_router, read_experts
from .mistral import MIXTRAL_EXPERTS


def minimax_m2(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, head_dim=128, rope_theta=5e6, num_experts_per_tok=8)
    if "rotary_dim" in config:  # the half keeps the product with `head_dim` from rounding down
        config = config.with_defaults(
            partial_rotary_factor=(config.count("rotary_dim") + 0.5) / config.count("head_dim")
        )
    attention = replace(read_attention(config), qk_norm="all heads")
    router = replace(
        read_biased_router(config, "block_sparse_moe.gate"), selection_bias="block_sparse_moe.e_score_correction_bias"
    )
    mlp = replace(read_experts(config, router, "intermediate_size"), names=MIXTRAL_EXPERTS)
    return read_decoder(config, [LayerSpec(attention, mlp)] * layer_count(config))
