"""One step of generation: run the model, score the prompts that ask for it, and sample."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ...sampling import Arrays, HostSlots, LogitsProcessor, Sampler, TokenLogprobs
from ...sampling.sampler import Drawn
from ..batch import PENDING, Batch, Ints, SlotResult
from .runner import Pass, Runner

SCORED_AT_ONCE = 64  # bounds the logits held for prompt logprobs

Finish = Callable[[], Sequence[SlotResult]]  # waits for a launched step, on any thread


class _Draws(NamedTuple):
    """The draws of a step that may still be in flight."""

    slots: list[int]
    wait: Callable[[], Drawn]


def _nothing_drawn() -> Drawn:
    return Drawn([], {}, {})


class Generator:
    def __init__(self, runner: Runner, forward: Pass, arrays: Arrays, processors: Sequence[LogitsProcessor]) -> None:
        self.runner = runner
        self._forward = forward
        self._arrays = arrays
        self._processors = processors
        self._sampler: Sampler | None = None
        self._last = _Draws([], _nothing_drawn)

    def launch(self, batch: Batch, slots: HostSlots) -> Finish:
        """Queue a step on the device. Its `PENDING` tokens are those that the step launched just before it draws."""
        sampler = self.prepare(batch, slots)
        void: list[int] = []
        if PENDING in batch.tokens:
            hidden = self._forward(
                replace(batch, device_tokens=sampler.read_tokens(batch.token_slots, batch.positions))
            )
            void = self._catch_up_grammars(batch, sampler)
        else:
            hidden = self._forward(batch)
        results = self._score(hidden, batch, sampler)
        draws = _Draws(batch.token_slots[batch.draw_at].tolist(), self._draw(hidden, batch, sampler, void))
        self._last = draws

        def finish() -> list[SlotResult]:
            drawn = draws.wait()
            for row, slot in enumerate(draws.slots):
                take(results.setdefault(slot, SlotResult(slot)), drawn, range(row, row + 1))
            return list(results.values())

        return finish

    def prepare(self, batch: Batch, slots: HostSlots) -> Sampler:
        """The sampler, brought up to date with the batch."""
        if self._sampler is None:
            self._sampler = Sampler(self._arrays, slots, self._processors)
        known = batch.tokens != PENDING
        self._sampler.sync(batch.changed_slots, batch.token_slots[known], batch.positions[known], batch.tokens[known])
        self._sampler.grammars.assign(batch.changed_slots.tolist(), batch.grammars, batch.token_rules)
        self._sampler.grammars.start_step(batch.token_slots[batch.draw_at[known[batch.draw_at]]], len(batch.slots))
        return self._sampler

    def run(self, batch: Batch, sampler: Sampler) -> tuple[Any, dict[int, SlotResult], Drawn]:
        """The hidden states, the results so far by slot, and a draw for each of `batch.draw_at`."""
        hidden = self._forward(batch)
        return hidden, self._score(hidden, batch, sampler), self._draw(hidden, batch, sampler, [])()

    def _catch_up_grammars(self, batch: Batch, sampler: Sampler) -> list[int]:
        """Give grammars their pending tokens. Returns the slots that have none to go on from, and so cannot draw.

        A mask needs its tokens on the host. The device is busy with this step's pass while the host waits for them.
        """
        grammars = sampler.grammars
        pending = batch.tokens == PENDING
        followed = grammars.followed(batch.token_slots[pending])
        if not followed:
            return []
        positions = dict(zip(batch.token_slots[pending].tolist(), batch.positions[pending].tolist(), strict=True))
        drawn = self._last.wait()
        usable = (row for row in range(len(drawn.tokens)) if row not in drawn.deferred and row not in drawn.failed)
        tokens = {self._last.slots[row]: drawn.tokens[row] for row in usable}
        void = []
        for slot in followed:
            goes_on = slot in tokens and grammars.note_drawn(slot, positions[slot], tokens[slot])
            if not goes_on:
                void.append(slot)
        grammars.start_step(np.setdiff1d(batch.token_slots[batch.draw_at], void), len(batch.slots))
        return void

    def _score(self, hidden: Any, batch: Batch, sampler: Sampler) -> dict[int, SlotResult]:
        scored: dict[int, list[TokenLogprobs]] = {}
        for start in range(0, len(batch.score_at), SCORED_AT_ONCE):
            rows = batch.score_at[start : start + SCORED_AT_ONCE]
            slots = batch.token_slots[rows]
            entries = sampler.score(self.runner.head(hidden, rows), slots, batch.positions[rows] + 1)
            for slot, entry in zip(slots.tolist(), entries, strict=True):
                scored.setdefault(slot, []).append(entry)
        return {slot: SlotResult(slot, prompt_logprobs=entries) for slot, entries in scored.items()}

    def _draw(self, hidden: Any, batch: Batch, sampler: Sampler, void: list[int]) -> Callable[[], Drawn]:
        """Launch a draw for each of `batch.draw_at`. Those of `void` slots, or whose masks are late, are deferred."""
        deferred = void + sampler.grammars.wait()
        if not deferred:
            return self._sample(hidden, batch, batch.draw_at, sampler)
        ready = np.flatnonzero(~np.isin(batch.token_slots[batch.draw_at], deferred))
        wait = self._sample(hidden, batch, batch.draw_at[ready], sampler)
        return lambda: _spread(wait(), ready.tolist(), len(batch.draw_at))

    def _sample(self, hidden: Any, batch: Batch, rows: Ints, sampler: Sampler) -> Callable[[], Drawn]:
        if not len(rows):
            return _nothing_drawn
        return sampler.launch(self.runner.head(hidden, rows), batch.token_slots[rows], batch.positions[rows] + 1)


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
