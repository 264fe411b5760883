"""Self-attention with grouped queries, over a paged cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from ..linear import Block, ForwardContext, unchanged
from ..loader import Loader
from ..operands import AttentionShape, Function, RotaryShape, Tensor, Window
from ..rope import Rope
from ..site import Axis, Site, Split
from .norm import RmsNorm

_AttendTo = Callable[[Tensor, Sequence[Tensor], ForwardContext], Tensor]  # of queries, and the other projections


@dataclass(frozen=True, kw_only=True)
class AttentionNames:
    """What the checkpoint calls the block, after the layer's prefix, and those of its parts whose names vary."""

    block: str = "self_attn"
    output: str = "o_proj"
    query_norm: str = "q_norm"
    key_norm: str = "k_norm"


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
    causal: bool = True  # if not, each prompt must come whole
    qkv_bias: bool = False
    output_bias: bool = False
    qk_norm: Literal["each head", "all heads"] | None = None
    values: Literal["projected", "normed", "normed keys"] = "projected"  # the norm is of each head, with no weights
    output_gate: bool = False  # `q_proj` has each head's query and then its gate, whose sigmoid multiplies its result
    soft_cap: float | None = None  # of the scores
    learned_sinks: bool = False
    shared_cache: str | None = None  # layers with the same name here have one cache
    only_reads: bool = False  # it has no keys or values, since an earlier layer writes those to the shared cache
    names: AttentionNames = AttentionNames()

    @property
    def sites(self) -> tuple[Site, Site]:
        block, hidden = self.names.block, Axis(self.hidden_size)
        projections = {f"{block}.q_proj": self._gated_axis if self.output_gate else self._query_axis}
        if not self.only_reads:
            projections[f"{block}.k_proj"] = self._key_axis
            if self.values != "normed keys":
                projections[f"{block}.v_proj"] = Axis(self.kv_heads, self.head_size, Split.KV_HEADS)
        mixed = Axis(self.heads, self.head_size, Split.HEADS)
        return (
            Site(projections, hidden, self.qkv_bias, fused=f"{block}.qkv_proj" if len(projections) == 3 else None),
            Site({f"{block}.{self.names.output}": hidden}, mixed, self.output_bias),
        )

    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Block:
        ops, block = loader.ops, f"{prefix}.{self.names.block}"
        qkv_site, output_site = self.sites
        _, *kv_axes = qkv_site.outputs.values()
        widths = [loader.width(axis) for axis in (*[self._query_axis] * (1 + self.output_gate), *kv_axes)]

        qkv = loader.linear(prefix, qkv_site)
        query_norm = self._qk_norm(loader, f"{block}.{self.names.query_norm}", self._query_axis, norm)
        query_scale = self.rope and loader.query_scale(self.rope)
        attend = self._reading(loader, block) if self.only_reads else self._writing(loader, block, norm)
        output = loader.linear(prefix, output_site)
        has_gate = self.output_gate

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            queries, *others = ops.split(qkv(hidden, context), widths)
            queries = query_norm(queries)
            if query_scale:
                queries = ops.multiply(queries, query_scale(context.step))
            mixed = attend(queries, others[has_gate:], context)
            return output(ops.multiply(mixed, ops.activate(others[0], "sigmoid")) if has_gate else mixed, context)

        return forward

    def _writing(self, loader: Loader, block: str, norm: RmsNorm) -> _AttendTo:
        ops, shape = loader.ops, self._shape(loader, block)
        key_norm = self._qk_norm(loader, f"{block}.{self.names.key_norm}", self._key_axis, norm)
        value_norm = (
            unchanged if self.values == "projected" else ops.norm(np.ones(self.head_size, np.float32), norm.eps)
        )
        rotary = self.rope and loader.rotary(self.rope, RotaryShape(shape.heads, shape.kv_heads, self.head_size))
        attention = loader.attention(shape)
        loader.row_axes[shape.group] += [self._key_axis] * 2
        if self.shared_cache:
            loader.shared_caches[self.shared_cache] = attention
        attend = ops.rotary_attention(rotary, attention) if rotary else attention

        def write(queries: Tensor, kv: Sequence[Tensor], context: ForwardContext) -> Tensor:
            keys = key_norm(kv[0])
            if context.images.angles is not None:
                queries, keys = ops.turn(queries, keys, context.images.angles, shape.head_size)
            return attend(queries, keys, value_norm(kv[-1]), context.step)

        return write

    def _reading(self, loader: Loader, block: str) -> _AttendTo:
        assert self.shared_cache
        ops, shape, attention = loader.ops, self._shape(loader, block), loader.shared_caches[self.shared_cache]
        unused = tuple(f"{block}.{name}." for name in ("k_proj", "v_proj", self.names.key_norm))
        for name in loader.weights.names:
            if name.startswith(unused):  # which Gemma 4's releases have all the same
                loader.declare(name)
        if self.rope is None:
            return lambda queries, _, context: attention(queries, None, None, context.step)
        heads = RotaryShape(shape.heads, shape.kv_heads, self.head_size)
        rotary, (query_width, key_width) = loader.rotary(self.rope, heads), heads.widths
        widths = [width for width in (key_width, query_width - key_width) if width]

        def attend(queries: Tensor, _: Sequence[Tensor], context: ForwardContext) -> Tensor:
            # A rotary also takes keys, and may turn them in place. A copy of a few queries stands in for them.
            turned, _ = rotary(queries, ops.scale(ops.split(queries, widths)[0], 1), context.step)
            return attention(turned, None, None, context.step)

        return attend

    def _shape(self, loader: Loader, block: str) -> AttentionShape:
        """Of this rank's heads."""
        sinks = loader.read(f"{block}.sinks", Axis(self.heads, split=Split.HEADS)) if self.learned_sinks else ()
        return AttentionShape(
            heads=len(loader.held(self._query_axis)),
            kv_heads=len(loader.held(self._key_axis)),
            head_size=self.head_size,
            scale=self.scale,
            window=self.window.size,
            sink_tokens=self.window.sink_tokens,
            group=loader.windows.index(self.window),
            causal=self.causal,
            soft_cap=self.soft_cap,
            sink_logits=tuple(map(float, sinks)),
            is_shared=self.shared_cache is not None,
        )

    @property
    def _query_axis(self) -> Axis:
        return Axis(self.heads, self.head_size, Split.HEADS, self._rope_order())

    @property
    def _gated_axis(self) -> Axis:
        size, order = self.head_size, self._rope_order()
        return Axis(self.heads, 2 * size, Split.HEADS, order and (*order, *range(size, 2 * size)), parts=(size, size))

    @property
    def _key_axis(self) -> Axis:
        return Axis(self.kv_heads, self.head_size, Split.KV_HEADS, self._rope_order())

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
