"""LFM2: short convolutions, with attention in some layers."""

from collections.abc import Sequence
from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import (
    AttentionNames,
    DenseMlp,
    LayerSpec,
    Mixer,
    MlpNames,
    NormNames,
    RmsNorm,
    ShortConvolution,
    SparseMlp,
)
from .common import layer_count, read_attention, read_decoder, read_layer_types, read_mlp
from .experts import read_experts, read_router
from .recurrent import read_taps

_ATTENTION = AttentionNames(output="out_proj", query_norm="q_layernorm", key_norm="k_layernorm")
_MLP = MlpNames("feed_forward", gate="w1", up="w3", down="w2")
_NORMS = NormNames(before_mixer="operator_norm", before_mlp="ffn_norm")


def lfm2(config: Fields) -> DecoderSpec:
    size = config.count("block_ff_dim" if "block_ff_dim" in config else "intermediate_size")
    config = config.with_defaults(block_ffn_dim_multiplier=1.0)
    if config.flag("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in config:
            multiple = config.count("block_multiple_of", 256)
            size = -(-int(config.number("block_ffn_dim_multiplier") * size) // multiple) * multiple
    mlp = DenseMlp(hidden_size=config.count("hidden_size"), intermediate_size=size, activation="silu", names=_MLP)
    return _lfm(config, [mlp] * layer_count(config))


def lfm2_moe(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_experts=32, num_experts_per_tok=4, moe_intermediate_size=1792)
    router = read_router(config, normalise=config.flag("norm_topk_prob", True))
    router = replace(
        router,
        routing=replace(router.routing, scores="sigmoid"),
        name="feed_forward.gate",
        selection_bias="feed_forward.expert_bias" if config.flag("use_expert_bias", True) else None,
        scale=config.number("routed_scaling_factor", 1),
    )
    dense = replace(read_mlp(config), names=_MLP)
    sparse = replace(read_experts(config, router), names=replace(_MLP, block="feed_forward.experts.{}"))
    first_sparse = config.get("num_dense_layers", int, 2)
    return _lfm(config, [dense if layer < first_sparse else sparse for layer in range(layer_count(config))])


def _lfm(config: Fields, mlps: Sequence[DenseMlp | SparseMlp]) -> DecoderSpec:
    config = config.with_defaults(rope_theta=1e6, conv_L_cache=3)
    attention = replace(read_attention(config), qk_norm="each head", names=_ATTENTION)
    convolution = ShortConvolution(
        hidden_size=attention.hidden_size, taps=read_taps(config, "conv_L_cache"), bias=config.flag("conv_bias")
    )
    mixers: dict[str, Mixer] = {"full_attention": attention, "conv": convolution}
    attending = config.get("full_attn_idxs", list[int], range(len(mlps)))
    kinds = read_layer_types(config, mixers, lambda layer: "full_attention" if layer in attending else "conv")
    return replace(
        read_decoder(config, [LayerSpec(mixers[kind], mlp, _NORMS) for kind, mlp in zip(kinds, mlps, strict=True)]),
        norm=RmsNorm(config.number("norm_eps", 1e-5)),
        norm_name="model.embedding_norm",
        tied_embeddings=config.flag("tie_embedding", config.flag("tie_word_embeddings", True)),
    )
