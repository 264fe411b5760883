"""Running totals of an engine's steps, for the metrics."""

import time
from collections.abc import Callable, Sequence

from ...backends import Backend, Batch, SlotResult
from ...sampling import HostSlots

# Takes a step that has returned and is not yet committed, the seconds that it took, and those since the last returned.
StepObserver = Callable[[Batch, HostSlots, Sequence[SlotResult], float, float], None]


class StepStats:
    def __init__(self) -> None:
        self.steps = 0
        self.step_seconds = 0.0  # with at least one step in flight
        self.gap_seconds = 0.0  # between steps, while a sequence was running
        self.accepted_drafts = 0
        self.observers: list[StepObserver] = []
        self._in_flight = 0
        self._last_end = 0.0

    async def timed_step(self, backend: Backend, batch: Batch, slots: HostSlots) -> Sequence[SlotResult]:
        """Run a step, and add it to the totals if it succeeds."""
        start = time.monotonic()
        continues = len(batch.changed_slots) < len(batch.slots)  # some sequence was in an earlier step too
        if continues and not self._in_flight:
            self.gap_seconds += start - self._last_end
        self._in_flight += 1
        try:
            results = await backend.step(batch, slots)
        finally:
            self._in_flight -= 1
            previous_end = self._last_end
            self._last_end = end = time.monotonic()
        self.steps += 1
        self.step_seconds += end - max(start, previous_end)  # the time before that was an earlier step's
        for observe in self.observers:
            observe(batch, slots, results, end - start, end - previous_end)
        if len(batch.lookahead):
            self.accepted_drafts += sum(max(len(result.tokens) - 1, 0) for result in results)
        return results
