"""gpt-oss."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec, SparseMlp
from ..operands import ClampedSwiglu
from .common import read_attention, read_decoder, read_windows
from .experts import read_router

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Fields) -> DecoderSpec:
    config = config.with_defaults(
        head_dim=64,
        num_key_value_heads=8,
        num_local_experts=config.count("num_experts", 128),
        num_experts_per_tok=4,
        sliding_window=128,
        rms_norm_eps=1e-5,
        rope_theta=150_000,
        rope_parameters=_YARN,
    )
    attention = replace(read_attention(config, bias=config.flag("attention_bias", True)), learned_sinks=True)
    mlp = SparseMlp(
        hidden_size=attention.hidden_size,
        intermediate_size=config.count("intermediate_size"),
        activation=ClampedSwiglu(limit=config.number("swiglu_limit", 7.0), alpha=config.number("swiglu_alpha", 1.702)),
        bias=True,
        router=replace(read_router(config, normalise=True), name="mlp.router", bias=True),
    )
    windows = read_windows(config, lambda layer: layer % 2 == 0)
    return read_decoder(config, [LayerSpec(replace(attention, window=window), mlp) for window in windows])
