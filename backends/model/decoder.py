"""The decoder that every family and every step backend runs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from ..batch import Ints
from ..checkpoint import Weights
from .architecture import Architecture, Experts, LayerShape
from .loader import Parts
from .ops import Attention, AttentionShape, Function, Ops, Rotary, Step, Tensor

LayerBuilder = Callable[
    [int, "Callable[[Ops], Layer]"], "Layer"
]  # given its number, makes a layer from ops of its choice
Around = Callable[[Callable[[Tensor, Step], Tensor], Tensor, Step], Tensor]


class Decoder:
    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        ops: Ops,
        length: int,
        build: LayerBuilder | None = None,
        span: range | None = None,
    ) -> None:
        """`length` is the longest context that will be served.

        A `span` loads only those layers. Unless it starts at the first, there is then no embedding and no head.
        """
        model, parts = architecture, Parts(architecture, weights, ops)
        self.architecture, self.ops, self.length = architecture, ops, length
        self.windows = tuple(dict.fromkeys((shape.window, shape.sinks) for shape in model.layers))  # by cache group
        self.replayable = build is None  # whether a recording of a step's device calls is the whole step

        span = span or range(len(model.layers))
        if span.start == 0:
            self._load_ends(parts)
        ropes = dict.fromkeys(shape.rope for shape in model.layers)
        rotaries = {rope: ops.rotary(rope.table(length), model.head_size) for rope in ropes}

        def layer(index: int, shape: LayerShape) -> Layer:
            def make(own: Ops) -> Layer:
                group = self.windows.index((shape.window, shape.sinks))
                return Layer(replace(parts, ops=own), f"model.layers.{index}", shape, rotaries[shape.rope], group)

            return build(index, make) if build else make(ops)

        self.layers = [layer(index, shape) for index, shape in enumerate(model.layers) if index in span]

    def _load_ends(self, parts: Parts) -> None:
        model = self.architecture
        table = parts.weights.read("model.embed_tokens.weight", model.vocab_size, model.hidden_size)
        self.embedding = self.ops.embedding(table, model.embedding_scale)
        del table
        self.norm = parts.norm("model.norm")
        if model.tied_embeddings:
            self.head = self.embedding.as_head()
        else:
            self.head = parts.linear("lm_head", model.vocab_size, model.hidden_size)

    def attentions(self) -> Iterator[tuple[int, Attention]]:
        """Each layer's cache group and attention."""
        return ((layer.attention.group, layer.attention.paged) for layer in self.layers)

    @property
    def block_bytes(self) -> int:
        return sum(attention.block_bytes for _, attention in self.attentions())

    def allocate(self, blocks: int) -> None:
        for _, attention in self.attentions():
            attention.allocate(blocks)

    def copy_blocks(self, copies: Ints) -> None:
        for group, attention in self.attentions():
            if len(own := copies[copies[:, 0] == group]):
                attention.copy_blocks(own[:, 1].copy(), own[:, 2].copy())

    def forward(self, step: Step) -> Tensor:
        hidden = self.embedding(step)
        for layer in self.layers:
            hidden = layer(hidden, step)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))


class Layer:
    around: Around | None = None  # called instead of the layer, and handed it

    def __init__(self, parts: Parts, prefix: str, shape: LayerShape, rotary: Rotary, group: int) -> None:
        def norm(name: str | None) -> Function:
            return parts.norm(f"{prefix}.{name}") if name else unchanged

        names = parts.architecture.norms
        self.ops = parts.ops
        self.before_attention, self.after_attention = norm(names.before_attention), norm(names.after_attention)
        self.before_mlp, self.after_mlp = norm(names.before_mlp), norm(names.after_mlp)
        self.attention = SelfAttention(parts, f"{prefix}.self_attn", shape, rotary, group)
        self.mlp = SparseMlp(parts, f"{prefix}.mlp", shape.experts) if shape.experts else Mlp(parts, f"{prefix}.mlp")

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        return self.around(self._run, hidden, step) if self.around else self._run(hidden, step)

    def _run(self, hidden: Tensor, step: Step) -> Tensor:
        hidden = self.ops.add(hidden, self.after_attention(self.attention(self.before_attention(hidden), step)))
        return self.ops.add(hidden, self.after_mlp(self.mlp(self.before_mlp(hidden))))


class SelfAttention:
    def __init__(self, parts: Parts, prefix: str, shape: LayerShape, rotary: Rotary, group: int) -> None:
        model = parts.architecture
        self.ops, self.rotary, self.widths, self.group = parts.ops, rotary, parts.qkv_widths, group
        self.qkv = parts.qkv(prefix, shape.rope)
        self.query_norm = parts.norm(f"{prefix}.q_norm", model.head_size) if model.qk_norm else unchanged
        self.key_norm = parts.norm(f"{prefix}.k_norm", model.head_size) if model.qk_norm else unchanged
        self.paged = parts.ops.attention(
            AttentionShape(
                heads=model.heads,
                kv_heads=model.kv_heads,
                head_size=model.head_size,
                scale=model.attention_scale,
                window=shape.window,
                sinks=shape.sinks,
                group=group,
            )
        )
        self.output = parts.linear(f"{prefix}.o_proj", model.hidden_size, self.widths[0], bias=model.output_bias)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        queries, keys, values = self.ops.split(self.qkv(hidden), self.widths)
        queries, keys = self.rotary(self.query_norm(queries), self.key_norm(keys), step)
        return self.output(self.paged(queries, keys, values, step))


class Mlp:
    def __init__(self, parts: Parts, prefix: str) -> None:
        model = parts.architecture
        self.ops, self.activation = parts.ops, model.activation
        self.gate_up = parts.gate_up(prefix)
        self.down = parts.linear(f"{prefix}.down_proj", model.hidden_size, model.intermediate_size, bias=model.mlp_bias)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.down(self.ops.gate(self.gate_up(hidden), self.activation))


class SparseMlp:
    def __init__(self, parts: Parts, prefix: str, experts: Experts) -> None:
        model = parts.architecture
        self.router = parts.ops.exact_linear(
            parts.weights.read(f"{prefix}.gate.weight", experts.count, model.hidden_size)
        )
        self.mixture = parts.ops.mixture(experts, parts.experts(f"{prefix}.experts", experts), model.activation)

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.mixture(hidden, self.router(hidden))


def unchanged(tensor: Tensor) -> Tensor:
    return tensor
