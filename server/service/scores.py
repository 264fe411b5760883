"""Tokens with their logprobs."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import msgspec

from ...sampling import TokenLogprobs

_PACKED_AT_ONCE = 64


class ScoredToken(NamedTuple):
    id: int
    text: str  # what it added to the choice's text
    offset: int  # of that, in characters
    logprobs: TokenLogprobs | None  # None for a prompt's first token


class PackedScores:
    """All of a choice's scored tokens, in a tenth of the memory that the objects would take."""

    def __init__(self) -> None:
        self._packed: list[bytes] = []
        self._recent: list[ScoredToken] = []

    def extend(self, tokens: Iterable[ScoredToken]) -> None:
        if isinstance(tokens, PackedScores) and tokens._packed:  # unpacking them would be slow
            self._packed += [msgspec.msgpack.encode(self._recent), *tokens._packed]
            self._recent, tokens = [], tokens._recent
        self._recent += tokens
        if len(self._recent) >= _PACKED_AT_ONCE:
            self._packed.append(msgspec.msgpack.encode(self._recent))
            self._recent = []

    def __iter__(self) -> Iterator[ScoredToken]:
        for packed in self._packed:
            yield from msgspec.msgpack.decode(packed, type=list[ScoredToken])
        yield from self._recent
