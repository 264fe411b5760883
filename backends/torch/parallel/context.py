"""Context parallelism: ranks that have the same KV head each cache a share of its tokens."""

from torch import Tensor

from ...batch import Ints
from ...kv import Rows
from ...model.stores import Reading
from ..partial_attention import PartialAttention, merge
from ..step import TorchStep
from .collectives import Collectives


class ContextParallelAttention:
    """Each rank attends to its own tokens for the query heads of all, and then merges the parts of its own heads.

    Every one of these ranks has computed the step's keys and values, so those are never sent.
    """

    def __init__(self, partial: PartialAttention, collectives: Collectives, sink_logits: Tensor | None) -> None:
        """`sink_logits` are those of this rank's own heads."""
        self._sink_logits = sink_logits
        self.partial = partial
        self._collectives = collectives
        self.block_bytes = partial.block_bytes
        self.stored_dtype = partial.stored_dtype

    def allocate(self, blocks: int) -> None:
        self.partial.allocate(blocks)

    def copy_blocks(self, sources: Ints, targets: Ints) -> None:
        self.partial.copy_blocks(sources, targets)

    def start_read(self, blocks: Ints) -> Reading:
        return self.partial.start_read(blocks)

    def write(self, blocks: Ints, rows: Rows) -> None:
        self.partial.write(blocks, rows)

    def __call__(self, queries: Tensor, keys: Tensor | None, values: Tensor | None, step: TorchStep) -> Tensor:
        collectives = self._collectives
        parts = self.partial(collectives.gather_queries(queries), keys, values, step)
        by_owner = parts.unflatten(1, (collectives.layout.dcp_size, -1)).transpose(0, 1)
        return merge(collectives.exchange_parts(by_owner), self._sink_logits).to(queries.dtype)
