"""Rules that say from a sequence's output which tokens may come next. Like a grammar, they act through its mask."""

import codecs
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Bits = NDArray[np.uint8]  # one bit for each token, lowest first
Output = NDArray[np.int32]

_OPENS_WITHIN = 64  # tokens
_LONGEST_CHARACTER = 4  # in bytes, and so at most in tokens


class BadWords:
    """Runs of tokens, of which the last may not follow the others."""

    def __init__(self, words: Iterable[Sequence[int]]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}
        for *before, last in words:
            self._last_tokens.setdefault(tuple(before), []).append(last)
        self._lengths = {len(before) for before in self._last_tokens}

    def barred_after(self, output: Output) -> list[int]:
        recent = tuple(output[max(len(output) - max(self._lengths, default=0), 0) :].tolist())
        endings = (recent[len(recent) - length :] for length in self._lengths if length <= len(recent))
        return [token for ending in endings for token in self._last_tokens.get(ending, ())]


@dataclass(frozen=True, kw_only=True)
class ThinkingBudget:
    """Reasoning may take so many `tokens`, and then `end_ids` are forced."""

    tokens: int
    start_ids: Sequence[int]  # none where the prompt has opened the reasoning
    end_ids: Sequence[int]
    spell: Callable[[int], bytes]  # markers are looked for as text, since some have several spellings in tokens
    reopening: BadWords  # barred once the budget has passed

    def spelled(self, ids: Iterable[int]) -> bytes:
        return b"".join(map(self.spell, ids))

    def deadline(self, output: Output) -> int | None:
        """The length of output at which the budget is used up, if the output begins with reasoning."""
        start = self.spelled(self.start_ids).strip()
        text = b""
        for length, token in enumerate([*output[:_OPENS_WITHIN].tolist(), None]):
            if text.startswith(start):
                return length + self.tokens
            if token is None or not start.startswith(text):
                break
            text = (text + self.spell(token)).lstrip()
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenRules:
    allowed: Bits | None = None
    bad_words: BadWords | None = None
    budget: ThinkingBudget | None = None


class RuleFollower:
    """Applies the rules to one sequence. Its output may be taken back, as when drafts are rejected."""

    def __init__(self, rules: TokenRules) -> None:
        self._rules = rules
        self._closed: Output | None = None  # an output in which the reasoning has ended

    def restrict(self, bits: Bits, output: Output, vocab_size: int) -> None:
        """Clear the bits of the tokens that may not follow `output`."""
        rules = self._rules
        barred = rules.bad_words.barred_after(output) if rules.bad_words else []
        if rules.budget and len(output) >= rules.budget.tokens:
            forced = self._forced(rules.budget, output)
            if forced is not None and bits[forced // 8] >> forced % 8 & 1:  # a grammar may need more first
                bits[:] = 0
                bits[forced // 8] = 1 << forced % 8
                return
            barred += rules.budget.reopening.barred_after(output) if self._closed is not None else []
        if rules.allowed is not None:
            bits[: len(rules.allowed)] &= rules.allowed
        bits[vocab_size // 8 : vocab_size // 8 + 1] &= (1 << vocab_size % 8) - 1  # those that stand for no token
        bits[vocab_size // 8 + 1 :] = 0
        for token in barred:
            bits[token // 8] &= 0xFF ^ 1 << token % 8

    def _forced(self, budget: ThinkingBudget, output: Output) -> int | None:
        """The next token of the end marker, if the reasoning has used up its budget."""
        if self._closed is not None and np.array_equal(output[: len(self._closed)], self._closed):
            return None
        self._closed = None
        if (deadline := budget.deadline(output)) is None or len(output) < deadline:
            return None
        text = budget.spelled(output.tolist())
        if budget.spelled(budget.end_ids).strip() in text:
            self._closed = output.copy()
            return None
        if len(output) < deadline + _LONGEST_CHARACTER - 1 and _ends_inside_a_character(text):
            return None
        written = (n for n in range(len(budget.end_ids)) if text.endswith(budget.spelled(budget.end_ids[:n])))
        return budget.end_ids[max(written)]


def as_bits(ids: Sequence[int], vocab_size: int) -> Bits:
    allowed = np.zeros(vocab_size, np.bool_)
    allowed[ids] = True
    return np.packbits(allowed, bitorder="little")


def _ends_inside_a_character(text: bytes) -> bool:
    decoder = codecs.getincrementaldecoder("utf-8")("ignore")
    decoder.decode(text[-_LONGEST_CHARACTER:])
    return bool(decoder.getstate()[0])
