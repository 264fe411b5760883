"""Keeps a control marker that a user types from becoming a control token."""

import copy
import re
import secrets
from collections.abc import Iterable
from functools import cached_property
from itertools import groupby
from typing import Any

import tokenizers

from .tokenizer import Tokenizer


class MarkerGuard:
    """Markers in users' text are disguised while the template runs, then restored and encoded as plain text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._markers = re.compile(_any_of(tokenizer.markers.values()) or "(?!)")
        self._secret = secrets.token_hex(8)
        self._disguised = re.compile(f"{self._secret}x([0-9a-f]+)x")

    def disguise(self, value: Any) -> Any:
        """Every string in a JSON value, keys included."""
        if isinstance(value, str):
            return self._markers.sub(lambda match: f"{self._secret}x{match[0].encode().hex()}x", value)
        if isinstance(value, list):
            return [self.disguise(item) for item in value]
        if isinstance(value, dict):
            return {self.disguise(key): self.disguise(item) for key, item in value.items()}
        return value

    def restore(self, text: str) -> str:
        return self._disguised.sub(lambda match: bytes.fromhex(match[1]).decode(), text)

    def encode(self, rendered: str) -> list[int]:
        encoding = self._tokenizer.encoding(rendered)
        if self._secret not in rendered:
            return list(encoding.ids)
        ids: list[int] = []
        markers = self._tokenizer.markers
        placed = list(zip(encoding.ids, encoding.offsets, strict=True))
        start = first = 0
        # Only the stretches between two real markers that hold a disguise are encoded again.
        for index, (token, (begin, end)) in enumerate([*placed, (None, (len(rendered), 0))]):
            if token is None or token in markers:
                stretch = rendered[start:begin]
                ids += self._as_plain(stretch) if self._secret in stretch else [id_ for id_, _ in placed[first:index]]
                ids += [] if token is None else [token]
                start, first = end, index + 1
        return ids

    def _as_plain(self, disguised: str) -> list[int]:
        plain, markers = self._plain_tokenizer, self._tokenizer.markers
        ids: list[int] = []
        for token in plain.encode_batch([self.restore(disguised)], add_special_tokens=False)[0].ids:
            if token in markers:  # a vocabulary can hold a marker as an ordinary word too
                ids += [piece.id for character in markers[token] for piece in plain.model.tokenize(character)]
            else:
                ids.append(token)
        return ids

    @cached_property
    def _plain_tokenizer(self) -> tokenizers.Tokenizer:
        plain = copy.deepcopy(self._tokenizer.inner)
        plain.encode_special_tokens = True
        return plain


def _any_of(words: Iterable[str]) -> str:
    """A pattern shaped as a trie, which scans as fast for a thousand markers as for one."""
    branches = [
        re.escape(head) + _any_of(word[1:] for word in group) if head else ""
        for head, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
