"""Gemma 4, text only."""

from dataclasses import replace
from typing import Any

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import DenseMlp, MlpNames, RmsNorm, SelfAttention, SparseMlp
from ..layers.gemma4 import Gemma4Layer, LayerInputs
from ..layers.side_by_side import SideBySideMlp
from ..operands import Window
from ..rope import read_rope
from .common import layer_count, read_activation, read_attention, read_decoder, read_mlp, read_windows, rope_section
from .experts import read_router
from .gemma import NORMS, read_soft_cap

_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BY_LAYER = ("head_dim", "num_key_value_heads")


def gemma4_unified_text(config: Fields) -> DecoderSpec:
    config = config.with_defaults(max_position_embeddings=262_144, sliding_window=1024, hidden_size_per_layer_input=0)
    return gemma4_text(config)


def gemma4_text(config: Fields) -> DecoderSpec:
    if config.get("use_bidirectional_attention", str, "vision") != "vision":
        raise config.error("use_bidirectional_attention", "is not supported for text")
    config = config.with_defaults(
        vocab_size=262_144,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        max_position_embeddings=131_072,
        hidden_activation="gelu_pytorch_tanh",
        tie_word_embeddings=True,
        sliding_window=512,
        rope_parameters=_ROPES,
        hidden_size_per_layer_input=256,
    )
    inputs = _layer_inputs(config)
    layers = []
    for index, attention in enumerate(_attentions(config)):
        mlp = read_mlp(config, activation_field="hidden_activation")
        if attention.only_reads and config.flag("use_double_wide_mlp"):
            mlp = replace(mlp, intermediate_size=2 * mlp.intermediate_size)
        layer = Gemma4Layer(attention, mlp, NORMS, index=index, inputs=inputs)
        if config.flag("enable_moe_block"):
            layer = replace(layer, mlp=_beside_experts(config, mlp), norms=replace(NORMS, before_mlp=None))
        layers.append(layer)
    return replace(
        read_decoder(config, layers),
        embedding_scale=config.count("hidden_size") ** 0.5,
        logit_soft_cap=read_soft_cap(config, "final_logit_softcapping"),
        layer_inputs=inputs,
    )


def _attentions(config: Fields) -> list[SelfAttention]:
    """The last layers may read the cache of the last layer of their type before them."""
    *windows, _ = read_windows(config, lambda layer: (layer + 1) % 6 != 0)
    windows.append(Window())  # whatever `layer_types` says, as in transformers
    kinds = ["sliding_attention" if window.size else "full_attention" for window in windows]
    layers = [_attention(_layer_config(config, i, kind), kind, windows[i]) for i, kind in enumerate(kinds)]
    field = "num_kv_shared_layers"
    if (readers := config.get(field, int, 0)) < 0 or set(kinds[: max(len(kinds) - readers, 0)]) != set(kinds):
        raise config.error(field, f"is {readers}, and must leave a layer of each type that has keys of its own")
    first_reader = len(kinds) - readers
    writers = {kind: index for index, kind in enumerate(kinds[:first_reader])}
    for index, kind in enumerate(kinds[first_reader:], first_reader):
        writer = layers[writers[kind]] = replace(layers[writers[kind]], shared_cache=kind)
        if replace(layers[index], shared_cache=kind) != writer:
            raise config.error("per_layer_config", f"gives layer {index} another shape than the cache that it reads")
        layers[index] = replace(writer, only_reads=True)
    return layers


def _layer_config(config: Fields, index: int, kind: str) -> Fields:
    """Releases give the full layers' sizes in fields of their own, and transformers now saves a table."""
    own: dict[str, Any] = {}
    if "per_layer_config" in config:
        table = config.section("per_layer_config")
        for key in (key for key in table.values if key.lstrip("0") == str(index).lstrip("0")):
            entry = table.section(key)
            for name in entry.values:
                if name not in _BY_LAYER:
                    raise entry.error(name, f"cannot differ by layer; these can: {', '.join(_BY_LAYER)}")
                own[name] = entry.count(name)
    elif kind == "full_attention":
        own["head_dim"] = config.count("global_head_dim", 512)
        if config.flag("attention_k_eq_v") and "num_global_key_value_heads" in config:
            own["num_key_value_heads"] = config.count("num_global_key_value_heads")
    return replace(config, values={**config.values, **own})


def _attention(config: Fields, kind: str, window: Window) -> SelfAttention:
    attention = read_attention(config, bias=config.flag("attention_bias"))
    return replace(
        attention,
        scale=1.0,
        rope=read_rope(config, rope_section(config, kind), attention.head_size),
        window=window,
        qk_norm="each head",
        values="normed keys" if config.flag("attention_k_eq_v") and window.size is None else "normed",
    )


def _layer_inputs(config: Fields) -> LayerInputs | None:
    if not config.get("hidden_size_per_layer_input", int, 0):
        return None
    if (vocab_size := config.count("vocab_size_per_layer_input", 262_144)) < config.count("vocab_size"):
        raise config.error("vocab_size_per_layer_input", "is less than vocab_size")
    return LayerInputs(
        hidden_size=config.count("hidden_size"),
        vocab_size=vocab_size,
        layers=layer_count(config),
        size=config.count("hidden_size_per_layer_input"),
        activation=read_activation(config, "hidden_activation"),
    )


def _beside_experts(config: Fields, dense: DenseMlp) -> SideBySideMlp:
    router = read_router(config, normalise=True, per_token_field="top_k_experts")
    sparse = SparseMlp(
        hidden_size=dense.hidden_size,
        intermediate_size=config.count("moe_intermediate_size"),
        activation=dense.activation,
        names=MlpNames("experts.{}"),
        router=replace(router, name="router.proj", expert_scales="router.per_expert_scale"),
    )
    return SideBySideMlp(dense, sparse, RmsNorm(config.number("rms_norm_eps", 1e-6)))
