"""BERT-family encoders. Attention sees a whole prompt, and uses the paged cache only as working space."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from ..checkpoint import Weight
from .architecture import Architecture, Transformer
from .linear import Block, ForwardContext, Linear, Updates
from .loader import Loader
from .operands import AttentionShape, Function, Tensor, Window
from .ops import Step
from .progress import with_progress
from .site import Axis, Site

_FARTHEST_OFFSET = 128  # any beyond it falls in the last bucket


@dataclass(frozen=True, kw_only=True)
class EncoderNames:
    """What a checkpoint calls its layers, and their modules."""

    layer: str
    qkv: tuple[str, str, str]
    output: str
    attention_norm: str
    up: str
    down: str
    mlp_norm: str


@dataclass(frozen=True, kw_only=True)
class EncoderSpec(Architecture):
    names: EncoderNames
    layer_count: int
    heads: int
    intermediate_size: int
    norm_eps: float
    positions: int  # rows of the position embedding
    first_position: int = 0
    token_types: int = 0
    offset_buckets: int = 0  # MPNet's: scores gain a learned bias for how far the key is from the query

    @property
    def windows(self) -> tuple[Window, ...]:
        return (Window(),)

    def build(self, loader: Loader) -> "Encoder":
        return Encoder(self, loader)


class Encoder(Transformer):
    def __init__(self, spec: EncoderSpec, loader: Loader) -> None:
        super().__init__(spec, loader)

        def table(name: str, rows: int) -> Weight:
            return loader.read(f"embeddings.{name}.weight", Axis(rows), Axis(spec.hidden_size)).astype(np.float32)

        self._words = loader.embedding("embeddings.word_embeddings", spec.vocab_size, spec.hidden_size)
        positions = table("position_embeddings", spec.positions)[spec.first_position :]
        self._types = None
        if spec.token_types:  # a single text is all of the first type, so only a pair's second text adds anything
            types = table("token_type_embeddings", spec.token_types)
            positions += types[0]
            self._types = self.ops.lookup(types - types[0], "token_types") if spec.token_types > 1 else None
        self._positions = self.ops.lookup(positions, "positions")
        self._norm = _layer_norm(spec, loader, "embeddings.LayerNorm")
        loader.refuse_undeclared("embeddings.")
        prefixes = [f"{spec.names.layer}.{index}" for index in range(spec.layer_count)]
        build = partial(_layer, spec, loader, _attention_shape(spec, loader))
        self._layers = [loader.layer(name, partial(build, name)) for name in with_progress(prefixes)]

    def forward(self, step: Step, updates: Updates) -> Tensor:
        hidden = self.ops.add(self._words(step), self._positions(step))
        hidden = self._norm(self.ops.add(hidden, self._types(step)) if self._types else hidden)
        for layer in self._layers:
            hidden = layer(hidden, ForwardContext(step, updates))
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        return hidden  # the last layer ends in a norm


def bidirectional_shape(hidden_size: int, heads: int, window: int | None = None) -> AttentionShape:
    size = hidden_size // heads
    return AttentionShape(
        heads=heads, kv_heads=heads, head_size=size, scale=size**-0.5, window=window, group=0, causal=False
    )


def _attention_shape(spec: EncoderSpec, loader: Loader) -> AttentionShape:
    shape = bidirectional_shape(spec.hidden_size, spec.heads)
    if not spec.offset_buckets:
        return shape
    table = loader.read("encoder.relative_attention_bias.weight", Axis(spec.offset_buckets), Axis(spec.heads))
    biases = table.astype(np.float32)[_offset_buckets(spec.offset_buckets)].T
    return replace(shape, offset_biases=tuple(map(tuple, biases.tolist())))


def _offset_buckets(count: int) -> list[int]:
    """The bucket of each offset. Each direction has half of them: one for each near offset, then ever wider ones."""
    half, near = count // 2, count // 4

    def bucket(distance: int) -> int:
        if distance < near:
            return distance
        return min(near + int(math.log2(distance / near) / math.log2(_FARTHEST_OFFSET / near) * near), half - 1)

    return [bucket(abs(offset)) + half * (offset > 0) for offset in range(-_FARTHEST_OFFSET, _FARTHEST_OFFSET + 1)]


def _layer(spec: EncoderSpec, loader: Loader, shape: AttentionShape, prefix: str) -> Block:
    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return loader.linear(prefix, Site({name: Axis(outputs)}, Axis(inputs), bias=True))

    ops = loader.ops
    names = spec.names
    size = spec.hidden_size
    qkv = [linear(name, size, size) for name in names.qkv]
    attend = loader.attention(shape)
    output = linear(names.output, size, size)
    attention_norm = _layer_norm(spec, loader, f"{prefix}.{names.attention_norm}")
    up = linear(names.up, spec.intermediate_size, size)
    down = linear(names.down, size, spec.intermediate_size)
    mlp_norm = _layer_norm(spec, loader, f"{prefix}.{names.mlp_norm}")

    def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
        queries, keys, values = (project(hidden, context) for project in qkv)
        hidden = attention_norm(ops.add(hidden, output(attend(queries, keys, values, context.step), context)))
        return mlp_norm(ops.add(hidden, down(ops.activate(up(hidden, context), "gelu"), context)))

    return forward


def _layer_norm(spec: EncoderSpec, loader: Loader, name: str) -> Function:
    keys = ("gamma", "beta") if f"{name}.gamma" in loader.weights else ("weight", "bias")  # the first BERTs' names
    weight, bias = (loader.read(f"{name}.{key}", Axis(spec.hidden_size)).astype(np.float32) for key in keys)
    return loader.ops.layer_norm(weight, bias, spec.norm_eps)
