"""One step of generation: run the model, score the prompts that ask for it, and sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...sampling import Arrays, HostSlots, LogitsProcessor, Sampler, TokenLogprobs
from ...sampling.sampler import Drawn
from ..batch import Batch, Ints, SlotResult
from .runner import Pass, Runner

SCORED_AT_ONCE = 64  # bounds the logits held for prompt logprobs


class Generator:
    def __init__(self, runner: Runner, forward: Pass, arrays: Arrays, processors: Sequence[LogitsProcessor]) -> None:
        self.runner = runner
        self._forward = forward
        self._arrays = arrays
        self._processors = processors
        self._sampler: Sampler | None = None

    def __call__(self, batch: Batch, slots: HostSlots) -> list[SlotResult]:
        sampler = self.prepare(batch, slots)
        _, results, drawn = self.run(batch, sampler)
        for row, slot in enumerate(batch.token_slots[batch.draw_at].tolist()):
            take(results.setdefault(slot, SlotResult(slot)), drawn, range(row, row + 1))
        return list(results.values())

    def prepare(self, batch: Batch, slots: HostSlots) -> Sampler:
        """The sampler, brought up to date with the batch."""
        if self._sampler is None:
            self._sampler = Sampler(self._arrays, slots, self._processors)
        self._sampler.sync(batch.changed_slots, batch.token_slots, batch.positions, batch.tokens)
        self._sampler.grammars.assign(batch.changed_slots.tolist(), batch.grammars)
        self._sampler.grammars.start_step(batch.token_slots[batch.draw_at], len(batch.slots))
        return self._sampler

    def run(self, batch: Batch, sampler: Sampler) -> tuple[Any, dict[int, SlotResult], Drawn]:
        """The hidden states, the results so far by slot, and a draw for each of `batch.draw_at`."""
        hidden, token_slots = self._forward(batch), batch.token_slots
        scored: dict[int, list[TokenLogprobs]] = {}
        for start in range(0, len(batch.score_at), SCORED_AT_ONCE):
            rows = batch.score_at[start : start + SCORED_AT_ONCE]
            entries = sampler.score(self.runner.head(hidden, rows), token_slots[rows], batch.positions[rows] + 1)
            for slot, entry in zip(token_slots[rows].tolist(), entries, strict=True):
                scored.setdefault(slot, []).append(entry)
        if late := sampler.grammars.wait():
            ready = np.flatnonzero(~np.isin(token_slots[batch.draw_at], late))
            drawn = _spread(
                self._draw(hidden, batch, batch.draw_at[ready], sampler), ready.tolist(), len(batch.draw_at)
            )
        else:
            drawn = self._draw(hidden, batch, batch.draw_at, sampler)
        return hidden, {slot: SlotResult(slot, prompt_logprobs=entries) for slot, entries in scored.items()}, drawn

    def _draw(self, hidden: Any, batch: Batch, rows: Ints, sampler: Sampler) -> Drawn:
        if not len(rows):
            return Drawn([], {}, {})
        return sampler.sample(self.runner.head(hidden, rows), batch.token_slots[rows], batch.positions[rows] + 1)


def _spread(drawn: Drawn, places: list[int], count: int) -> Drawn:
    """`count` draws, of which those at `places` are `drawn`'s and the rest are deferred."""
    tokens = dict(zip(places, drawn.tokens, strict=True))
    return Drawn(
        tokens=[tokens.get(place, 0) for place in range(count)],
        logprobs={places[row]: entry for row, entry in drawn.logprobs.items()},
        failed={places[row]: problem for row, problem in drawn.failed.items()},
        deferred=frozenset(range(count)).difference(places).union(places[row] for row in drawn.deferred),
    )


def take(result: SlotResult, drawn: Drawn, rows: range) -> None:
    """Give a slot the tokens of its rows, up to the first that was deferred."""
    if drawn.deferred:
        rows = range(rows.start, min(drawn.deferred.intersection(rows), default=rows.stop))
        result.deferred = not rows
    result.tokens = drawn.tokens[rows.start : rows.stop]
    if rows.start in drawn.logprobs:
        result.logprobs = [drawn.logprobs[row] for row in rows]
    if drawn.failed and (failures := [drawn.failed[row] for row in rows if row in drawn.failed]):
        result.error = failures[0].message
        result.caller_at_fault = failures[0].caller_at_fault
