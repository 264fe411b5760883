"""Multi-head latent attention, which caches one short vector for each token, whatever the number of heads.

Each head's key and value are linear in that latent. So the key's matrix is folded into the head's query, and the
value's is applied after attention. What is left is attention with one KV head, whose values are part of its keys.
"""

from dataclasses import dataclass

from ...checkpoint.quantized import dense
from ..linear import Block, ForwardContext
from ..loader import Loader
from ..operands import AttentionShape, Function, RotaryShape, Tensor, Window
from ..rope import Rope
from ..site import Axis, Site, Split
from .norm import RmsNorm

_LATENT_NORM = RmsNorm(1e-6)  # whatever the model's other norms have


@dataclass(frozen=True, kw_only=True)
class LatentAttention:
    hidden_size: int
    heads: int
    query_latent_size: int | None  # None where queries come straight from the hidden states
    latent_size: int
    plain_size: int  # the features of a head's query and key that rope leaves alone
    value_size: int
    scale: float  # of the scores
    rope: Rope  # turns further features, which all heads' keys share
    interleaved_rope: bool
    window: Window = Window()
    bias: bool = False  # of the matrices that read and write the hidden states

    @property
    def sites(self) -> tuple[Site, ...]:
        return (self._input_site, *self._query_sites, self._folded_site, self._output_site)

    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Block:
        ops, rope_size = loader.ops, self.rope_size
        heads = len(loader.held(self._query_axis))
        first = loader.linear(prefix, self._input_site)
        widths = (first.outputs - self.latent_size - rope_size, self.latent_size, rope_size)
        to_queries = self._build_queries(loader, prefix)
        latent_norm = _LATENT_NORM.build(loader, f"{prefix}.self_attn.kv_a_layernorm", Axis(self.latent_size))
        fold_keys, unfold_values = self._build_folded(loader, prefix, heads)
        rotary = loader.rotary(self.rope, RotaryShape(heads, 1, rope_size))
        query_scale = loader.query_scale(self.rope)
        attention = loader.attention(
            AttentionShape(
                heads=heads,
                kv_heads=1,
                head_size=rope_size + self.latent_size,
                value_size=self.latent_size,
                scale=self.scale,
                window=self.window.size,
                sink_tokens=self.window.sink_tokens,
                group=loader.windows.index(self.window),
            )
        )
        loader.row_axes[loader.windows.index(self.window)].append(Axis(rope_size + self.latent_size))
        output = loader.linear(prefix, self._output_site)

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            queries, latent, turned_keys = ops.split(first(hidden, context), widths)
            queries = to_queries(queries, context)
            if query_scale:
                queries = ops.multiply(queries, query_scale(context.step))
            plain, turned = ops.split(queries, (heads * self.plain_size, heads * rope_size))
            turned, turned_keys = rotary(turned, turned_keys, context.step)
            queries = ops.join_heads((turned, fold_keys(plain)), heads)
            keys = ops.join_heads((turned_keys, latent_norm(latent)), 1)
            return output(unfold_values(attention(queries, keys, None, context.step)), context)

        return forward

    def _build_queries(self, loader: Loader, prefix: str) -> Block:
        if self.query_latent_size is None:
            return lambda queries, context: queries
        norm = _LATENT_NORM.build(loader, f"{prefix}.self_attn.q_a_layernorm", Axis(self.query_latent_size))
        widen = loader.linear(prefix, *self._query_sites)
        return lambda latent, context: widen(norm(latent), context)

    def _build_folded(self, loader: Loader, prefix: str, heads: int) -> tuple[Function, Function]:
        """Takes queries into the latent's space, and attention's results out of it."""
        # The keys' half is used transposed, which no quantized form allows.
        matrices = dense(loader.matrix(prefix, self._folded_site)).reshape(heads, -1, self.latent_size)
        keys, values = matrices[:, : self.plain_size], matrices[:, self.plain_size :]
        return loader.ops.head_linear(keys.transpose(0, 2, 1)), loader.ops.head_linear(values)

    @property
    def rope_size(self) -> int:
        return 2 * len(self.rope.frequencies)

    def _rope_last(self, before: int) -> tuple[int, ...] | None:
        """The order of a unit that ends in the turned features, with their pairs as `Ops.rotary` takes them."""
        end = before + self.rope_size
        return (*range(before), *range(before, end, 2), *range(before + 1, end, 2)) if self.interleaved_rope else None

    @property
    def _query_axis(self) -> Axis:
        parts = (self.plain_size, self.rope_size)
        return Axis(self.heads, sum(parts), Split.HEADS, self._rope_last(self.plain_size), parts)

    @property
    def _input_site(self) -> Site:
        size = self.query_latent_size
        queries = {"self_attn.q_a_proj": Axis(size)} if size else {"self_attn.q_proj": self._query_axis}
        cached = Axis(1, self.latent_size + self.rope_size, Split.KV_HEADS, self._rope_last(self.latent_size))
        return Site({**queries, "self_attn.kv_a_proj_with_mqa": cached}, Axis(self.hidden_size), self.bias)

    @property
    def _query_sites(self) -> tuple[Site, ...]:
        size = self.query_latent_size
        return (Site({"self_attn.q_b_proj": self._query_axis}, Axis(size)),) if size else ()

    @property
    def _folded_site(self) -> Site:
        heads = Axis(self.heads, self.plain_size + self.value_size, Split.HEADS)
        return Site({"self_attn.kv_b_proj": heads}, Axis(self.latent_size))

    @property
    def _output_site(self) -> Site:
        heads = Axis(self.heads, self.value_size, Split.HEADS)
        return Site({"self_attn.o_proj": Axis(self.hidden_size)}, heads, self.bias)
