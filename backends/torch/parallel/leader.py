"""Rank 0's runner, which has the followers make each call along with it."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...batch import Batch, Ints
from ...kv import Rows
from ...model.stores import Reading
from ...runtime.runner import RowForm, Runner
from ...runtime.sizing import CacheRoom
from .followers import Followers
from .holdings import Shards
from .messages import (
    Allocate,
    Allocated,
    Array,
    Collect,
    Copy,
    Forward,
    Head,
    Measure,
    Measured,
    Message,
    Part,
    Read,
    Write,
)

if TYPE_CHECKING:
    from .circuit import Circuit
    from .stage import Stage


class LeadRunner(Runner):
    def __init__(self, local: Runner, stage: "Stage", followers: Followers, local_ranks: int, shards: Shards) -> None:
        super().__init__(stage, local.max_tokens, local.max_logit_rows)
        self._local = local
        self._stage = stage
        self._followers = followers
        self._shards = shards
        self._local_ranks = local_ranks
        self._started: deque[tuple[Batch, Circuit]] = deque()  # the batches that are in the pipeline, oldest first

    def cache_rooms(self) -> list[CacheRoom]:
        self._followers.broadcast(Measure())
        free = self._stage.own_share(self._local.free_memory(), self._local_ranks)
        return [CacheRoom(free, self.model.block_bytes), *(reply.room for reply in self._followers.gather(Measured))]

    def allocate(self, blocks: Sequence[int]) -> None:
        self._followers.broadcast(Allocate(tuple(blocks)))
        self._local.allocate(blocks)
        self._followers.gather(Allocated)

    def copy_blocks(self, copies: Ints) -> None:
        self._together(Copy(Array.of(copies)), lambda: self._local.copy_blocks(copies))

    def row_form(self) -> RowForm | None:
        return self._shards.form

    def start_read(self, group: int, blocks: Ints, dtype: str) -> Reading:
        """The followers' parts are awaited here, so that none is left over for the next read if this one is dropped."""
        own = self._together(Read(group, Array.of(blocks), dtype), lambda: self._local.start_read(group, blocks, dtype))
        parts = self._followers.gather(Part)
        return lambda: self._shards.join(group, len(blocks), [own(), *(part.unpack() for part in parts)])

    def write_rows(self, group: int, blocks: Ints, rows: Rows) -> None:
        own, *others = self._shards.cut(group, rows)
        for rank, part in enumerate(others, 1):
            self._followers.send(rank, Write(group, Array.of(blocks), Part.of(part)))
        self._local.write_rows(group, blocks, own)

    def start(self, batch: Batch) -> Callable[[], None]:
        """Sends a batch into the pipeline. Gives a wait, for any thread, after which its `forward` does not block."""
        stage = self._stage
        circuit = self._together(Forward.of(batch), lambda: stage.start(stage.ops.prepare(batch), {}))
        self._started.append((batch, circuit))
        return lambda: self._or_abandon(circuit.wait)

    def forward(self, batch: Batch) -> Any:
        stage = self._stage
        if not stage.begins_ring:
            return self._together(Forward.of(batch), lambda: self._local.forward(stage.share_tokens(batch)))
        if not self._started:
            self.start(batch)
        while True:  # an older batch is still here if its step has failed
            started, circuit = self._started.popleft()
            hidden = self._together(Collect(), circuit.result, below=stage.layout.tp_size)
            if started is batch:
                return hidden

    def head(self, hidden: Any, rows: Ints) -> Any:
        """Runs the head on the first stage. Its other ranks use their own copy of the last pass's `hidden`."""
        first_stage = self._stage.layout.tp_size
        return self._together(Head(Array.of(rows)), lambda: self._local.head(hidden, rows), below=first_stage)

    def _together(self, message: Message, call: Callable[[], Any], below: int | None = None) -> Any:
        self._followers.broadcast(message, below=below)
        return self._or_abandon(call)

    def _or_abandon(self, call: Callable[[], Any]) -> Any:
        try:
            return call()
        except Exception as error:  # the others are partway through collectives that will now never end
            raise self._followers.abandon(error) from error
