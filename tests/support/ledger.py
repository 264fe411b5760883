"""A backend with no model, which checks everything that the engine tells it."""

import asyncio
import math
import zlib
from array import array

import numpy as np

from slotserve.backends import PENDING, Backend, CacheGroup, Limits, Probe, SlotResult
from slotserve.sampling import TokenLogprobs

VOCABULARY = 5


def fingerprint(tokens):
    return zlib.crc32(array("i", tokens).tobytes())


def expected_output(prompt, params):
    tokens = list(prompt)
    while len(tokens) < len(prompt) + params.max_tokens:
        tokens.append(_next_token(tokens, params.seed, params.top_k))
        if tokens[-1] in params.stop_token_ids:
            break
    return tokens[len(prompt) :]


def _next_token(tokens, seed, top_k):
    return fingerprint([*tokens, int(seed) % 2**31, top_k]) % VOCABULARY


class LedgerBackend(Backend):
    """Each cache entry holds a fingerprint of the tokens up to it, so reading a wrong or stale block is noticed."""

    def __init__(
        self,
        *,
        blocks=64,
        block_size=4,
        windows=(None,),
        sinks=0,
        sequences=8,
        budget=16,
        lookahead=0,
        window_spare=None,
        steps_in_flight=1,
        pipelined=False,
    ):
        """With `window_spare`, a group with a window has only that many blocks more than one sequence needs."""
        super().__init__()

        def group(window):
            if window is None or window_spare is None:
                return CacheGroup(blocks, window, sinks if window else 0)
            least = math.ceil((window + sinks + budget - 1) / block_size) + 2  # a window, a chunk and two ragged ends
            return CacheGroup(min(least + window_spare, blocks), window, sinks)

        self.limits = Limits(
            vocab_size=VOCABULARY,
            max_model_len=blocks * block_size,
            max_num_seqs=sequences,
            max_num_batched_tokens=budget,
            block_size=block_size,
            cache_groups=tuple(map(group, windows)),
            lookahead=lookahead,
            steps_in_flight=steps_in_flight,
            pipelined=pipelined,
        )
        self.cache = {}
        self.occupied = set()
        self.batches = []
        self.defers = lambda slot: False  # whether to defer this slot's draw
        self.in_flight = []
        self.overlapped = 0  # steps that began while another was in flight
        self._drawn = {}  # by slot and position, as a device keeps them; None for a deferred draw

    @classmethod
    def probe(cls):
        return Probe(True, "needs nothing")

    async def load(self, config):
        return self.limits

    async def step(self, batch, slots):
        self._check_launch(batch)
        self.batches.append(batch)
        self.overlapped += bool(self.in_flight)
        self.in_flight.append(batch)
        try:
            rows = slots.token_ids.copy()
            known = np.arange(rows.shape[1]) < slots.length[batch.slots, None]
            await self.wait(batch)
            unchanged = rows == slots.token_ids
            assert unchanged[batch.slots][known].all(), "a row changed while its step was in flight"
            assert unchanged.all() or self.limits.steps_in_flight > 1
            return self._compute(batch, slots, rows)
        finally:
            self.in_flight = [other for other in self.in_flight if other is not batch]

    async def wait(self, batch):
        """Returns when the step is to take effect."""
        await asyncio.sleep(0)
        if self.limits.steps_in_flight > 1:
            while self.in_flight[0] is not batch:  # noqa: ASYNC110
                await asyncio.sleep(0)
            for _ in range(4):  # time for the engine to commit the step before, and to launch another
                await asyncio.sleep(0)

    def _check_launch(self, batch):
        limits = self.limits
        assert len(self.in_flight) < limits.steps_in_flight
        assert 0 < len(batch.tokens) <= limits.max_num_batched_tokens
        assert self.occupied.isdisjoint(batch.changed_slots), "a slot was reused before its release"
        self.occupied.update(batch.changed_slots.tolist())
        assert self.occupied >= set(batch.slots.tolist()), "a slot runs after its release"
        assert (batch.starts[1:] > batch.starts[:-1]).all(), "a running sequence did not advance"
        self._check_order(batch)
        if limits.steps_in_flight == 1:
            assert self.occupied == set(batch.slots.tolist()), "a running sequence was left out"
        if limits.steps_in_flight == 1 or limits.pipelined or limits.lookahead:
            assert PENDING not in batch.tokens

    def _check_order(self, batch):
        assert set(batch.starts[1:-1] - 1) <= set(batch.draw_at), "a half-read prompt is not the newest sequence"

    def _fill_in(self, batch, rows):
        """Writes the ids that were still being drawn at the launch. Gives the slots where such a draw gave none."""
        void = set()
        for slot in batch.changed_slots.tolist():
            self._drawn[slot] = {}
        for index in np.flatnonzero(batch.tokens == PENDING):
            slot = batch.token_slots.item(index)
            for position, token in self._drawn[slot].items():
                if position <= batch.positions[index]:
                    rows[slot, position] = token or 0
            if self._drawn[slot].get(batch.positions.item(index)) is None:
                void.add(slot)
        return void

    def _compute(self, batch, slots, rows):
        void = self._fill_in(batch, rows)
        for number, group in enumerate(self.limits.cache_groups):
            named = [*batch.block_tables[number].flat, *batch.block_copies[batch.block_copies[:, 0] == number, 1:].flat]
            assert all(0 <= block < group.blocks for block in named), "a block lies outside its group"

        size = self.limits.block_size
        assert not {(g, source) for g, source, _ in batch.block_copies.tolist()} & {
            (g, to) for g, _, to in batch.block_copies.tolist()
        }
        for group, source, target in batch.block_copies.tolist():
            self.cache |= {(group, target * size + i): self.cache.get((group, source * size + i)) for i in range(size)}
        results = {slot: SlotResult(slot, prompt_logprobs=[]) for slot in batch.slots.tolist()}
        places = list(zip(batch.token_sequences.tolist(), batch.positions.tolist(), strict=True))
        for group in range(len(batch.block_tables)):
            entries = batch.cache_entries(group, self.limits.block_size).tolist()
            assert len(set(entries)) == len(entries)
            for entry, (sequence, position) in zip(entries, places, strict=True):
                self.cache[group, entry] = fingerprint(rows[batch.slots[sequence], : position + 1])
        for index, (sequence, position) in enumerate(places):
            slot = batch.slots[sequence].item()
            history = rows[slot, : position + 1].tolist()
            assert batch.tokens[index] in (history[-1], PENDING)
            if slot not in void:
                self._check_visible(batch.block_tables[:, sequence], history)
            if index in batch.score_at:
                results[slot].prompt_logprobs.append(TokenLogprobs(-position))
            if index in batch.draw_at and (slot in void or self.defers(slot)):
                results[slot].deferred = True
                self._drawn[slot][position + 1] = None
            elif index in batch.draw_at:
                results[slot].tokens = [_next_token(history, slots.seed[slot], slots.top_k[slot])]
                self._drawn[slot][position + 1] = results[slot].tokens[0]
                for _ in range(batch.lookahead[sequence] if len(batch.lookahead) else 0):  # drafts that are all right
                    history.append(results[slot].tokens[-1])
                    for group, table in enumerate(batch.block_tables[:, sequence].tolist()):
                        self.cache[group, table[(len(history) - 1) // size] * size + (len(history) - 1) % size] = (
                            fingerprint(history)
                        )
                    results[slot].tokens.append(_next_token(history, slots.seed[slot], slots.top_k[slot]))
        return list(results.values())

    def release(self, slot):
        assert not any(slot in batch.slots for batch in self.in_flight), "a slot was released under a step in flight"
        self.occupied.remove(slot)

    def _check_visible(self, tables, history):
        size = self.limits.block_size
        for group, table in enumerate(tables.tolist()):
            window = self.limits.cache_groups[group].window or len(history)
            sinks = range(min(self.limits.cache_groups[group].sinks, len(history)))
            for position in (*sinks, *range(max(len(history) - window, 0), len(history))):
                entry = table[position // size] * size + position % size
                assert self.cache[group, entry] == fingerprint(history[: position + 1])
