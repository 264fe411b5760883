"""Nemotron-H, and Nemotron 3. A layer is one block, always called `mixer`: Mamba2, attention, an MLP or experts."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import AttentionNames, DenseMlp, ExpertLatent, LayerSpec, Mamba2, MlpNames, NormNames, RmsNorm, SparseMlp
from .common import MAX_LAYERS, read_attention, read_decoder
from .experts import read_biased_router
from .recurrent import read_scan_shape, read_taps, require_silu

_NORMS = NormNames(before_mixer="norm", before_mlp="norm")
_Infinity = dict[Literal["__float__"], Literal["Infinity"]]


def nemotron_h(config: Fields) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=config.count("attention_head_dim", 128),
        n_groups=8,
        mamba_num_heads=128,
        ssm_state_size=128,
        mamba_head_dim=64,
        conv_kernel=4,
        n_routed_experts=8,
        num_experts_per_tok=2,
    )
    field = "layers_block_type" if "layers_block_type" in config else "hybrid_override_pattern"
    kinds = config.get(field, list[str] | str)
    if len(kinds) > MAX_LAYERS:
        raise config.error(field, f"has {len(kinds)} layers, over the limit of {MAX_LAYERS}")
    if unknown := sorted(set(kinds).difference(_LAYERS)):
        raise config.error(field, f"has {unknown[0]!r}; supported: {', '.join(_LAYERS)}")
    layers = {kind: _LAYERS[kind](config) for kind in dict.fromkeys(kinds)}
    return replace(
        read_decoder(config, [layers[kind] for kind in kinds]),
        norm=RmsNorm(config.number("layer_norm_epsilon", 1e-5)),
        embedding_name="model.embeddings",
        norm_name="model.norm_f",
        tied_embeddings=None if config.flag("tie_word_embeddings") else False,  # transformers never ties them
    )


def _mamba(config: Fields) -> LayerSpec:
    require_silu(config, "mamba_hidden_act")
    mixer = Mamba2(
        hidden_size=config.count("hidden_size"),
        taps=read_taps(config, "conv_kernel"),
        shape=read_scan_shape(config, "n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim"),
        bias=config.flag("use_bias"),
        convolution_bias=config.flag("use_conv_bias", True),
        step_limits=_step_limits(config),
    )
    return LayerSpec(mixer, None, _NORMS)


def _attention(config: Fields) -> LayerSpec:
    attention = read_attention(config)  # transformers gives it no bias, whatever `attention_bias` says
    return LayerSpec(replace(attention, rope=None, names=AttentionNames(block="mixer")), None, _NORMS)


def _dense(config: Fields) -> LayerSpec:
    return LayerSpec(None, _mlp(config, "intermediate_size", "mixer"), _NORMS)


def _sparse(config: Fields) -> LayerSpec:
    shared = _mlp(config, "moe_shared_expert_intermediate_size", "mixer.shared_experts")
    latent = None
    if "moe_latent_size" in config:
        if shared.bias:
            raise config.error("mlp_bias", "is not supported together with moe_latent_size")
        latent = ExpertLatent(config.count("moe_latent_size"), "mixer.fc1_latent_proj", "mixer.fc2_latent_proj")
    mlp = SparseMlp(
        hidden_size=shared.hidden_size,
        intermediate_size=config.count("moe_intermediate_size"),
        activation=shared.activation,
        names=MlpNames("mixer.experts.{}"),
        router=read_biased_router(config, "mixer.gate"),
        shared=shared,
        latent=latent,
    )
    return LayerSpec(None, mlp, _NORMS)


def _mlp(config: Fields, size_field: str, block: str) -> DenseMlp:
    if (activation := config.get("mlp_hidden_act", str, "relu2")) != "relu2":
        raise config.error("mlp_hidden_act", f"is {activation!r}; supported: relu2")
    return DenseMlp(
        hidden_size=config.count("hidden_size"),
        intermediate_size=config.count(size_field),
        activation="squared_relu",
        bias=config.flag("mlp_bias"),
        names=MlpNames(block),
    )


def _step_limits(config: Fields) -> tuple[float, float]:
    """Releases spell "no limit" as Infinity, as 1e308, or as the object that transformers writes for infinity."""
    low, high = config.get("time_step_limit", tuple[float, float | _Infinity], (0.0, math.inf))
    if isinstance(high, dict) or high > 1e30:
        high = math.inf
    if not 0 <= low <= high:
        raise config.error("time_step_limit", f"must rise from 0 or more, and is {low} to {high}")
    return low, high


# By the letters of `hybrid_override_pattern`, and by the old and the new words of `layers_block_type`.
_LAYERS: dict[str, Callable[[Fields], LayerSpec]] = {
    **dict.fromkeys(("M", "mamba", "linear_attention"), _mamba),
    **dict.fromkeys(("*", "attention", "full_attention"), _attention),
    **dict.fromkeys(("-", "mlp"), _dense),
    **dict.fromkeys(("E", "moe"), _sparse),
}
