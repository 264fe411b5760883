"""What goes into one step, and what comes out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..sampling import Grammar, TokenLogprobs
from ..sampling.token_rules import TokenRules

Ints = NDArray[np.int32]
FinishReason = Literal["stop", "length"]

PENDING = -1  # in `Batch.tokens`: the id that a step still in flight is drawing for this slot
EMPTY_STATE = 0  # in `Batch.state_sources`: the zeros that a sequence starts from, which are never written


def _none() -> Ints:
    return np.zeros(0, np.int32)


@dataclass(frozen=True, eq=False)
class ImageSpan:
    """Tokens of a prompt that stand for an image, or for one tile of it."""

    start: int
    grid: tuple[int, int]  # rows and columns of tokens
    digest: bytes  # of the pixels
    embeddings: NDArray[np.float32]  # what `Backend.encode_image` gave: [layers that take them, tokens, features]

    @property
    def end(self) -> int:
        return self.start + self.grid[0] * self.grid[1]


@dataclass(frozen=True)
class Batch:
    """Flat arrays only, so that it can be sent to other processes. It does not change while a step runs."""

    slots: Ints  # [sequences]
    starts: Ints  # [sequences + 1]; sequence i owns tokens[starts[i]:starts[i + 1]]
    tokens: Ints  # [tokens]; with several steps in flight, a sequence's only token may be `PENDING`
    positions: Ints  # [tokens], consecutive within a sequence
    block_tables: Ints  # [cache groups, sequences, blocks]; entries that no token attends to are 0
    draw_at: Ints  # indices into `tokens` whose next token is to be sampled
    score_at: Ints  # indices into `tokens` whose next prompt token needs its logprob
    changed_slots: Ints  # rows of the slot buffer written since the last step
    adapters: Ints = field(default_factory=_none)  # [sequences], or empty where none uses one
    lookahead: Ints = field(default_factory=_none)  # [sequences]: room in the tables for draft tokens; see `Limits`
    block_copies: Ints = field(default_factory=_none)  # [copies, 3]: group, source, target; made before the step
    # Of the changed slots, those that have one.
    grammars: Mapping[int, Grammar] = field(default_factory=dict)
    cache_salts: Mapping[int, str] = field(default_factory=dict)
    # Set by `StepBackend`, where a token is `PENDING`: all of `tokens` as int64 on the device, with those filled in.
    device_tokens: Any = None
    # [sequences], where `Limits.states` is set: the state before each one's tokens, and where the state after them
    # goes. Most often the two are the same. Sequences may share a source, but a target is no other's source or target.
    state_sources: Ints = field(default_factory=_none)
    state_targets: Ints = field(default_factory=_none)
    token_rules: Mapping[int, TokenRules] = field(default_factory=dict)  # as `grammars`
    # Of the slots whose prompts have images, all their spans in order, whether or not this step touches them.
    images: Mapping[int, Sequence[ImageSpan]] = field(default_factory=dict)
    # Set by `StepBackend`, where an image's tokens see each other: [cache groups, tokens], the last position each sees.
    last_seen: Ints = field(default_factory=_none)
    # [sequences], where `Limits.whole_prompts` is set: where the tokens of type 1 begin in a pair of texts, or else 0.
    second_starts: Ints = field(default_factory=_none)

    @cached_property
    def token_sequences(self) -> Ints:
        """For each token, the index of its sequence in this batch."""
        return np.repeat(np.arange(len(self.slots), dtype=np.int32), np.diff(self.starts))

    @cached_property
    def token_slots(self) -> Ints:
        return self.slots[self.token_sequences]

    @property
    def token_adapters(self) -> Ints:
        return self.adapters[self.token_sequences] if len(self.adapters) else np.zeros_like(self.tokens)

    @property
    def token_types(self) -> Ints:
        if not len(self.second_starts):
            return np.zeros_like(self.tokens)
        starts = self.second_starts[self.token_sequences]
        return np.asarray((starts > 0) & (self.positions >= starts), np.int32)

    def keys_by(self, name: Literal["positions", "adapters", "token_types"]) -> Ints:
        """For each token, its row in a table of that kind."""
        return (
            self.positions if name == "positions" else self.token_adapters if name == "adapters" else self.token_types
        )

    @property
    def context_lengths(self) -> Ints:
        """For each sequence, the tokens in its cache once this step has run."""
        return self.positions[self.starts[1:] - 1] + np.int32(1)

    def last_seen_in(self, group: int) -> Ints:
        return self.last_seen[group] if len(self.last_seen) else self.positions

    def cache_entries(self, group: int, block_size: int) -> Ints:
        """For each token, `block * block_size + offset`: where its key and value go."""
        blocks = self.block_tables[group, self.token_sequences, self.positions // block_size]
        return np.asarray(blocks * block_size + self.positions % block_size, np.int32)


@dataclass(slots=True)
class SlotResult:
    """What a step produced for one slot. A slot with nothing to report may be left out."""

    slot: int
    tokens: Sequence[int] = ()
    logprobs: Sequence[TokenLogprobs] = ()  # one per token, if the row asks for logprobs
    prompt_logprobs: Sequence[TokenLogprobs] = ()  # one per entry of `score_at` that is this slot's
    vector: NDArray[np.float32] | None = None  # an embedding, which comes with a finish reason
    finish_reason: FinishReason | None = None  # only for a runtime that ends sequences by itself
    error: str | None = None  # ends this sequence's request, and no other
    caller_at_fault: bool = False  # the error lies in what the request asked for, so a retry cannot help
    deferred: bool = False  # no token could be drawn yet, so the next step is to bring the slot's last token again
