"""A backend whose steps take set times on a clock of its own, so that no measurement depends on the machine."""

import asyncio
import itertools
from contextvars import ContextVar
from types import SimpleNamespace

from slotserve.backends import SlotResult
from slotserve.server.engine import stats

from .http import CHAT, COMPLETIONS, HI
from .scripted import Scripted

BODIES = {  # a short request for each route that generates
    CHAT: {"messages": HI, "max_tokens": 3},
    COMPLETIONS: {"prompt": "Hi", "max_tokens": 3},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": HI, "max_tokens": 3},
}


class Clock:
    def __init__(self):
        self.now = 1000.0

    def __call__(self):
        return self.now


_CLOCK = ContextVar("clock")


class Paced(Scripted):
    """A step takes `step_ms`, and more for each sequence, each token of their contexts, and each token of a prompt.

    An engine goes by the clock of the last one that was made before it started.
    """

    def __init__(self, model, patch, step_ms, *, row_ms=0.0, context_ms=0.0, prompt_ms=0.0, **limits):
        super().__init__(model, "one two three", **limits)
        self.step_ms, self.row_ms, self.context_ms, self.prompt_ms = step_ms, row_ms, context_ms, prompt_ms
        self.stalls_ms = itertools.repeat(0)
        self.tokens = itertools.repeat(1)  # that each step gives a sequence
        self.clock = Clock()
        self._allowed = float("inf")
        self._moved = asyncio.Condition()
        self._free_at = 0.0
        self.is_held = False
        _CLOCK.set(self.clock)
        patch.setattr(stats, "time", SimpleNamespace(monotonic=lambda: _CLOCK.get().now))

    @property
    def served(self):
        """Sequences, less a probe's, whose prompts are one token."""
        return sum(1 for row in self.rows if row.prompt_length > 1)

    async def advance(self, steps):
        """Run that many more steps, and then hold the next. There must be work for them all."""
        async with self._moved:
            self._allowed, self.is_held = steps, False
            self._moved.notify_all()
            await self._moved.wait_for(lambda: self.is_held)

    async def run_freely(self):
        async with self._moved:
            self._allowed = float("inf")
            self._moved.notify_all()

    def hold(self):
        self._allowed = 0

    async def step(self, batch, slots):
        rows = len(batch.slots)
        costs = (self.row_ms * rows, self.context_ms * batch.positions[batch.draw_at].sum())
        ms = self.step_ms + sum(costs) + self.prompt_ms * (len(batch.tokens) - rows) + next(self.stalls_ms)
        start = self.clock.now if self.limits.pipelined else max(self.clock.now, self._free_at)
        self._free_at = end = start + float(ms) / 1000
        async with self._moved:
            while self._allowed <= 0:
                self.is_held = True
                self._moved.notify_all()
                await self._moved.wait()
            self._allowed -= 1
        await super().step(batch, slots)
        self.clock.now = max(self.clock.now, end)
        count = next(self.tokens)
        drawing = batch.token_slots[batch.draw_at] if self.limits.cache_groups else batch.slots
        return [SlotResult(slot, self.script[:1] * count) for slot in drawing.tolist()]
