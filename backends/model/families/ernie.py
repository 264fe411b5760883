"""ERNIE 4.5, dense and sparse."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec
from .common import layer_count, read_attention, read_decoder, read_mlp
from .experts import read_experts, read_router, with_shared

_DEFAULTS = {"rms_norm_eps": 1e-5, "rope_theta": 5e5, "tie_word_embeddings": True}


def ernie4_5(config: Fields) -> DecoderSpec:
    config = config.with_defaults(head_dim=128, num_key_value_heads=2, **_DEFAULTS)
    bias = config.flag("use_bias")
    attention = replace(read_attention(config, bias=bias), interleaved_rope=True)
    return read_decoder(config, [LayerSpec(attention, read_mlp(config, bias=bias))] * layer_count(config))


def ernie4_5_moe(config: Fields) -> DecoderSpec:
    if config.flag("use_bias"):  # its head would have one too
        raise config.error("use_bias", "is not supported")
    if config.get("moe_norm_min", float, 0) > 1e-6:  # a floor under the sum of the shares, 1e-12 in the releases
        raise config.error("moe_norm_min", "is not supported above 1e-6")
    config = config.with_defaults(num_key_value_heads=4, moe_k=6, moe_num_shared_experts=2, **_DEFAULTS)
    attention, dense = replace(read_attention(config), interleaved_rope=True), read_mlp(config)
    router = replace(
        read_router(config, normalise=True, per_token_field="moe_k"),
        selection_bias="mlp.moe_statics.e_score_correction_bias",
        in_float32=True,
    )
    sparse = with_shared(config, read_experts(config, router), "moe_num_shared_experts")
    count, every = layer_count(config), config.count("moe_layer_interval", 1)
    first, last = config.get("moe_layer_start_index", int, 1), config.get("moe_layer_end_index", int, -1)
    span = range(first, count if last == -1 else last + 1)
    mlps = [sparse if index in span and (index + 1) % every == 0 else dense for index in range(count)]
    return read_decoder(config, [LayerSpec(attention, mlp) for mlp in mlps])
