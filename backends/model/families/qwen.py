"""Qwen2 and Qwen3."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec, SelfAttention
from ..operands import Window
from .common import layer_count, read_attention, read_decoder, read_mlp, read_windows
from .experts import read_experts, read_router


def qwen2(config: Fields) -> DecoderSpec:
    return _dense(config, replace(read_attention(config), qkv_bias=True))


def qwen3(config: Fields) -> DecoderSpec:
    return _dense(config, _qwen3_attention(config.with_defaults(head_dim=128)))


def qwen3_moe(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_experts_per_tok=8)
    attention, dense = _qwen3_attention(config), read_mlp(config)
    sparse = read_experts(config, read_router(config, normalise=config.flag("norm_topk_prob")))
    layers = [
        LayerSpec(replace(attention, window=window), sparse if is_sparse else dense)
        for window, is_sparse in zip(_windows(config, first_sliding=0), sparse_layers(config), strict=True)
    ]
    return read_decoder(config, layers)


def qwen3_vl_text(config: Fields) -> DecoderSpec:
    return qwen3(config.with_defaults(rope_theta=5e5))


def qwen3_vl_moe_text(config: Fields) -> DecoderSpec:
    config = config.with_defaults(rope_theta=5e5, num_experts_per_tok=4)
    return qwen3_moe(replace(config, values={**config.values, "norm_topk_prob": True}))  # whatever it says


def sparse_layers(config: Fields) -> list[bool]:
    """Whether each layer has experts."""
    dense, every = config.get("mlp_only_layers", list[int], []), config.count("decoder_sparse_step", 1)
    return [layer not in dense and (layer + 1) % every == 0 for layer in range(layer_count(config))]


def _qwen3_attention(config: Fields) -> SelfAttention:
    return replace(read_attention(config, bias=config.flag("attention_bias")), qk_norm="each head")


def _dense(config: Fields, attention: SelfAttention) -> DecoderSpec:
    mlp = read_mlp(config)
    windows = _windows(config, config.get("max_window_layers", int, 28))
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in windows])


def _windows(config: Fields, first_sliding: int) -> list[Window]:
    if not config.flag("use_sliding_window"):
        return [Window()] * layer_count(config)
    return read_windows(config.with_defaults(sliding_window=4096), lambda layer: layer >= first_sliding)
