"""Mixers that keep a state of fixed size: the gated delta net, Mamba2 and the short convolution."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ...checkpoint import Weight
from ..linear import Block, ForwardContext
from ..loader import Loader
from ..operands import Tensor
from ..recurrence import Convolution, Decay, DeltaRule, Recurrence, ScanShape, SelectiveScan
from ..site import Axis, Site, Split
from .norm import RmsNorm


@dataclass(frozen=True, kw_only=True)
class RecurrentMixer(ABC):
    hidden_size: int
    taps: int  # of its convolution

    @property
    @abstractmethod
    def sites(self) -> tuple[Site, ...]: ...

    @abstractmethod
    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Block: ...

    def _convolution(self, loader: Loader, name: str, parts: Sequence[Axis], *, bias: bool, silu: bool) -> Recurrence:
        """Over the channels of `parts`, which lie one after another."""
        weight = loader.read_joined(f"{name}.weight", parts, Axis(1), Axis(self.taps))[:, 0].T
        offsets = loader.read_joined(f"{name}.bias", parts) if bias else np.zeros(weight.shape[1])
        loader.row_axes[-1] += [*parts] * (self.taps - 1)
        return loader.recurrence(Convolution(_wide(weight), _wide(offsets), silu))


@dataclass(frozen=True, kw_only=True)
class ShortConvolution(RecurrentMixer):
    """LFM2's: a convolution with a gate on either side."""

    bias: bool

    @property
    def sites(self) -> tuple[Site, Site]:
        hidden, channels = Axis(self.hidden_size), Axis(self.hidden_size, split=Split.CHANNELS)
        return (
            _fused("conv.in_proj", [channels] * 3, hidden, self.bias),
            Site({"conv.out_proj": hidden}, channels, self.bias),
        )

    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Block:
        ops = loader.ops
        project, output = (loader.linear(prefix, site) for site in self.sites)
        convolve = self._convolution(loader, f"{prefix}.conv.conv", [self.sites[1].inputs], bias=self.bias, silu=False)

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            before, after, values = ops.split(project(hidden, context), [output.inputs] * 3)
            return output(ops.multiply(after, convolve(context.step, ops.multiply(before, values))), context)

        return forward


