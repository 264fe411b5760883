"""Which part of the model each rank holds, and which sizes a model allows."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from ...errors import StartupError
from ...interface import LoadConfig
from ...model import Architecture, Axis, DecoderSpec, Split
from ...model.layers import SelfAttention
from ...runtime.context_share import ContextShare


@dataclass(frozen=True)
class Layout:
    """Consecutive ranks form a stage, so that the many exchanges within a layer stay on one host."""

    tp_size: int  # ranks that share each layer
    pp_size: int  # stages, each a run of layers
    expert_parallel: bool
    rank: int = 0
    dcp_size: int = 1  # neighbours with the same KV head that share out its tokens
    interleave: int = 1  # in runs of this many

    @classmethod
    def of(cls, config: LoadConfig, rank: int = 0) -> "Layout":
        return cls(
            config.tensor_parallel_size,
            config.pipeline_parallel_size,
            config.expert_parallel,
            rank,
            config.decode_context_parallel_size,
            config.cp_kv_cache_interleave_size,
        )

    @property
    def world_size(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def pp_rank(self) -> int:
        return self.rank // self.tp_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def context_share(self) -> ContextShare:
        return ContextShare(self.dcp_size, self.rank % self.dcp_size, self.interleave)

    def splits(self, axis: Axis) -> bool:
        """Whether a stage's ranks each hold a part of it. Experts are either dealt out whole, or all sliced."""
        return axis.split not in (None, Split.EXPERT_FEATURES if self.expert_parallel else Split.EXPERTS)

    def held(self, axis: Axis, tp_rank: int) -> range:
        """A rank's units of `axis`. Where there are fewer than ranks, neighbours hold the same one."""
        if not self.splits(axis):
            return range(axis.count)
        first = tp_rank * axis.count // self.tp_size
        return range(first, first + max(axis.count // self.tp_size, 1))

    def vocabulary(self, vocab_size: int) -> range:
        """This rank's token ids. Few vocabularies divide evenly, so the last share may run past the end."""
        size = -(-vocab_size // self.tp_size)
        return range(self.tp_rank * size, (self.tp_rank + 1) * size)

    def layers(self, model: DecoderSpec) -> range:
        count = len(model.layers) // self.pp_size
        return range(self.pp_rank * count, (self.pp_rank + 1) * count)

    def check(self, model: Architecture) -> None:
        """Raises `StartupError` unless every matrix that the model declares can be split so."""
        if not isinstance(model, DecoderSpec):
            raise StartupError("an encoder cannot be split across devices; leave out the parallel sizes")
        if model.is_recurrent and self.dcp_size > 1:
            raise StartupError("--decode-context-parallel-size does not apply to a model with recurrent layers")
        if self.pp_size > 1 and (
            model.layer_inputs or any(isinstance(each, SelfAttention) and each.only_reads for each in model.attentions)
        ):
            raise StartupError(
                "--pipeline-parallel-size does not apply to a model with per-layer embeddings or a shared KV cache"
            )
        axes = {axis for layer in model.layers for site in layer.sites for axis in site.axes if self.splits(axis)}
        counts = [(count, kind) for kind in Split for count in sorted({a.count for a in axes if a.split is kind})]
        if self.expert_parallel and not any(kind is Split.EXPERTS for _, kind in counts):
            raise StartupError("--enable-expert-parallel needs a mixture of experts, and this model has none")
        if self.expert_parallel and self.tp_size == 1:
            raise StartupError("--enable-expert-parallel needs a --tensor-parallel-size above 1")

        def divides_layers(size: int) -> bool:
            return all(count % size == 0 or (kind is Split.KV_HEADS and size % count == 0) for count, kind in counts)

        parts = ", ".join(f"{count} {kind.value}" for count, kind in counts)
        most = min(count for count, kind in counts if kind is not Split.KV_HEADS)
        _require("--tensor-parallel-size", self.tp_size, divides_layers, most, parts)
        depth = len(model.layers)
        _require("--pipeline-parallel-size", self.pp_size, lambda size: depth % size == 0, depth, f"{depth} layers")
        self._check_context([count for count, kind in counts if kind is Split.KV_HEADS])

    def check_interleave(self, block_size: int) -> None:
        """Raises `StartupError` unless a rank's part of a block is whole runs."""
        flag = "--cp-kv-cache-interleave-size"
        if self.interleave > 1 and self.dcp_size == 1:
            raise StartupError(f"{flag} needs a --decode-context-parallel-size above 1")
        if block_size % self.interleave:
            sizes = _sizes(lambda size: block_size % size == 0, block_size)
            raise StartupError(
                f"{flag} {self.interleave} does not divide a KV block of {block_size} tokens; sizes that do: {sizes}"
            )

    def _check_context(self, kv_heads: list[int]) -> None:
        copies = math.gcd(*(max(self.tp_size // count, 1) for count in kv_heads))
        if copies % self.dcp_size:
            raise StartupError(
                f"--decode-context-parallel-size {self.dcp_size} does not divide the {copies} rank(s) that each of "
                f"this model's {max(kv_heads)} KV heads has with --tensor-parallel-size {self.tp_size}; "
                f"sizes that do: {_sizes(lambda size: copies % size == 0, copies)}"
            )


def _require(flag: str, size: int, divides: Callable[[int], bool], most: int, parts: str) -> None:
    if not divides(size):
        raise StartupError(
            f"{flag} {size} does not divide this model ({parts}); sizes that do: {_sizes(divides, most)}"
        )


def _sizes(divides: Callable[[int], bool], most: int) -> str:
    return ", ".join(str(size) for size in range(1, most + 1) if divides(size))
