"""A model's `tokenizer.json`, and the bytes that each of its tokens stands for."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from ...backends import CheckpointError

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
# Byte-level vocabularies write printable bytes as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF_CHARACTER = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256))


class Prompt(NamedTuple):
    tokens: Sequence[int]
    text: str | None = None  # None where the caller sent token ids
    added: int = 0  # leading tokens that the tokenizer put before the text
    appended: int = 0  # and after it


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        file = folder / "tokenizer.json"
        try:
            self.inner = tokenizers.Tokenizer.from_file(str(file))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{file}: cannot be read as a tokenizer: {error}") from None
        self.inner.no_truncation()
        self.inner.no_padding()
        self._added = self.inner.get_added_tokens_decoder()
        self.markers: dict[int, str] = {id_: token.content for id_, token in self._added.items() if token.special}

        steps = _decoder_steps(self.inner.decoder)
        self._byte_level, self._byte_fallback = "ByteLevel" in steps, "ByteFallback" in steps
        prepends = steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        self.strips_leading_space: bool = prepends or steps.get("Strip", {}).get("start", 0) > 0
        self._bytes: dict[int, bytes] = {}

    @cached_property
    def longest_token(self) -> int:
        """In characters, at most."""
        return max(map(len, self.inner.get_vocab()))

    def encoding(self, text: str, *, add_special_tokens: bool = False) -> tokenizers.Encoding:
        # Only the batch call releases the GIL.
        return self.inner.encode_batch([text], add_special_tokens=add_special_tokens)[0]

    def prompt(self, text: str, *, add_special_tokens: bool) -> Prompt:
        encoding = self.encoding(text, add_special_tokens=add_special_tokens)
        added = encoding.special_tokens_mask
        if 0 not in added:
            return Prompt(encoding.ids, text, len(added))
        return Prompt(encoding.ids, text, added.index(0), added[::-1].index(0))

    def bytes_of(self, token: int) -> bytes:
        """Empty for the ids with which a model pads its vocabulary."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._look_up(token)
        return known

    def _look_up(self, token: int) -> bytes:
        piece: str = self.inner.id_to_token(token) or ""
        if self._byte_level:
            return (
                piece.encode()
                if token in self._added
                else piece.translate(_BYTE_OF_CHARACTER).encode("latin-1", "replace")
            )
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return (piece if token in self.markers else piece.replace("▁", " ")).encode()


def _decoder_steps(decoder: Any) -> dict[str, dict[str, Any]]:
    if decoder is None:
        return {}
    state = json.loads(decoder.__getstate__())
    return {step["type"]: step for step in state.get("decoders", [state])}
