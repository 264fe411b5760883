"""Grammars, and the masks that hold a sequence to one."""

from collections.abc import Mapping, Sequence
from concurrent import futures
from time import monotonic
from typing import TYPE_CHECKING, Any, Literal, NamedTuple
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

from .arrays import Array
from .batched_masks import Wanted, compute_in_batches
from .draws import Draws
from .following import Follower, Mask, SharedGrammar
from .round_robin import RoundRobinExecutor
from .slots import HostSlots
from .token_rules import Bits, RuleFollower, TokenRules

if TYPE_CHECKING:
    from llguidance import LLMatcher

# How long after its start a step still waits for costly masks.
_WAIT_SECONDS = 0.002
_IDLE_WAIT_SECONDS = 0.02  # if every sequence needs one; it also delays a request that arrives meanwhile


class Grammar(NamedTuple):
    """A constraint on a sequence's output."""

    kind: Literal["json", "regex", "lark"]  # a JSON schema, a regular expression, or llguidance's Lark
    source: str
    compiled: "LLMatcher | None" = None  # at its start, and only ever copied


class GrammarMasks:
    """Holds each constrained sequence to its grammar and its token rules, by masking its logits.

    Cheap masks are computed when they are needed. Costly ones are computed on another thread while the model runs,
    and a row whose mask is not ready in time is deferred. So a costly grammar slows only the sequences that follow it.
    """

    def __init__(self, slots: HostSlots) -> None:
        self._slots = slots
        self._followers: dict[int, Follower] = {}
        self._ruled: dict[int, RuleFollower] = {}
        self._grammars: WeakValueDictionary[int, SharedGrammar] = WeakValueDictionary()  # by the compiled one's id
        self._background = RoundRobinExecutor("slotserve-masks")
        self._awaited: dict[int, futures.Future[Mask | None]] = {}  # in the current step, by slot
        self._deadline = 0.0

    def assign(
        self, changed: Sequence[int], grammars: Mapping[int, Grammar], rules: Mapping[int, TokenRules] | None = None
    ) -> None:
        """Forget the sequences that have finished or whose slots have `changed`, and start following those given."""
        finished = [slot for slot in (*self._followers, *self._ruled) if self._slots.finished.item(slot)]
        for slot in (*changed, *finished):
            self._ruled.pop(slot, None)
            if follower := self._followers.pop(slot, None):
                follower.cancel()
        self._ruled |= {slot: RuleFollower(one) for slot, one in (rules or {}).items()}
        for slot, grammar in grammars.items():
            if (compiled := grammar.compiled) is not None:
                shared = self._grammars.setdefault(id(compiled), SharedGrammar(compiled))
                self._followers[slot] = Follower(shared, self._slots, slot, self._background)

    def followed(self, slots: NDArray[Any]) -> list[int]:
        """Those of `slots` that follow a grammar or token rules."""
        if not (self._followers or self._ruled):
            return []
        return [slot for slot in slots.tolist() if slot in self._followers or slot in self._ruled]

    def note_drawn(self, slot: int, position: int, token: int) -> bool:
        """Take a followed slot's token before the engine commits it. Gives whether its output may go on."""
        self._slots.token_ids[slot, position] = token
        if follower := self._followers.get(slot):
            follower.note_drawn(position)
        return token not in self._slots.stop_ids[slot, : self._slots.stop_count.item(slot)]

    def costly_slots(self) -> set[int]:
        return {slot for slot, follower in self._followers.items() if follower.grammar.is_costly}

    def start_step(self, drawing: NDArray[Any], sequences: int) -> None:
        """Begin the costly masks of the slots that will draw, in a step of so many `sequences`."""
        costly = self.costly_slots()
        self._awaited = {slot: self._followers[slot].request() for slot in drawing.tolist() if slot in costly}
        self._deadline = monotonic() + (_IDLE_WAIT_SECONDS if len(self._awaited) == sequences else _WAIT_SECONDS)

    def wait(self) -> list[int]:
        """Give the masks that `start_step` began a little time. Returns the slots that still have none."""
        if not self._awaited:
            return []
        futures.wait(self._awaited.values(), self._deadline - monotonic())
        return [slot for slot, mask in self._awaited.items() if not mask.done()]

    def apply(self, logits: Array, draws: Draws) -> tuple[dict[int, str], frozenset[int]]:
        """Mask `logits` in place. Gives what went wrong, by row, and the rows whose masks are not ready."""
        if not (self._followers or self._ruled):
            return {}, frozenset()
        wanted = [
            Wanted(row, self._followers[slot], draws.lengths.item(row))
            for row, slot in enumerate(draws.slots.tolist())
            if slot in self._followers
        ]
        # Where the model runs on the host, its own threads hold the cores.
        batched = {} if draws.arrays.shares_host_memory else compute_in_batches(wanted)
        size = -(-logits.shape[1] // 32) * 4  # whole words of 32 bits
        masks: dict[int, Bits] = {}
        problems: dict[int, str] = {}
        deferred = []
        for row, follower, length in wanted:
            if (mask := batched.get(row) or follower.mask_at(length)) is None:
                deferred.append(row)
            elif mask.error is not None:
                problems[row] = f"the grammar could not be followed: {mask.error}"
            else:
                masks[row] = self._bits(mask, draws.slots.item(row), size)
        for row, slot in enumerate(draws.slots.tolist()):
            if (ruled := self._ruled.get(slot)) and (row in masks or slot not in self._followers):
                bits = masks[row] if row in masks else np.full(size, 0xFF, np.uint8)
                start = self._slots.prompt_length.item(slot)
                ruled.restrict(bits, self._slots.token_ids[slot, start : draws.lengths.item(row)], logits.shape[1])
                masks[row] = bits
                if not bits.any():
                    problems[row] = "allowed_token_ids, bad_words and any grammar leave no token that can come next"
        if masks:
            draws.arrays.mask(logits, np.array(list(masks)), np.stack(list(masks.values())).view(np.int32))
        return problems, frozenset(deferred)

    def _bits(self, mask: Mask, slot: int, size: int) -> Bits:
        """A mask in `size` bytes, with every stop id allowed where the output may end."""
        bits = np.zeros(size, np.uint8)
        given = np.frombuffer(mask.bits, np.uint8)[:size]
        bits[: len(given)] = given
        if mask.accepting:  # llguidance knows of only one end token
            for stop in self._slots.stop_ids[slot, : self._slots.stop_count.item(slot)].tolist():
                bits[stop // 8] |= 1 << stop % 8
        return bits
