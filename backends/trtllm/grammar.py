"""Grammars: the form that the vendor gets, and following one where the vendor cannot."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ...sampling import Grammar
from .request import Request
from .route import RequestFailedError

if TYPE_CHECKING:
    from llguidance import LLMatcher


def as_lark(grammar: Grammar, stop_ids: frozenset[int]) -> str:
    """The grammar in Lark, able to end with any stop id. The vendor alone would allow only the tokenizer's."""
    from llguidance import regex_to_lark

    if grammar.kind == "json":
        reply = f"%json {grammar.source}"
    elif grammar.kind == "regex":
        reply = f"/{regex_to_lark(grammar.source, '')}/"
    else:
        reply = f"%lark {{\n{grammar.source}\n}}"
    ending = f"<[{','.join(map(str, sorted(stop_ids)))}]>?" if stop_ids else ""
    return f"start: reply {ending}\nreply: {reply}"


class GrammarGuard:
    """Holds a reply to its grammar after the first leg, since the vendor would start the grammar over in each one.

    Those legs run without a grammar, and their tokens are checked here. A token that breaks the grammar ends its leg,
    and is drawn again in a leg of one token, with the grammar's mask as a bias.
    """

    def __init__(self, start: "LLMatcher", stop_ids: frozenset[int], output: Sequence[int]) -> None:
        self._matcher = start.deep_copy()
        self._stop_ids = stop_ids
        self.must_redraw = False
        if not all(self._advance(token) for token in output):
            raise RequestFailedError("TensorRT-LLM did not follow the grammar")

    def restrict(self, leg: Request, vocab_size: int) -> Request:
        """The leg as the vendor is to run it."""
        if not self.must_redraw:
            return replace(leg, grammar=None)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        self._raise_any_error()
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(bool)
        if self._matcher.is_accepting():
            allowed[list(self._stop_ids)] = True
        return replace(leg, grammar=None, max_tokens=1, allowed=allowed)

    def accept(self, tokens: Sequence[int]) -> Sequence[int]:
        """The tokens before the first that breaks the grammar."""
        for index, token in enumerate(tokens):
            if not self._advance(token):
                if self.must_redraw:
                    raise RequestFailedError("TensorRT-LLM drew a token that the grammar's mask bars")
                self.must_redraw = True
                return tokens[:index]
            self.must_redraw = False
        return tokens

    def _advance(self, token: int) -> bool:
        if token in self._stop_ids and self._matcher.is_accepting():
            return True
        consumed = not self._matcher.is_stopped() and self._matcher.try_consume_tokens([token]) == 1
        self._raise_any_error()
        return consumed

    def _raise_any_error(self) -> None:
        if self._matcher.is_error():
            raise RequestFailedError(f"the grammar could not be followed: {self._matcher.get_error().splitlines()[0]}")
