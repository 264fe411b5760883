"""Causal self-attention with grouped queries, over a paged cache."""

from dataclasses import dataclass
from typing import Literal

from ..linear import Block, ForwardContext, unchanged
from ..loader import Loader
from ..ops import AttentionShape, Function, RotaryShape, Tensor, Window
from ..rope import Rope
from ..site import Axis, Site, Split
from .norm import RmsNorm


@dataclass(frozen=True, kw_only=True)
class SelfAttention:
    hidden_size: int
    heads: int
    kv_heads: int
    head_size: int
    scale: float  # of the scores
    rope: Rope | None
    interleaved_rope: bool = False  # a rope's pairs are neighbours, and not half a head apart
    window: Window = Window()
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None

    @property
    def sites(self) -> tuple[Site, Site]:
        hidden = Axis(self.hidden_size)
        order = self._rope_order()
        projections = {
            "self_attn.q_proj": Axis(self.heads, self.head_size, Split.HEADS, order),
            "self_attn.k_proj": Axis(self.kv_heads, self.head_size, Split.KV_HEADS, order),
            "self_attn.v_proj": Axis(self.kv_heads, self.head_size, Split.KV_HEADS),
        }
        return (
            Site(projections, hidden, self.qkv_bias, fused="self_attn.qkv_proj"),
            Site({"self_attn.o_proj": hidden}, Axis(self.heads, self.head_size, Split.HEADS), self.output_bias),
        )

    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Block:
        ops = loader.ops
        qkv_site, output_site = self.sites
        query_axis, key_axis, _ = qkv_site.outputs.values()
        widths = [loader.width(axis) for axis in qkv_site.outputs.values()]
        heads, kv_heads = len(loader.held(query_axis)), len(loader.held(key_axis))

        qkv = loader.linear(prefix, qkv_site)
        query_norm = self._qk_norm(loader, f"{prefix}.self_attn.q_norm", query_axis, norm)
        key_norm = self._qk_norm(loader, f"{prefix}.self_attn.k_norm", key_axis, norm)
        rotary = loader.rotary(self.rope, RotaryShape(heads, kv_heads, self.head_size)) if self.rope else None
        attention = loader.attention(
            AttentionShape(
                heads=heads,
                kv_heads=kv_heads,
                head_size=self.head_size,
                scale=self.scale,
                window=self.window.size,
                sink_tokens=self.window.sink_tokens,
                group=loader.windows.index(self.window),
            )
        )
        attend = ops.rotary_attention(rotary, attention) if rotary else attention
        output = loader.linear(prefix, output_site)

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            queries, keys, values = ops.split(qkv(hidden, context), widths)
            return output(attend(query_norm(queries), key_norm(keys), values, context.step), context)

        return forward

    def _qk_norm(self, loader: Loader, name: str, heads: Axis, norm: RmsNorm) -> Function:
        if self.qk_norm is None:
            return unchanged
        return norm.build(
            loader, name, heads if self.qk_norm == "all heads" else Axis(1, heads.size, order=heads.order)
        )

    def _rope_order(self) -> tuple[int, ...] | None:
        """Moves interleaved pairs half a head apart, as `Ops.rotary` takes them.

        Queries and keys move alike, so their products do not change.
        """
        if not (self.rope and self.interleaved_rope):
            return None
        turned = 2 * len(self.rope.frequencies)
        return (*range(0, turned, 2), *range(1, turned, 2), *range(turned, self.head_size))
