"""Qwen3-Next, and Qwen3.5 and its successors: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Sequence
from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import DenseMlp, GatedDeltaNet, LayerSpec, Mixer, MlpNames, SparseMlp
from .common import layer_count, read_attention, read_decoder, read_layer_types, read_mlp
from .experts import read_experts, read_router
from .qwen import sparse_layers
from .recurrent import read_scan_shape, read_taps, require_silu

_DEFAULTS = {
    "head_dim": 256,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}


def qwen3_5_text(config: Fields) -> DecoderSpec:
    return _hybrid(config.with_defaults(**_DEFAULTS), [read_mlp(config)] * layer_count(config))


def qwen3_5_moe_text(config: Fields) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS, num_experts=256, num_experts_per_tok=8)
    return _hybrid(config, [_mixture(config, normalise=True)] * layer_count(config))


def qwen3_next(config: Fields) -> DecoderSpec:
    config = config.with_defaults(**_DEFAULTS, num_experts=512, num_experts_per_tok=10)
    dense = read_mlp(config)
    sparse = _mixture(config, normalise=config.flag("norm_topk_prob", True)) if config.values["num_experts"] else dense
    mlps = [sparse if is_sparse else dense for is_sparse in sparse_layers(config)]
    return _hybrid(config, mlps, by_key_head=True)


def _mixture(config: Fields, *, normalise: bool) -> SparseMlp:
    mlp = read_experts(config, read_router(config, normalise=normalise))
    shared = DenseMlp(
        hidden_size=mlp.hidden_size,
        intermediate_size=config.count("shared_expert_intermediate_size"),
        activation=mlp.activation,
        names=MlpNames("mlp.shared_expert"),
        output_gate="mlp.shared_expert_gate",
    )
    return replace(mlp, shared=shared)


def _hybrid(config: Fields, mlps: Sequence[DenseMlp | SparseMlp], *, by_key_head: bool = False) -> DecoderSpec:
    require_silu(config, "hidden_act", "output_gate_type")
    attention = replace(
        read_attention(config, bias=config.flag("attention_bias")),
        qk_norm="each head",
        output_gate=config.flag("attn_output_gate", True),
    )
    delta_net = GatedDeltaNet(
        hidden_size=attention.hidden_size,
        taps=read_taps(config, "linear_conv_kernel_dim"),
        shape=read_scan_shape(
            config, "linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim"
        ),
        by_key_head=by_key_head,
    )
    mixers: dict[str, Mixer] = {"full_attention": attention, "linear_attention": delta_net}
    period = config.count("full_attention_interval", 4)
    kinds = read_layer_types(
        config, mixers, lambda layer: "linear_attention" if (layer + 1) % period else "full_attention"
    )
    model = read_decoder(config, [LayerSpec(mixers[kind], mlp) for kind, mlp in zip(kinds, mlps, strict=True)])
    return replace(model, norm=replace(model.norm, offset=1.0))
