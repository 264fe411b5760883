"""From a `config.json` to an `Architecture`, one function for each model family."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

from ...checkpoint.fields import Fields
from ..architecture import Activation, Architecture, Experts, LayerShape, NormNames
from ..rope import read_rope
from . import encoders

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}


def read_architecture(folder: Path) -> Architecture:
    config = Fields.read(folder / "config.json")
    family = config.get("model_type", str)
    if family not in FAMILIES:
        raise config.error("model_type", f"is {family!r}; supported: {', '.join(FAMILIES)}")
    if "quantization_config" in config:
        raise config.error("quantization_config", "is set; use a checkpoint in bf16, fp16 or fp32")
    return FAMILIES[family](config)


def _llama(config: Fields) -> Architecture:
    bias = config.flag("attention_bias")
    return replace(_common(config), qkv_bias=bias, output_bias=bias, mlp_bias=config.flag("mlp_bias"))


def _mistral(config: Fields) -> Architecture:
    config = config.with_defaults(num_key_value_heads=8, sliding_window=4096)
    return _windowed(_common(config), config, lambda layer: True)


def _qwen2(config: Fields) -> Architecture:
    return replace(_qwen(config), qkv_bias=True)


def _qwen3(config: Fields) -> Architecture:
    bias = config.flag("attention_bias")
    return replace(_qwen(config.with_defaults(head_dim=128)), qk_norm=True, qkv_bias=bias, output_bias=bias)


def _qwen3_moe(config: Fields) -> Architecture:
    bias, every = config.flag("attention_bias"), config.count("decoder_sparse_step", 1)
    experts = Experts(
        count=config.count("num_local_experts" if "num_local_experts" in config else "num_experts"),
        per_token=config.count("num_experts_per_tok", 8),
        intermediate_size=config.count("moe_intermediate_size"),
        normalise=config.flag("norm_topk_prob"),
    )
    if experts.per_token > experts.count:
        raise config.error("num_experts_per_tok", f"exceeds the {experts.count} experts")
    base = _qwen(Fields(config.file, {**config.values, "max_window_layers": 0}))
    dense = config.get("mlp_only_layers", list[int], [])
    layers = tuple(
        layer if index in dense or (index + 1) % every else replace(layer, experts=experts)
        for index, layer in enumerate(base.layers)
    )
    return replace(base, layers=layers, qk_norm=True, qkv_bias=bias, output_bias=bias)


def _gemma3(config: Fields) -> Architecture:
    tied = config.flag("tie_word_embeddings", True)
    text = config.section("text_config")
    return _gemma3_text(text.with_defaults(tie_word_embeddings=tied, dtype=_saved_dtype(config)))


def _gemma3_text(config: Fields) -> Architecture:
    for name in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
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
    ropes, period = _rope_section(config), config.count("sliding_window_pattern", 6)
    base = _common(config, ropes.section("full_attention") if "full_attention" in ropes else ropes, "hidden_activation")
    base = _windowed(base, config, lambda layer: (layer + 1) % period != 0)
    local = read_rope(config, ropes.section("sliding_attention"), base.head_size, "rope_local_base_freq")
    return replace(
        base,
        layers=tuple(replace(layer, rope=local) if layer.window else layer for layer in base.layers),
        attention_scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        qk_norm=True,
        norms=NormNames(
            after_attention="post_attention_layernorm",
            before_mlp="pre_feedforward_layernorm",
            after_mlp="post_feedforward_layernorm",
        ),
        norm_offset=1.0,
        overflows_float16=True,
        embedding_scale=base.hidden_size**0.5,
    )


def _phi3(config: Fields) -> Architecture:
    config = config.with_defaults(rms_norm_eps=1e-5, original_max_position_embeddings=4096)
    return _windowed(_common(config), config, lambda layer: True)


def _glm(config: Fields) -> Architecture:
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=2, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5
    )
    return replace(_common(config), qkv_bias=config.flag("attention_bias", True), interleaved_rope=True)


def _glm4(config: Fields) -> Architecture:
    norms = NormNames(after_attention="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
    return replace(_glm(config), norms=norms)


def _ernie4_5(config: Fields) -> Architecture:
    bias = config.flag("use_bias")
    config = config.with_defaults(
        head_dim=128, num_key_value_heads=2, rms_norm_eps=1e-5, rope_theta=5e5, tie_word_embeddings=True
    )
    return replace(_common(config), qkv_bias=bias, output_bias=bias, mlp_bias=bias, interleaved_rope=True)


FAMILIES: dict[str, Callable[[Fields], Architecture]] = {
    "llama": _llama,
    "mistral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3_moe": _qwen3_moe,
    "gemma3": _gemma3,
    "gemma3_text": _gemma3_text,
    "phi3": _phi3,
    "glm": _glm,
    "glm4": _glm4,
    "ernie4_5": _ernie4_5,
    "bert": encoders.bert,
    "distilbert": encoders.distilbert,
    "roberta": encoders.roberta,
    "xlm-roberta": encoders.roberta,
}


def _common(config: Fields, rope_section: Fields | None = None, activation_field: str = "hidden_act") -> Architecture:
    hidden_size, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise config.error("num_key_value_heads", f"is {kv_heads}, which does not divide the {heads} attention heads")
    if not config.flag("is_causal", True):
        raise config.error("is_causal", "is false, and a decoder that attends both ways is not supported")
    activation = config.get(activation_field, str, "silu")
    if activation not in _ACTIVATIONS:
        raise config.error(activation_field, f"is {activation!r}; supported: {', '.join(_ACTIVATIONS)}")
    rope = read_rope(config, rope_section or _rope_section(config), head_size)
    return Architecture(
        vocab_size=config.count("vocab_size"),
        max_length=max(config.count("max_position_embeddings"), rope.max_length or 0),
        hidden_size=hidden_size,
        intermediate_size=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        layers=(LayerShape(rope=rope),) * config.count("num_hidden_layers"),
        activation=_ACTIVATIONS[activation],
        norm_eps=config.number("rms_norm_eps", 1e-6),
        attention_scale=head_size**-0.5,
        tied_embeddings=config.flag("tie_word_embeddings"),
        dtype=_saved_dtype(config),
    )


def _qwen(config: Fields) -> Architecture:
    if not config.flag("use_sliding_window"):
        return _common(config)
    first = config.get("max_window_layers", int, 28)
    return _windowed(_common(config), config.with_defaults(sliding_window=4096), lambda layer: layer >= first)


def _windowed(base: Architecture, config: Fields, slides: Callable[[int], bool]) -> Architecture:
    """`slides` is the family's rule for a config that does not list its `layer_types`."""
    if "sliding_window" not in config:
        return base
    sliding: Sequence[bool] = [slides(index) for index in range(len(base.layers))]
    if "layer_types" in config:
        kinds = config.get("layer_types", list[Literal["full_attention", "sliding_attention"]])
        if len(kinds) != len(base.layers):
            raise config.error("layer_types", f"has {len(kinds)} entries for {len(base.layers)} layers")
        sliding = [kind == "sliding_attention" for kind in kinds]
    window = config.count("sliding_window")
    layers = zip(base.layers, sliding, strict=True)
    return replace(base, layers=tuple(replace(layer, window=window) if on else layer for layer, on in layers))


def _rope_section(config: Fields) -> Fields:
    return config.section("rope_scaling" if config.values.get("rope_scaling") else "rope_parameters")


def _saved_dtype(config: Fields) -> str:
    return str(config.get("dtype", str, config.get("torch_dtype", str, "float32")))
