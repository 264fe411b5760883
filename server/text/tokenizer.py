"""A model's tokenizer, from its `tokenizer.json` or the like, and the bytes that each of its tokens stands for."""

import json
import re
import sys
from collections.abc import Container, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from ...backends import CheckpointError
from ...backends.checkpoint.byte_level import BYTE_OF_CHARACTER
from ...backends.checkpoint.gguf import gguf_tokenizer, is_gguf
from ...backends.checkpoint.tiktoken import has_only_tiktoken, tiktoken_tokenizer
from .windows import token_runs

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Prompt(NamedTuple):
    tokens: Sequence[int]
    text: str | None = None  # None where the caller sent token ids
    added: int = 0  # leading tokens that the tokenizer put before the text
    appended: int = 0  # and after it
    is_partial: bool = False  # tokenizing stopped before the end of the text
    images: Sequence[tuple[int, Sequence[int]]] = ()  # each one's index in the request, and where its views start
    second_start: int = 0  # in a pair of texts, where the tokens of type 1 begin, if there are any


class Encoded(NamedTuple):
    ids: list[int]
    markers: list[tuple[int, slice]]  # each one's index in `ids`, and its characters in the text
    is_partial: bool


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        source = _converted(folder)
        file = folder if source else folder / "tokenizer.json"
        try:
            self.inner = (
                tokenizers.Tokenizer.from_buffer(source) if source else tokenizers.Tokenizer.from_file(str(file))
            )
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"{file}: cannot be read as a tokenizer: {error}") from None
        self._file = None if source or self.inner.truncation or self.inner.padding else file.absolute()
        self.inner.no_truncation()
        self.inner.no_padding()
        self._added = self.inner.get_added_tokens_decoder()
        self.special: dict[int, str] = {id_: token.content for id_, token in self._added.items() if token.special}
        self.markers = dict(self.special)  # the tokens that a user's text must not become

        steps = _decoder_steps(self.inner.decoder)
        self._byte_level = "ByteLevel" in steps
        self._byte_fallback = "ByteFallback" in steps
        prepends = steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"
        self.strips_leading_space: bool = prepends or steps.get("Strip", {}).get("start", 0) > 0
        self._bytes: dict[int, bytes] = {}

    def added_ids(self, texts: Container[str]) -> dict[int, str]:
        """Those of the texts that have been added to the vocabulary as tokens, special or not."""
        return {id_: token.content for id_, token in self._added.items() if token.content in texts}

    def add_markers(self, texts: Container[str]) -> None:
        """Count more added tokens as markers, before any text is encoded. Few vocabularies call `<think>` special."""
        self.markers |= self.added_ids(texts)

    def prompt(self, text: str, *, add_special_tokens: bool, limit: int = sys.maxsize) -> Prompt:
        """Tokenize a text as a prompt, stopping soon after `limit` tokens."""
        before, after = self._special_tokens if add_special_tokens else ([], [])
        encoded = self._encode(self.inner, text, limit, {})
        return Prompt([*before, *encoded.ids, *after], text, len(before), len(after), encoded.is_partial)

    def encode(self, text: str, limit: int = sys.maxsize) -> Encoded:
        """Tokenize a text with its markers as control tokens, and say where they are. It stops soon after `limit`."""
        return self._encode(self.inner, text, limit, self.markers)

    def encode_as_text(self, text: str, limit: int = sys.maxsize) -> list[int]:
        """Tokenize a text with its markers as plain text. It stops soon after `limit`."""
        encoded = self._encode(self._without_markers, text, limit, self.markers)
        ids: list[int] = []
        position = 0
        for index, place in encoded.markers:  # a vocabulary can hold a marker as an ordinary word too
            if self.spells(text[place], encoded.ids[index]):
                marker = self.markers[encoded.ids[index]]
                ids += encoded.ids[position:index]
                ids += [piece.id for character in marker for piece in self.inner.model.tokenize(character)]
                position = index + 1
        return ids + encoded.ids[position:]

    def for_llguidance(self) -> str:
        """The file's path, which is quicker, or the tokenizer as JSON where no file says just what we use."""
        return str(self._file or self.inner.to_str())

    def spells(self, text: str, marker: int) -> bool:
        """Whether a text holds a marker once it is normalized. Unknown characters do not spell their own token."""
        normalizer = self.inner.normalizer
        return self.markers[marker] in (text if normalizer is None else normalizer.normalize_str(text))

    def bytes_of(self, token: int) -> bytes:
        """The bytes that a token stands for. There are none for the ids with which a model pads its vocabulary."""
        if (known := self._bytes.get(token)) is None:
            known = self._bytes[token] = self._look_up(token)
        return known

    def _encode(self, tokenizer: tokenizers.Tokenizer, text: str, limit: int, to_place: Container[int]) -> Encoded:
        """Tokenize a text, and find the tokens that are in `to_place`. A place takes far more memory than a token."""
        ids: list[int] = []
        markers: list[tuple[int, slice]] = []
        for window, indices in token_runs(tokenizer, text, limit):
            run = window.ids[indices.start : indices.stop]
            markers += [
                (len(ids) + offset, window.characters(indices.start + offset))
                for offset, id_ in enumerate(run)
                if id_ in to_place
            ]
            ids += run
        return Encoded(ids, markers, is_partial=window.start + window.size < len(text))

    @cached_property
    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before a text, and after it."""
        sample = self.inner.encode(f"a {self.inner.id_to_token(0)}")
        added = sample.special_tokens_mask
        if 0 not in added:
            return sample.ids, []
        return sample.ids[: added.index(0)], sample.ids[len(added) - added[::-1].index(0) :]

    @cached_property
    def _without_markers(self) -> tokenizers.Tokenizer:
        """A tokenizer that reads markers as text. It shares the vocabulary, since copying would hold the GIL."""
        plain = tokenizers.Tokenizer(self.inner.model)
        for step in ("normalizer", "pre_tokenizer"):
            if getattr(self.inner, step) is not None:
                setattr(plain, step, getattr(self.inner, step))
        plain.add_tokens([token for _, token in sorted(self._added.items())])
        plain.add_special_tokens([marker for id_, marker in self.markers.items() if id_ not in self.special])
        plain.encode_special_tokens = True
        return plain

    def _look_up(self, token: int) -> bytes:
        piece: str = self.inner.id_to_token(token) or ""
        if self._byte_level:
            return (
                piece.encode()
                if token in self._added
                else piece.translate(BYTE_OF_CHARACTER).encode("latin-1", "replace")
            )
        if self._byte_fallback and (match := _BYTE_TOKEN.fullmatch(piece)):
            return bytes.fromhex(match[1])
        return (piece if token in self.markers else piece.replace("▁", " ")).encode()


def _converted(model: Path) -> bytes | None:
    """What `tokenizer.json` would hold, for a model that has its vocabulary in another form."""
    if is_gguf(model):
        return gguf_tokenizer(model)
    return tiktoken_tokenizer(model) if has_only_tiktoken(model) else None


def _decoder_steps(decoder: Any) -> dict[str, dict[str, Any]]:
    if decoder is None:
        return {}
    state = json.loads(decoder.__getstate__())
    return {step["type"]: step for step in state.get("decoders", [state])}
