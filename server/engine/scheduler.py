"""Decides which tokens each step computes."""

import math
from collections.abc import Callable

from ...backends import Limits
from .cache import Cache
from .sequence import NO_SLOT, Sequence
from .waiting import WaitingQueue

Plan = dict[Sequence, int]  # how many tokens of each sequence a step computes

# Admitting a sequence takes time on the event loop for each of its tokens, cached or not. Past this many, the rest
# wait for the next step.
_ADMITTED_TOKENS = 2**16


class Scheduler:
    """Shares each step's budget of tokens: first among the running sequences, then among those that wait.

    A sequence is admitted only while a step has tokens to spare. So every running sequence advances at every step,
    unless it must wait for a step in flight, and at most one, the newest, has more of its prompt left than fits.
    """

    def __init__(
        self, limits: Limits, on_assign: Callable[[Sequence], None], on_release: Callable[[int], None]
    ) -> None:
        self.cache = Cache(limits)
        self.waiting = WaitingQueue()
        self.running: dict[int, Sequence] = {}  # by slot, oldest first
        self.preemptions = 0
        # Whether more than so many tokens of the next sequence are on their way into the cache.
        self.must_wait: Callable[[Sequence, int], bool] = lambda sequence, cached: False
        self._limits = limits
        self._free_slots = list(reversed(range(limits.max_num_seqs)))
        self._on_assign = on_assign  # called with each sequence that gets a slot
        self._on_release = on_release  # and with each slot that is given up

    def schedule(self, *, steps_in_flight: bool = False) -> Plan:
        """Plan the next step, and give its sequences the blocks that it needs. It is empty if there is none yet."""
        plan: Plan = {}
        budget = self._limits.max_num_batched_tokens - self._limits.image_overrun
        preempted = False
        # A pipeline's stages are all busy only if each step in flight has its share of the decoding sequences.
        share = math.ceil(len(self.running) / (self._limits.steps_in_flight if self._limits.pipelined else 1))
        for sequence, wanted in self._ready():
            if wanted == 1 and len(plan) >= share:
                continue
            count = self._chunk(sequence, sequence.computed + sequence.in_flight, min(wanted, max(budget, 0)))
            if wanted and not count:
                break
            # Preempt until it fits. It may be the victim itself, now or on an earlier sequence's turn.
            while sequence.slot != NO_SLOT and not self.cache.grow(sequence, count):
                if steps_in_flight:
                    return {}  # they hold the victim's blocks, and may free enough when they return
                budget += plan.pop(self._preempt(), 0)
                preempted = True
            if sequence.slot != NO_SLOT:
                plan[sequence] = count
                budget -= count
        # Budget that a preemption gave back is not spare: a half-read prompt may have had its share already.
        if not (preempted and plan) and self._can_admit(budget):
            self._admit(plan, budget)
        if self._limits.lookahead:
            for sequence, count in plan.items():  # where this finds no room, the backend drafts less
                self.cache.grow(sequence, count + sequence.draft_room(self._limits))
        if states := self.cache.states:  # the tokens that a cut leaves over go to nobody, so they fit the next step
            return {sequence: states.cut(sequence, count) for sequence, count in plan.items()}
        return plan

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot == NO_SLOT:
            self.waiting.remove(sequence)
        else:
            self._free(sequence)

    def _ready(self) -> list[tuple[Sequence, int]]:
        """The running sequences that can be in the next step, each with the number of tokens that it could bring."""
        takes_pending = not (self._limits.pipelined or self._limits.lookahead)
        ready: list[tuple[Sequence, int]] = []
        for sequence in self.running.values():
            wanted = sequence.length - sequence.computed - sequence.in_flight
            if sequence.ended:  # a step in flight still holds it
                continue
            if wanted > 0 or not sequence.in_flight:
                ready.append((sequence, wanted))
            elif takes_pending and sequence.can_run_ahead:
                ready.append((sequence, 1))
        return ready

    def _chunk(self, sequence: Sequence, start: int, count: int) -> int:
        """`count`, or more where the tokens from `start` would end inside an image whose tokens see each other."""
        for span in sequence.job.images if self._limits.image_overrun and count else ():
            if span.start < start + count < span.end:
                return span.end - start
        return count

    def _can_admit(self, budget: int) -> bool:
        if not (budget > 0 and self.waiting and self._free_slots):
            return False
        return not self.cache.still_lacks_room(self.waiting.peek())

    def _admit(self, plan: Plan, budget: int) -> None:
        """Add waiting sequences to the plan, in order, until one has to wait."""
        # The blocks that this step and those in flight will publish. A sequence that needs one waits for it.
        filling = {digest for other in self.running.values() for digest in self._filled_by(other, plan.get(other, 0))}
        admitted_tokens = 0
        while admitted_tokens < _ADMITTED_TOKENS and self._can_admit(budget):
            sequence = self.waiting.peek()
            cached = self.cache.cached_prefix(sequence)
            if filling.intersection(self.cache.completed_by(sequence, cached, sequence.skippable)):
                return  # one step from now, more of its prompt will be cached
            if self.must_wait(sequence, cached):
                return
            count = self._chunk(sequence, cached, min(sequence.length - cached, budget))
            if (self._limits.whole_prompts and count < sequence.length) or not self.cache.attach(sequence, cached):
                return
            if not self.cache.grow(sequence, count):
                self.cache.release(sequence)
                return
            self.waiting.pop()
            sequence.slot = self._free_slots.pop()
            self.running[sequence.slot] = sequence
            self._on_assign(sequence)
            plan[sequence] = count
            budget -= count
            admitted_tokens += sequence.length
            filling.update(self._filled_by(sequence, count))

    def _filled_by(self, sequence: Sequence, count: int) -> list[bytes]:
        end = min(sequence.computed + sequence.in_flight + count, sequence.length)  # a pending token has no digest
        return self.cache.completed_by(sequence, sequence.computed, end)

    def _preempt(self) -> Sequence:
        """Send the newest of the least urgent sequences back to wait. It recomputes whatever the cache then lacks."""
        victim = max(reversed(self.running.values()), key=lambda sequence: sequence.job.priority)
        self._free(victim)
        self.waiting.push_front(victim)
        self.preemptions += 1
        return victim

    def _free(self, sequence: Sequence) -> None:
        slot = sequence.slot
        sequence.slot = NO_SLOT
        self.cache.release(sequence)
        del self.running[slot]
        self._free_slots.append(slot)
        self._on_release(slot)
