"""The record that describes a decoder. Every supported family is a set of values for it."""

from dataclasses import dataclass
from typing import Literal

from .rope import Rope

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True, kw_only=True)
class Experts:
    count: int
    per_token: int
    intermediate_size: int
    normalise: bool  # whether the chosen experts' shares are rescaled to sum to 1


@dataclass(frozen=True, kw_only=True)
class LayerShape:
    rope: Rope
    window: int | None = None  # a token sees this many tokens, itself included
    sinks: int = 0  # and this many at the start
    experts: Experts | None = None


@dataclass(frozen=True, kw_only=True)
class NormNames:
    """What the checkpoint calls a layer's norms. None where there is no such norm."""

    before_attention: str = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None


@dataclass(frozen=True, kw_only=True)
class EncoderLayout:
    """What a BERT-family checkpoint calls its parts, and the sizes of its extra embeddings."""

    layer: str
    qkv: tuple[str, str, str]
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str
    positions: int = 0
    first_position: int = 0
    token_types: int = 0


@dataclass(frozen=True, kw_only=True)
class Architecture:
    vocab_size: int
    max_length: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_size: int
    layers: tuple[LayerShape, ...]
    activation: Activation
    norm_eps: float
    attention_scale: float
    tied_embeddings: bool
    dtype: str  # what the checkpoint says it was saved in
    overflows_float16: bool = False  # its activations are known to pass 65,504
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    norms: NormNames = NormNames()
    norm_offset: float = 0.0  # added to every norm's weights
    embedding_scale: float = 1.0
    interleaved_rope: bool = False  # pairs are neighbours, not half a head apart
    encoder: EncoderLayout | None = None