@dataclass(frozen=True, kw_only=True)
class _ScanMixer(RecurrentMixer):
    shape: ScanShape

    @property
    def _keys(self) -> Axis:
        return Axis(self.shape.key_heads, self.shape.key_size, Split.SCAN_GROUPS)

    @property
    def _heads(self) -> Axis:
        """One feature for each head. Those that share a key stay on one rank."""
        return Axis(self.shape.key_heads, self.shape.heads // self.shape.key_heads, Split.SCAN_GROUPS)

    @property
    def _values(self) -> Axis:
        return Axis(self.shape.key_heads, self._heads.size * self.shape.value_size, Split.SCAN_GROUPS)

    def _held_shape(self, loader: Loader) -> ScanShape:
        return self.shape._replace(key_heads=len(loader.held(self._keys)), heads=loader.width(self._heads))

    def _scan(self, loader: Loader, spec: DeltaRule | SelectiveScan) -> Recurrence:
        loader.row_axes[-1].append(replace(self._keys, size=self.shape.state_size // self.shape.key_heads))
        return loader.recurrence(spec)

    def _for_each_head(self, loader: Loader, name: str) -> Weight:
        return _wide(loader.read(name, self._heads))

    def _decay(self, loader: Loader, module: str) -> Decay:
        log_rates, bias = (self._for_each_head(loader, f"{module}.{name}") for name in ("A_log", "dt_bias"))
        return Decay(np.exp(log_rates), bias)


@dataclass(frozen=True, kw_only=True)
class GatedDeltaNet(_ScanMixer):
    by_key_head: bool = False  # Qwen3-Next stores two matrices, each with one key head's rows after another's

    @property
    def sites(self) -> tuple[Site, Site, Site]:
        hidden, keys, heads, values = Axis(self.hidden_size), self._keys, self._heads, self._values
        output = Site({"linear_attn.out_proj": hidden}, values)
        if self.by_key_head:
            return (
                Site({"linear_attn.in_proj_qkvz": _interleaved(keys, keys, values, values)}, hidden),
                Site({"linear_attn.in_proj_ba": _interleaved(heads, heads)}, hidden),
                output,
            )
        rest = {"linear_attn.in_proj_z": values, "linear_attn.in_proj_b": heads, "linear_attn.in_proj_a": heads}
        return _fused("linear_attn.in_proj_qkv", [keys, keys, values], hidden), Site(rest, hidden), output

    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Block:
        ops, module, by_key_head = loader.ops, f"{prefix}.linear_attn", self.by_key_head
        first, second, output = (loader.linear(prefix, site) for site in self.sites)
        parts = [self._keys, self._keys, self._values]
        widths, heads = [loader.width(part) for part in parts], loader.width(self._heads)
        convolve = self._convolution(loader, f"{module}.conv1d", parts, bias=False, silu=True)
        scan = self._scan(loader, DeltaRule(self._held_shape(loader), self._decay(loader, module)))
        head_norm = RmsNorm(norm.eps).build(loader, f"{module}.norm", Axis(self.shape.value_size))  # with no offset

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            if by_key_head:
                mixed, gate = ops.split(first(hidden, context), (sum(widths), output.inputs))
                strengths, steps = ops.split(second(hidden, context), (heads, heads))
            else:
                mixed = first(hidden, context)
                gate, strengths, steps = ops.split(second(hidden, context), (output.inputs, heads, heads))
            queries, keys, values = ops.split(convolve(context.step, mixed), widths)
            recalled = head_norm(scan(context.step, queries, keys, values, steps, strengths))
            return output(ops.multiply(recalled, ops.activate(gate, "silu")), context)

        return forward


@dataclass(frozen=True, kw_only=True)
class Mamba2(_ScanMixer):
    """Its key heads are what the paper calls groups."""

    bias: bool
    convolution_bias: bool
    step_limits: tuple[float, float]

    @property
    def sites(self) -> tuple[Site, Site]:
        hidden, keys, values = Axis(self.hidden_size), self._keys, self._values
        return (
            _fused("mixer.in_proj", [values, values, keys, keys, self._heads], hidden, self.bias),
            Site({"mixer.out_proj": hidden}, values, self.bias),
        )

    def build(self, loader: Loader, prefix: str, norm: RmsNorm) -> Block:
        ops, module, shape = loader.ops, f"{prefix}.mixer", self._held_shape(loader)
        project, output = (loader.linear(prefix, site) for site in self.sites)
        parts = [self._values, self._keys, self._keys]
        widths = [loader.width(part) for part in parts]
        convolve = self._convolution(loader, f"{module}.conv1d", parts, bias=self.convolution_bias, silu=True)
        skip = self._for_each_head(loader, f"{module}.D")
        scan = self._scan(loader, SelectiveScan(shape, self._decay(loader, module), skip, self.step_limits))
        # Each group is normalised alone, and has weights of its own.
        group_norm = ops.norm(np.ones(self._values.size, np.float32), norm.eps)
        weigh = ops.scale_features(loader.norm_weight(f"{module}.norm", self._values, 0.0))

        def forward(hidden: Tensor, context: ForwardContext) -> Tensor:
            gate, mixed, steps = ops.split(project(hidden, context), (output.inputs, sum(widths), shape.heads))
            values, keys, queries = ops.split(convolve(context.step, mixed), widths)
            gated = ops.multiply(scan(context.step, queries, keys, values, steps), ops.activate(gate, "silu"))
            return output(weigh(group_norm(gated)), context)

        return forward


def _fused(module: str, parts: Sequence[Axis], inputs: Axis, bias: bool = False) -> Site:
    """A matrix that is only ever stored whole, though ranks split each of its parts alone."""
    names = [module, *(f"{module}[{index}]" for index in range(1, len(parts)))]  # an error gives the first
    return Site(dict(zip(names, parts, strict=True)), inputs, bias, fused=module)


def _interleaved(*axes: Axis) -> Axis:
    sizes = tuple(axis.size for axis in axes)
    return Axis(axes[0].count, sum(sizes), axes[0].split, parts=sizes)


def _wide(weight: Weight) -> Weight:
    return np.ascontiguousarray(weight, np.float32)
