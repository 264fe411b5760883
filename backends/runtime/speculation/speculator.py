"""A step that also runs draft tokens, and keeps those that the sampler would have drawn anyway."""

import math
from dataclasses import replace

import numpy as np

from ....sampling import HostSlots
from ...batch import Batch, SlotResult
from ..generate import Generator, take
from .proposer import DraftWriter, Proposer

_FIRST_GUESS = (1.0, 2.0)  # hits and tries that a new sequence starts with
_MEMORY = 0.8  # what is left of those counts after each step that had a draft


class Speculator:
    def __init__(self, generator: Generator, proposer: Proposer, step_overhead_tokens: float, max_tokens: int) -> None:
        self._generator = generator
        self._proposer = proposer
        self._step_overhead_tokens = step_overhead_tokens
        self._max_tokens = max_tokens
        self._records: dict[int, tuple[float, float]] = {}  # by slot: recent hits and tries

    def __call__(self, batch: Batch, slots: HostSlots) -> list[SlotResult]:
        writer = DraftWriter(slots, self._generator.prepare(batch, slots))
        self._records.update(dict.fromkeys(batch.changed_slots.tolist(), _FIRST_GUESS))
        drawing = batch.token_sequences[batch.draw_at].tolist()
        counts = self._worthwhile(batch, drawing, writer.sampler.grammars.costly_slots())
        # Where no draft is worth running, one token is still proposed. It is not run, but tells how often drafts hit.
        proposed = self._proposer.propose(batch, {sequence: count or 1 for sequence, count in counts.items()}, writer)
        drafts = {
            sequence: usable
            for sequence, draft in proposed.items()
            if (usable := _before_any_stop(draft[: counts[sequence]], batch.slots.item(sequence), slots))
        }

        extended = _with_drafts(batch, drafts) if drafts else batch
        if drafts:
            writer.write(extended.token_slots, extended.positions, extended.tokens)
        hidden, results, drawn = self._generator.run(extended, writer.sampler)

        row = 0
        last_rows = []
        for sequence in drawing:
            slot = batch.slots.item(sequence)
            draft = drafts.get(sequence, [])
            accepted = next((i for i, token in enumerate(draft) if token != drawn.tokens[row + i]), len(draft))
            take(result := results.setdefault(slot, SlotResult(slot)), drawn, range(row, row + accepted + 1))
            if result.tokens:
                last_rows.append(row + len(result.tokens) - 1)
                guesses = draft or proposed.get(sequence, [])[:1]
                self._note(slot, [guess == token for guess, token in zip(guesses, result.tokens, strict=False)])
            row += len(draft) + 1
        self._proposer.observe(hidden, extended, last_rows, drawn.tokens, writer)
        return list(results.values())

    def _worthwhile(self, batch: Batch, drawing: list[int], costly: set[int]) -> dict[int, int]:
        """Chooses each draft's length. Its k-th token is kept with chance p**k, which must beat the cost of its row.

        Slots whose grammar is `costly` get none, since they have a mask only for their next token.
        """
        rows = len(batch.tokens)
        price = len(drawing) / (rows + self._step_overhead_tokens) + self._proposer.cost
        counts = {}
        # A step may pass `_max_tokens` to finish an image.
        spare = min(max(self._max_tokens - rows, 0), self._generator.runner.max_logit_rows - len(drawing))
        for sequence in drawing:
            slot = batch.slots.item(sequence)
            room = batch.lookahead.item(sequence)
            if room and slot not in costly:
                hits, tries = self._records[slot]
                worth = math.log(min(price, 1)) / math.log(min(max(hits / tries, 0.01), 0.99))
                counts[sequence] = min(int(worth), room, spare)
                spare -= counts[sequence]
        return counts

    def _note(self, slot: int, outcomes: list[bool]) -> None:
        if outcomes:
            hits, tries = self._records[slot]
            self._records[slot] = (hits * _MEMORY + sum(outcomes), tries * _MEMORY + len(outcomes))


def _before_any_stop(draft: list[int], slot: int, slots: HostSlots) -> list[int]:
    stops = slots.stop_ids[slot, : slots.stop_count.item(slot)].tolist() if draft else ()
    return draft[: next((index for index, token in enumerate(draft) if token in stops), None)]


def _with_drafts(batch: Batch, drafts: dict[int, list[int]]) -> Batch:
    """The batch with each draft after its sequence's tokens, and a draw after each draft token."""
    extra = np.zeros(len(batch.slots), np.int32)
    extra[list(drafts)] = [len(draft) for draft in drafts.values()]
    starts = batch.starts + np.concatenate([[0], np.cumsum(extra)]).astype(np.int32)
    # Where the old tokens move to. The places left between them are the drafts'.
    moved = np.arange(len(batch.tokens), dtype=np.int32) + (starts - batch.starts)[batch.token_sequences]
    is_draft = np.ones(starts[-1], bool)
    is_draft[moved] = False
    tokens = np.zeros(starts[-1], np.int32)
    tokens[moved] = batch.tokens
    tokens[is_draft] = [token for sequence in sorted(drafts) for token in drafts[sequence]]
    # A sequence's positions go on counting from its first.
    first_positions = batch.positions[batch.starts[:-1]]
    positions = np.repeat(first_positions - starts[:-1], np.diff(starts)) + np.arange(starts[-1], dtype=np.int32)
    draw_at = np.union1d(moved[batch.draw_at], np.flatnonzero(is_draft)).astype(np.int32)
    return replace(
        batch, starts=starts, tokens=tokens, positions=positions, draw_at=draw_at, score_at=moved[batch.score_at]
    )
