"""How a loaded model is run. Backends subclass `Runner` to replay recorded steps, or to measure a step's memory."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ..batch import Batch, Ints
from ..kv import Rows, common_dtype
from ..model import Decoder, Function, ImageRows, Transformer, Updates
from ..model.stores import Reading
from .sizing import CacheRoom

Pass = Callable[[Batch], Any]  # gives hidden states, a row per token
ImagePass = Callable[[Batch, ImageRows], Any]  # the rows are in host arrays
Head = Callable[[Any, Ints], Any]  # of hidden states and some of their rows; gives a float32 array


class RowForm(NamedTuple):
    """What a model's KV looks like in the form of `kv.py`."""

    features: tuple[int, ...]  # of each cache group, and then of a recurrent state
    dtype: str  # of the cache groups


class Runner:
    """Runs a model op by op. What a pass or a head returns need only last until its next call."""

    def __init__(self, model: Transformer, max_tokens: int, max_logit_rows: int) -> None:
        self.model = model
        self.max_tokens = max_tokens
        self.max_logit_rows = max_logit_rows

    def free_memory(self) -> int:
        """Bytes left for the KV cache, once the largest step has room."""
        return self.model.ops.free_memory()

    def cache_rooms(self) -> list[CacheRoom]:
        """One for each device that holds a part of the model, this process's first."""
        return [CacheRoom(self.free_memory(), self.model.block_bytes)]

    def allocate(self, blocks: Sequence[int]) -> None:
        self.model.allocate(blocks)

    def copy_blocks(self, copies: Ints) -> None:
        self.model.copy_blocks(copies)

    def row_form(self) -> RowForm | None:
        """None if its KV cannot move."""
        if (stores := self.model.stores) is None:
            return None
        dtypes = [dtype for group in stores[:-1] for dtype in group.dtypes]
        return RowForm(tuple(group.features for group in stores), common_dtype(dtypes))

    def start_read(self, group: int, blocks: Ints, dtype: str) -> Reading:
        """Recurrent states are one more group, the last."""
        assert self.model.stores
        return self.model.stores[group].start_read(blocks, dtype)

    def write_rows(self, group: int, blocks: Ints, rows: Rows) -> None:
        assert self.model.stores
        self.model.stores[group].write(blocks, rows)

    def forward(self, batch: Batch) -> Any:
        return self.model.forward(self.model.ops.prepare(batch), {})

    def head(self, hidden: Any, rows: Ints) -> Any:
        """`Transformer.head` for some rows of the last pass's hidden states."""
        ops = self.model.ops
        return ops.to_float(self.model.head(ops.select(hidden, rows)))

    def pass_of(self, updates: Updates) -> Pass:
        """As `forward`, with updates to some of the model's linears."""
        model = self.model
        return lambda batch: model.forward(model.ops.prepare(batch), updates)

    def image_pass_of(self, updates: Updates) -> ImagePass:
        """As `pass_of`, for a step that images change. It is never replayed as a graph."""
        model, ops = self.model, self.model.ops
        assert isinstance(model, Decoder)
        return lambda batch, rows: model.forward_with_images(ops.prepare(batch), updates, rows.map(ops.upload))

    def head_of(self, function: Function) -> Head:
        """As `head`, for another function of the hidden states."""
        ops = self.model.ops
        return lambda hidden, rows: ops.to_float(function(ops.select(hidden, rows)))
