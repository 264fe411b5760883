"""BERT-family encoders. They run as a decoder does, and the cache is only their attention's working space."""

from collections.abc import Iterator

import numpy as np

from ..checkpoint import Weights
from .architecture import Architecture, EncoderLayout
from .decoder import Decoder, unchanged
from .loader import Parts
from .ops import Attention, AttentionShape, Function, Ops, Step, Tensor


class Encoder(Decoder):
    def __init__(self, architecture: Architecture, weights: Weights, ops: Ops, length: int) -> None:
        model, layout, parts = architecture, architecture.encoder, Parts(architecture, weights, ops)
        assert layout is not None
        self.architecture, self.ops, self.length = architecture, ops, length
        self.windows, self.layers, self.replayable = ((None, 0),), [], False

        def table(name: str, rows: int) -> np.ndarray:
            return weights.read(f"embeddings.{name}_embeddings.weight", rows, model.hidden_size)

        self.embedding = ops.embedding(table("word", model.vocab_size), 1.0)
        places = table("position", layout.positions)[layout.first_position :].astype(np.float32)
        if layout.token_types:  # a single text is all of the first type
            places += table("token_type", layout.token_types)[0].astype(np.float32)
        self._places, self._first_norm = ops.lookup(places, "positions"), _layer_norm(parts, "embeddings.LayerNorm")
        self._blocks = [_Block(parts, layout, f"{layout.layer}.{index}") for index in range(len(model.layers))]
        self.norm = self.head = unchanged

    def attentions(self) -> Iterator[tuple[int, Attention]]:
        return ((0, block.attention) for block in self._blocks)

    def forward(self, step: Step) -> Tensor:
        hidden = self._first_norm(self.ops.add(self.embedding(step), self._places(step)))
        for block in self._blocks:
            hidden = block(hidden, step)
        return hidden


class _Block:
    def __init__(self, parts: Parts, layout: EncoderLayout, prefix: str) -> None:
        model, self.ops = parts.architecture, parts.ops
        hidden, inner = model.hidden_size, model.intermediate_size
        self.qkv = [parts.linear(f"{prefix}.{name}", hidden, hidden, bias=True) for name in layout.qkv]
        self.attention = parts.ops.attention(
            AttentionShape(
                heads=model.heads,
                kv_heads=model.heads,
                head_size=model.head_size,
                scale=model.attention_scale,
                window=None,
                group=0,
                causal=False,
            )
        )
        self.output = parts.linear(f"{prefix}.{layout.output}", hidden, hidden, bias=True)
        self.up = parts.linear(f"{prefix}.{layout.up}", inner, hidden, bias=True)
        self.down = parts.linear(f"{prefix}.{layout.down}", hidden, inner, bias=True)
        self.attention_norm = _layer_norm(parts, f"{prefix}.{layout.attention_norm}")
        self.mlp_norm = _layer_norm(parts, f"{prefix}.{layout.mlp_norm}")

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        queries, keys, values = (project(hidden) for project in self.qkv)
        hidden = self.attention_norm(self.ops.add(hidden, self.output(self.attention(queries, keys, values, step))))
        return self.mlp_norm(self.ops.add(hidden, self.down(self.ops.gelu(self.up(hidden)))))


def _layer_norm(parts: Parts, name: str) -> Function:
    model = parts.architecture
    keys = ("gamma", "beta") if f"{name}.gamma" in parts.weights else ("weight", "bias")  # the first BERTs' names
    weight, bias = (parts.weights.read(f"{name}.{key}", model.hidden_size).astype(np.float32) for key in keys)
    return parts.ops.layer_norm(weight, bias, model.norm_eps)
