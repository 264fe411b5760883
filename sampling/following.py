"""Follows one sequence through its grammar, and keeps account of what the masks cost."""

import threading
from concurrent.futures import Future
from functools import partial
from time import thread_time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .round_robin import RoundRobinExecutor
from .slots import HostSlots

if TYPE_CHECKING:
    from llguidance import LLMatcher

# In seconds of processor time. A usual mask takes well under the allowance.
ALLOWANCE = 0.0005
_COSTLY_DEBT = 0.003
_MAX_DEBT = 0.02  # capped, so that about forty cheap masks make any grammar cheap again
_TIMED_AFTER_A_SLOW_BATCH = 40  # masks
_CONSUMED_AT_ONCE = 64  # llguidance holds the GIL while it consumes, and a resumed output can be long


class Mask(NamedTuple):
    """The tokens that a grammar allows next."""

    bits: bytes  # one for each token
    accepting: bool  # the output may end here
    error: str | None  # the output has left the grammar, or the grammar has passed one of llguidance's limits


def read_mask(matcher: "LLMatcher", bits: bytes) -> Mask:
    """The mask whose `bits` the matcher has just computed."""
    error = matcher.get_error().splitlines()[0] if matcher.is_error() else None
    return Mask(bits, matcher.is_accepting(), error)


class SharedGrammar:
    """A compiled grammar, for all the sequences that follow it.

    Its copies share one lexer. llguidance would wait for that lexer with the GIL held, so they wait on `lock` first.
    """

    def __init__(self, start: "LLMatcher") -> None:
        self.start = start
        self.lock = threading.Lock()
        self._debt = 0.0  # what its recent masks took beyond their allowance
        self._left_to_time = 1  # masks to time one by one, before any joins a batch
        self.mask_bytes = 0  # known from the first mask

    @property
    def is_costly(self) -> bool:
        return self._debt > _COSTLY_DEBT

    @property
    def is_known_to_be_cheap(self) -> bool:
        return not self._debt and not self._left_to_time

    def time_alone(self) -> None:
        """Keep the next masks out of batches."""
        self._left_to_time = _TIMED_AFTER_A_SLOW_BATCH

    def charge(self, seconds: float) -> None:
        """Record the processor time that one mask took."""
        self._debt = min(max(self._debt + seconds - ALLOWANCE, 0.0), _MAX_DEBT)
        self._left_to_time = max(self._left_to_time - 1, 0)


class Follower:
    """Computes one sequence's masks.

    Its matcher is moved, back or forward, to whatever output the slot holds. So preemption and rejected drafts need
    no handling of their own.
    """

    def __init__(self, grammar: SharedGrammar, slots: HostSlots, slot: int, background: RoundRobinExecutor) -> None:
        self.grammar = grammar
        self._slots = slots
        self._slot = slot
        self._background = background
        self._matcher: LLMatcher | None = None  # copied for the first mask, as part of its cost
        self._consumed = np.zeros(0, np.int32)
        self._requested: Future[Mask | None] | None = None
        self._requested_length = 0
        self._drawn_length = 0

    @property
    def can_join_a_batch(self) -> bool:
        return self._requested is None and self.grammar.is_known_to_be_cheap

    def matcher_at(self, length: int) -> "LLMatcher":
        """The matcher, moved to after the row's first `length` tokens. The caller holds the grammar's lock."""
        return self._matcher_after(self._output(length))

    def note_drawn(self, position: int) -> None:
        """Count a token that an earlier step has drawn, and that the engine may not have committed yet."""
        self._drawn_length = position + 1

    def mask_at(self, length: int) -> Mask | None:
        """The mask after the row's first `length` tokens, or None if it is not ready.

        A costly grammar has a mask only after the drawn tokens. A draft's mask would replace that request.
        """
        if self.grammar.is_costly:
            if length != self._length:
                return None
            requested = self.request()
            return requested.result() if requested.done() else None
        if self._requested is not None:  # from when the grammar was costly
            requested = self._requested
            self._requested = None
            if not requested.cancel() and length == self._requested_length:
                return requested.result()
        return self._compute(self._output(length))

    def request(self) -> "Future[Mask | None]":
        """Start computing the mask after the drawn tokens in the background, unless that has begun."""
        length = self._length
        if self._requested is None or length != self._requested_length:
            call = partial(self._compute_if_wanted, self._output(length).copy())
            self._requested = self._background.submit(self.grammar, call)
            self._requested_length = length
        return self._requested

    def cancel(self) -> None:
        """Drop the background request, if it has not started."""
        if self._requested is not None:
            self._requested.cancel()

    @property
    def _length(self) -> int:
        """The row's tokens, drafts aside."""
        return max(int(self._slots.length.item(self._slot)), self._drawn_length)

    def _output(self, length: int) -> NDArray[np.int32]:
        return self._slots.token_ids[self._slot, self._slots.prompt_length.item(self._slot) : length]

    def _compute_if_wanted(self, output: NDArray[np.int32]) -> Mask | None:
        """Skip the mask of a finished sequence. Only a later step would `cancel` it, and there may be none."""
        return None if self._slots.finished.item(self._slot) else self._compute(output)

    def _compute(self, output: NDArray[np.int32]) -> Mask:
        with self.grammar.lock:
            started = thread_time()
            matcher = self._matcher_after(output)
            mask = read_mask(matcher, matcher.compute_bitmask())
            self.grammar.mask_bytes = len(mask.bits)
            self.grammar.charge(thread_time() - started)
        return mask

    def _matcher_after(self, output: NDArray[np.int32]) -> "LLMatcher":
        """Roll the matcher back to where `output` parts from what it has consumed, then consume the rest."""
        if self._matcher is None:
            self._matcher = self.grammar.start.deep_copy()
        shared = min(len(output), len(self._consumed))
        differing = np.flatnonzero(output[:shared] != self._consumed[:shared])
        shared = int(differing[0]) if len(differing) else shared
        if shared < len(self._consumed):
            self._matcher.rollback(len(self._consumed) - shared)
        while shared < len(output):
            tokens = output[shared : shared + _CONSUMED_AT_ONCE].tolist()
            consumed = self._matcher.try_consume_tokens(tokens)
            shared += consumed
            if consumed < len(tokens):  # a draft that the grammar does not allow
                break
        self._consumed = output[:shared].copy()
        return self._matcher
