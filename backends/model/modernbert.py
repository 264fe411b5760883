"""ModernBERT: an encoder with norms before its blocks, rope, gated MLPs, and a window in most layers."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from .architecture import Architecture, Transformer
from .encoder import bidirectional_shape
from .linear import Block, ForwardContext, Linear, Updates, unchanged
from .loader import Loader
from .operands import Function, RotaryShape, Tensor, Window
from .ops import Step
from .progress import with_progress
from .rope import Rope
from .site import Axis, Site


@dataclass(frozen=True, kw_only=True)
class ModernBertSpec(Architecture):
    layers: tuple[tuple[Rope, int | None], ...]  # each one's rope, and its `AttentionShape.window`
    heads: int
    intermediate_size: int
    norm_eps: float
    norm_bias: bool
    attention_bias: bool
    mlp_bias: bool

    @property
    def windows(self) -> tuple[Window, ...]:
        return (Window(),)

    def build(self, loader: Loader) -> "ModernBert":
        return ModernBert(self, loader)


class ModernBert(Transformer):
    def __init__(self, spec: ModernBertSpec, loader: Loader) -> None:
        super().__init__(spec, loader)
        body = "model." if "model.final_norm.weight" in loader.weights else ""  # as it is saved under a head
        self._words = loader.embedding(f"{body}embeddings.tok_embeddings", spec.vocab_size, spec.hidden_size)
        self._first_norm = _layer_norm(spec, loader, f"{body}embeddings.norm")
        self._last_norm = _layer_norm(spec, loader, f"{body}final_norm")
        loader.refuse_undeclared(f"{body}embeddings.", f"{body}final_norm.")
        self._layers = [
            loader.layer(f"model.layers.{index}", partial(_layer, spec, loader, index))
            for index in with_progress(range(len(spec.layers)))
        ]

    def forward(self, step: Step, updates: Updates) -> Tensor:
        hidden = self._first_norm(self._words(step))
        for layer in self._layers:
            hidden = layer(hidden, ForwardContext(step, updates))
        return hidden

    def head(self, hidden: Tensor) -> Tensor:
        return self._last_norm(hidden)


def _layer(spec: ModernBertSpec, loader: Loader, index: int) -> Block:
    def linear(name: str, outputs: int, inputs: int, bias: bool) -> Linear:
        return loader.linear(prefix, Site({name: Axis(outputs)}, Axis(inputs), bias))

    ops, prefix = loader.ops, f"model.layers.{index}"
    size, inner = spec.hidden_size, spec.intermediate_size
    rope, window = spec.layers[index]
    shape = bidirectional_shape(size, spec.heads, window)
    attention_norm = _layer_norm(spec, loader, f"{prefix}.attn_norm") if index else unchanged
    qkv = linear("attn.Wqkv", 3 * size, size, spec.attention_bias)
    rotary = loader.rotary(rope, RotaryShape(spec.heads, spec.heads, shape.head_size))
    attend = ops.rotary_attention(rotary, loader.attention(shape))
    output = linear("attn.Wo", size, size, spec.attention_bias)
    mlp_norm = _layer_norm(spec, loader, f"{prefix}.mlp_norm")
    gate_up = linear("mlp.Wi", 2 * inner, size, spec.mlp_bias)
    down = linear("mlp.Wo", size, inner, spec.mlp_bias)

    def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
        queries, keys, values = ops.split(qkv(attention_norm(hidden), context), (size, size, size))
        hidden = ops.add(hidden, output(attend(queries, keys, values, context.step), context))
        gate, up = ops.split(gate_up(mlp_norm(hidden), context), (inner, inner))
        return ops.add(hidden, down(ops.multiply(ops.activate(gate, "gelu"), up), context))

    return forward


def _layer_norm(spec: ModernBertSpec, loader: Loader, name: str) -> Function:
    weight = loader.read(f"{name}.weight", Axis(spec.hidden_size)).astype(np.float32)
    bias = loader.read(f"{name}.bias", Axis(spec.hidden_size)) if spec.norm_bias else np.zeros_like(weight)
    return loader.ops.layer_norm(weight, bias.astype(np.float32), spec.norm_eps)
