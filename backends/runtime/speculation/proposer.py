from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from ....sampling import HostSlots, Sampler
from ...batch import Batch, Ints
from ..runner import Runner


class DraftWriter:
    """Writes drafts into the slot buffer past each row's length, where penalties and grammars see them."""

    def __init__(self, slots: HostSlots, sampler: Sampler) -> None:
        self.slots = slots
        self.sampler = sampler

    def write(self, slots: Ints, positions: Ints, tokens: Ints) -> None:
        self.slots.token_ids[slots, positions] = tokens
        self.sampler.sync(slots[:0], slots, positions, tokens)

    def draw(self, logits: Any, slots: Ints, positions: Ints) -> Ints:
        """Draw with the very noise that the model's own logits will meet at those positions, and write the result."""
        tokens = np.array(self.sampler.sample(logits, slots, positions).tokens, np.int32)
        self.write(slots, positions, tokens)
        return tokens


class Proposer(ABC):
    runners: Sequence[Runner] = ()  # models of its own, whose caches follow the same block tables
    cost: float = 0.0  # of proposing a token, as a share of one step of the model

    @abstractmethod
    def propose(self, batch: Batch, counts: dict[int, int], writer: DraftWriter) -> dict[int, list[int]]:
        """Gives, for each sequence in `counts`, up to that many tokens to follow it. Called before every step."""

    def observe(self, hidden: Any, batch: Batch, kept: list[int], tokens: list[int], writer: DraftWriter) -> None:  # noqa: B027
        """Learns what a step drew: a token for each of `batch.draw_at`. `kept` points at each sequence's last."""
