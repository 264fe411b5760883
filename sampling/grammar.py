"""Grammars, and the masks that hold a sequence to one."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .arrays import MASKED, Array
from .draws import Draws

if TYPE_CHECKING:
    from llguidance import LLMatcher


class Grammar(NamedTuple):
    kind: Literal["json", "regex", "lark"]  # a JSON schema, a regular expression, or llguidance's Lark
    source: str
    compiled: "LLMatcher | None" = None  # at its start, and only ever copied


class GrammarProblem(str):
    """Why a row failed, where the fault lies with the grammar that its request gave."""


class _Follower:
    """Keeps a matcher at the end of whatever output it is asked about, so preemption and drafts need no care."""

    def __init__(self, start: "LLMatcher") -> None:
        self.matcher = start.deep_copy()
        self._consumed = np.zeros(0, np.int32)

    def allowed_after(self, output: NDArray[np.int32]) -> bytes | None:
        """A bit for each token. None where the output has left the grammar, or the grammar has proved too costly."""
        shared = min(len(output), len(self._consumed))
        differing = np.flatnonzero(output[:shared] != self._consumed[:shared])
        shared = int(differing[0]) if len(differing) else shared
        if shared < len(self._consumed):
            self.matcher.rollback(len(self._consumed) - shared)
        shared += self.matcher.try_consume_tokens(output[shared:].tolist())
        self._consumed = output[:shared].copy()
        mask = self.matcher.compute_bitmask()
        return None if self.matcher.is_error() else mask


class GrammarMasks:
    def __init__(self) -> None:
        self._followers: dict[int, _Follower] = {}

    def seat(self, slots: Sequence[int], grammars: Mapping[int, Grammar]) -> None:
        """`slots` hold new sequences, and those in `grammars` are constrained."""
        for slot in slots:
            self._followers.pop(slot, None)
            if slot in grammars and (compiled := grammars[slot].compiled) is not None:
                self._followers[slot] = _Follower(compiled)

    def apply(self, logits: Array, draws: Draws) -> dict[int, str]:
        """Mask `logits` in place. Gives what went wrong, by row."""
        masks = {}
        problems: dict[int, str] = {}
        for row, slot in enumerate(draws.slots.tolist() if self._followers else ()):
            if follower := self._followers.get(slot):
                output = draws.host.token_ids[slot, draws.host.prompt_length[slot] : draws.lengths[row]]
                if (mask := follower.allowed_after(output)) is None:
                    cause = follower.matcher.get_error().splitlines()[0]
                    problems[row] = GrammarProblem(f"the grammar could not be followed: {cause}")
                else:
                    masks[row] = np.unpackbits(np.frombuffer(mask, np.uint8), count=logits.shape[1], bitorder="little")
                    if follower.matcher.is_accepting():  # llguidance knows of only one end token
                        masks[row][draws.host.stop_ids[slot, : draws.host.stop_count[slot]]] = 1
        if masks:
            arrays = draws.arrays
            rows, allowed = (
                arrays.upload(np.array(list(masks))),
                arrays.upload(np.stack(list(masks.values())).view(bool)),
            )
            arrays.assign(logits, (rows,), arrays.where(allowed, logits[rows], MASKED))
        return problems
