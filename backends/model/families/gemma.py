"""Gemma 2, and Gemma 3, text only."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec, NormNames
from ..rope import read_rope
from .common import read_attention, read_decoder, read_mlp, read_windows, rope_section

NORMS = NormNames(
    after_mixer="post_attention_layernorm",
    before_mlp="pre_feedforward_layernorm",
    after_mlp="post_feedforward_layernorm",
)


def gemma2(config: Fields) -> DecoderSpec:
    if config.values.get("use_bidirectional_attention"):
        raise config.error("use_bidirectional_attention", "is not supported")
    config = config.with_defaults(
        num_key_value_heads=4,
        head_dim=256,
        hidden_activation="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        sliding_window=4096,
        attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0,
    )
    attention = replace(
        read_attention(config, bias=config.flag("attention_bias")),
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        soft_cap=read_soft_cap(config, "attn_logit_softcapping"),
    )
    mlp = read_mlp(config, activation_field="hidden_activation")
    windows = read_windows(config, lambda layer: layer % 2 == 0)
    model = _read_gemma(config, [LayerSpec(replace(attention, window=window), mlp, NORMS) for window in windows])
    return replace(model, logit_soft_cap=read_soft_cap(config, "final_logit_softcapping"))


def gemma3_text(config: Fields) -> DecoderSpec:
    for name in ("attn_logit_softcapping", "final_logit_softcapping"):
        if config.values.get(name):
            raise config.error(name, "is not supported")
    config = config.with_defaults(
        vocab_size=262_208,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131_072,
        hidden_activation="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        sliding_window=4096,
        rope_theta=1e6,
    )
    full = replace(
        read_attention(config, bias=config.flag("attention_bias")),
        scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        qk_norm="each head",
        causal=not config.flag("use_bidirectional_attention"),
    )
    if not full.causal and "sliding_window" in config:  # EmbeddingGemma's is the span of both sides together
        config = replace(config, values={**config.values, "sliding_window": config.count("sliding_window") // 2 + 1})
    local_rope = read_rope(config, rope_section(config, "sliding_attention"), full.head_size, "rope_local_base_freq")
    mlp = read_mlp(config, activation_field="hidden_activation")
    period = config.count("sliding_window_pattern", 6)
    layers = [
        LayerSpec(replace(full, window=window, rope=local_rope) if window.size else full, mlp, NORMS)
        for window in read_windows(config, lambda layer: (layer + 1) % period != 0)
    ]
    return _read_gemma(config, layers)


def read_soft_cap(config: Fields, field: str) -> float | None:
    return config.number(field) if field in config else None


def _read_gemma(config: Fields, layers: list[LayerSpec]) -> DecoderSpec:
    model = read_decoder(config, layers)
    return replace(
        model,
        norm=replace(model.norm, offset=1.0),
        embedding_scale=model.hidden_size**0.5,
        overflows_float16=True,
    )
