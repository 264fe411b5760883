"""Follows one sequence through its grammar, and keeps account of what the masks cost."""

import threading
from concurrent.futures import Future
from functools import partial
from time import thread_time
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .slots import HostSlots
from .turns import TurnTaker

if TYPE_CHECKING:
    from llguidance import LLMatcher

# In seconds of processor time. A usual mask takes well under the allowance.
_ALLOWANCE = 0.0005
_COSTLY_DEBT = 0.003
_MAX_DEBT = 0.02  # so that some forty cheap masks make up for any past
_CONSUMED_AT_ONCE = 64  # llguidance holds the GIL while it consumes, and a resumed output can be long


class Mask(NamedTuple):
    bits: bytes  # one for each token
    accepting: bool  # the output may end here
    error: str | None  # the output has left the grammar, or the grammar has passed one of llguidance's limits


class SharedGrammar:
    """A compiled grammar, for all the sequences that follow it.

    Its copies share one lexer, and llguidance waits for that with the GIL held. So they take turns by `lock` instead.
    """

    def __init__(self, start: "LLMatcher") -> None:
        self.start = start
        self.lock = threading.Lock()
        self._debt = 0.0  # what its recent masks took beyond their allowance

    @property
    def is_costly(self) -> bool:
        return self._debt > _COSTLY_DEBT

    def charge(self, seconds: float) -> None:
        self._debt = min(max(self._debt + seconds - _ALLOWANCE, 0.0), _MAX_DEBT)


class Follower:
    """Keeps a matcher at the end of whatever output it is asked about, so preemption and drafts need no care."""

    def __init__(self, grammar: SharedGrammar, slots: HostSlots, slot: int, background: TurnTaker) -> None:
        self.grammar = grammar
        self._slots = slots
        self._slot = slot
        self._background = background
        self._matcher: LLMatcher | None = None  # copied for the first mask, as part of its cost
        self._consumed = np.zeros(0, np.int32)
        self._requested: Future[Mask | None] | None = None
        self._requested_length = 0

    def mask_at(self, length: int) -> Mask | None:
        """The mask after the row's first `length` tokens, or None if it is not ready.

        A costly grammar has one only at the row's own length, so that drafts cannot displace the one that counts.
        """
        if self.grammar.is_costly:
            if length != self._slots.length.item(self._slot):
                return None
            requested = self.request()
            return requested.result() if requested.done() else None
        if self._requested is not None:  # from when the grammar was costly
            requested, self._requested = self._requested, None
            if not requested.cancel() and length == self._requested_length:
                return requested.result()
        return self._compute(self._output(length))

    def request(self) -> "Future[Mask | None]":
        """Have the mask at the row's own length computed in the background, unless that has been asked for."""
        length = self._slots.length.item(self._slot)
        if self._requested is None or length != self._requested_length:
            call = partial(self._compute_if_wanted, self._output(length).copy())
            self._requested = self._background.submit(self.grammar, call)
            self._requested_length = length
        return self._requested

    def cancel(self) -> None:
        if self._requested is not None:
            self._requested.cancel()

    def _output(self, length: int) -> NDArray[np.int32]:
        return self._slots.token_ids[self._slot, self._slots.prompt_length.item(self._slot) : length]

    def _compute_if_wanted(self, output: NDArray[np.int32]) -> Mask | None:
        """After the last request has left there is no further step, and so nobody to call `cancel`."""
        return None if self._slots.finished.item(self._slot) else self._compute(output)

    def _compute(self, output: NDArray[np.int32]) -> Mask:
        with self.grammar.lock:
            started = thread_time()
            matcher = self._matcher_after(output)
            bits = matcher.compute_bitmask()
            error = matcher.get_error().splitlines()[0] if matcher.is_error() else None
            mask = Mask(bits, matcher.is_accepting(), error)
            self.grammar.charge(thread_time() - started)
        return mask

    def _matcher_after(self, output: NDArray[np.int32]) -> "LLMatcher":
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
            if consumed < len(tokens):
                break
        self._consumed = output[:shared].copy()
        return self._matcher
