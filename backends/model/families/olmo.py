"""OLMo 3 and EXAONE 4, which norm what each block gives rather than what it takes."""

from dataclasses import replace

from ...checkpoint import Fields
from ..decoder import DecoderSpec
from ..layers import LayerSpec, NormNames
from ..rope import read_rope
from .common import read_attention, read_decoder, read_mlp, read_windows, rope_section

_NORMS = NormNames(
    before_mixer=None, after_mixer="post_attention_layernorm", before_mlp=None, after_mlp="post_feedforward_layernorm"
)


def olmo3(config: Fields) -> DecoderSpec:
    config = config.with_defaults(rms_norm_eps=1e-5, rope_theta=5e5, sliding_window=4096)
    full = replace(read_attention(config, bias=config.flag("attention_bias")), qk_norm="all heads")
    local_rope = read_rope(config, rope_section(config, "sliding_attention"), full.head_size)
    mlp = read_mlp(config)
    layers = [
        LayerSpec(replace(full, window=window, rope=local_rope) if window.size else full, mlp, _NORMS)
        for window in read_windows(config, lambda layer: (layer + 1) % 4 != 0)
    ]
    return read_decoder(config, layers)


def exaone4(config: Fields) -> DecoderSpec:
    config = config.with_defaults(num_key_value_heads=32, rms_norm_eps=1e-5, sliding_window=4096)
    attention, mlp = replace(read_attention(config), qk_norm="each head"), read_mlp(config)
    # A model that has a window uses rope only in the layers that slide.
    full = replace(attention, rope=None) if "sliding_window" in config else attention
    windows = read_windows(config, lambda layer: (layer + 1) % config.count("sliding_window_pattern", 4) != 0)
    layers = [LayerSpec(replace(attention, window=window) if window.size else full, mlp, _NORMS) for window in windows]
    return read_decoder(config, layers)
