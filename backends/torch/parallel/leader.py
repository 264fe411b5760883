"""Rank 0's runner, which has the followers make each call along with it."""

from collections.abc import Callable, Sequence
from typing import Any

from ...batch import Batch, Ints
from ...runtime.runner import Runner
from .messages import Allocate, Allocated, Array, Copy, Forward, Logits, Measure, Measured, Message
from .team import Team


class LeadRunner(Runner):
    def __init__(self, local: Runner, team: Team, width: int, block_bytes: Sequence[int], sharers: int) -> None:
        """`block_bytes` are the followers'. `sharers` is how many ranks draw on the same memory as this one."""
        super().__init__(local.decoder, local.max_tokens, local.max_logit_rows)
        self._local, self._team, self._width = local, team, width
        self._block_bytes, self._sharers = block_bytes, sharers

    def free_memory(self) -> int:
        """As much as would hold the same number of blocks here as fit on the tightest rank."""
        self._team.tell(Measure())
        own = self._local.free_memory() // self._sharers
        others = zip(self._team.hear(Measured), self._block_bytes, strict=True)
        return min(own, *(reply.free * self.decoder.block_bytes // size for reply, size in others))

    def allocate(self, blocks: int) -> None:
        self._team.tell(Allocate(blocks))
        self._local.allocate(blocks)
        self._team.hear(Allocated)

    def copy_blocks(self, copies: Ints) -> None:
        self._together(Copy(Array.of(copies)), lambda: self._local.copy_blocks(copies))

    def forward(self, batch: Batch) -> Any:
        return self._together(Forward.of(batch), lambda: self._local.forward(batch))

    def logits(self, hidden: Any, rows: Ints) -> Any:
        """`hidden` must be the result of the last `forward`, which the rest of the first stage holds too."""
        return self._together(Logits(Array.of(rows)), lambda: self._local.logits(hidden, rows), below=self._width)

    def _together(self, message: Message, call: Callable[[], Any], below: int | None = None) -> Any:
        self._team.tell(message, below=below)
        try:
            return call()
        except Exception as error:  # the others are partway through collectives that will now never end
            raise self._team.abandon(error) from error
