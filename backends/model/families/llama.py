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


def smollm3(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=4, rope_theta=2e6, tie_word_embeddings=True)
    attention = read_attention(config, bias=config.flag("attention_bias"))
    mlp = read_mlp(config, bias=config.flag("mlp_bias"))
    count = layer_count(config)
    interval = config.count("no_rope_layer_interval", 4)
    # Despite its name, the field has a 1 for each layer that has rope.
    has_rope = config.get("no_rope_layers", list[int], [(index + 1) % interval for index in range(count)])
    if len(has_rope) < count:
        raise config.error("no_rope_layers", f"has {len(has_rope)} entries for {count} layers")
    windows = read_windows(config, lambda layer: config.flag("use_sliding_window") and not has_rope[layer])
    layers = [
        LayerSpec(replace(attention, window=window, rope=attention.rope if has_rope[index] else None), mlp)
        for index, window in enumerate(windows)
    ]
    return read_decoder(config, layers)


def granite(config: Fields) -> DecoderSpec:
    attention = read_attention(config, bias=config.flag("attention_bias"))
    layer = LayerSpec(
        replace(attention, scale=config.number("attention_multiplier", 1)),
        read_mlp(config, bias=config.flag("mlp_bias")),
        residual_scale=config.number("residual_multiplier", 1),
    )
    return replace(
        read_decoder(config, [layer] * layer_count(config)),
        embedding_scale=config.number("embedding_multiplier", 1),
        logit_scale=1 / config.number("logits_scaling", 1),
    )


def seed_oss(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=8, head_dim=128)
    attention = replace(
        read_attention(config),
        qkv_bias=config.flag("attention_bias", True),
        output_bias=config.flag("attention_out_bias"),
    )
    mlp = read_mlp(config, bias=config.flag("mlp_bias"))
    return read_decoder(config, [LayerSpec(attention, mlp)] * layer_count(config))
