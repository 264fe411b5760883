"""Attention over one rank's share of each context, and how the ranks' results become one."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ..batch import Ints
from ..model import Attention, AttentionShape
from ..model.stores import Store
from ..runtime.context_share import ContextShare
from .attention import PortableAttention, sink_logits_of
from .step import TorchStep


class PartialAttention(Attention, Store, Protocol):
    # Whether it covers all of the step's own keys for its own query heads, in place of its share of them for all heads.
    # Parts of the two kinds cannot be merged.
    takes_new_keys_whole: bool

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: TorchStep) -> Tensor:
        """Stores the rank's share of the keys and values, and attends.

        Gives float32 `[tokens, heads, head_size + 1]`: each head's result, and then the log-sum-exp of its scores.
        Its shape has no learned sinks, since `merge` must count those only once.
        """


PartialFactory = Callable[[AttentionShape, ContextShare], PartialAttention]


def merge(parts: Tensor, sink_logits: Tensor | None = None) -> Tensor:
    """From `[parts, tokens, heads, head_size + 1]`, attention over all their keys, as `[tokens, features]`."""
    log_sums = parts[..., -1:]
    if sink_logits is not None:
        log_sums = torch.cat([log_sums, sink_logits[:, None].expand_as(log_sums[:1])])
    return (parts[..., :-1] * log_sums.softmax(0)[: len(parts)]).sum(0).flatten(1)


class PortablePartial(PortableAttention):
    """`block_size` counts the tokens that this rank holds of a block."""

    takes_new_keys_whole = False

    def __init__(
        self, shape: AttentionShape, share: ContextShare, block_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(shape, block_size, device, dtype)
        self.share = share

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: TorchStep) -> Tensor:
        return super().__call__(queries, keys, values, step).view(len(queries), self.shape.heads, -1)

    def store_kv(self, keys: Tensor, values: Tensor, step: TorchStep) -> None:
        rows, entries = step.once(("held", self.shape.group, self.share), lambda: step.upload(self.held(step)))
        if len(rows):
            for cache, fresh in zip(self.caches, (keys, values), strict=False):
                cache.flatten(0, 1)[entries] = self.encode(fresh[rows])

    def held(self, step: TorchStep) -> np.ndarray:
        """Two rows: the step's tokens that this rank holds, and their entries in its cache."""
        entries = step.batch.cache_entries(self.shape.group, self.block_size * self.share.ranks).astype(np.int64)
        rows = np.flatnonzero(self.share.holds(entries))
        return np.stack([rows, self.share.count_before(entries[rows])])

    def attend_densely(self, queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor) -> Tensor:
        """Written out, because torch's fused attention keeps its log-sum-exp to itself."""
        scores = self.scores(queries, keys, visible)
        log_sum = scores.logsumexp(-1, keepdim=True)
        mixed = scores.sub_(log_sum).exp_() @ values.float()
        # A query that sees no key has read an entry that may hold anything.
        return torch.cat([mixed.masked_fill_(~visible.any(-1, keepdim=True), 0), log_sum], dim=-1)


class AllRanks:
    """Every rank's partial attention on one device, merged. It is how a fused one is checked at load."""

    def __init__(self, make: PartialFactory, share: ContextShare, shape: AttentionShape) -> None:
        self._shape = shape
        self._parts: Sequence[PartialAttention] = [
            make(replace(shape, sink_logits=()), share._replace(rank=rank)) for rank in range(share.ranks)
        ]
        self.block_bytes = sum(part.block_bytes for part in self._parts)

    def allocate(self, blocks: int) -> None:
        for part in self._parts:
            part.allocate(blocks)

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        for part in self._parts:
            part.copy_blocks(sources, targets)

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: TorchStep) -> Tensor:
        parts = torch.stack([part(queries, keys, values, step) for part in self._parts])
        return merge(parts, sink_logits_of(self._shape, parts.device)).to(queries.dtype)
