"""A GGUF's vocabulary, template and sampling defaults, as the JSON files of a model's folder would have them."""

import enum
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import msgspec

from ...errors import CheckpointError
from ..byte_level import byte_level_steps
from ..fields import Fields
from .header import Header, read_header
from .paths import part_paths
from .splitting import SPLITTINGS

Json = dict[str, Any]

_REMEDY = "give --tokenizer the original model's repository or folder"
_MAX_TOKEN = 1024  # characters
_MAX_CONTROL_TOKEN = 256
_MAX_CHARACTERS = 2**23
_MAX_ADDED_CHARACTERS = 2**19  # they are compiled into patterns
_MAX_MERGE_CHARACTERS = 2**27  # each cut of a SentencePiece piece may be a merge
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
# A file has ids for three end tokens at most, and often for one. llama.cpp knows the rest by their text.
_END_TOKENS = frozenset(
    "<|eot_id|> <|eom_id|> <|im_end|> <|end|> <|endoftext|> <|end_of_text|> <end_of_turn> <eos> <EOT> "
    "<|observation|>".split()
)
# Older converters marked these as added text, which would let a user's message forge them.
_CONTROL_TEXT = re.compile(r"<[|\uff5c].+[|\uff5c]>|<(start|end)_of_turn>|<eos>|<EOT>")
_SPECIAL_TOKENS = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}


class _Type(enum.IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    ADDED = 4
    UNUSED = 5
    BYTE = 6


_IN_MODEL = (_Type.NORMAL, _Type.BYTE)  # the rest are found in a text before it is split


def gguf_tokenizer(model: Path) -> bytes:
    """What `tokenizer.json` would hold."""
    return msgspec.json.encode(_Vocabulary(read_header(part_paths(model)[0])).tokenizer())


def gguf_text_settings(model: Path) -> Fields:
    """What `tokenizer_config.json` and `generation_config.json` would hold."""
    return _text_settings(read_header(part_paths(model)[0]))


@lru_cache(maxsize=1)
def _text_settings(header: Header) -> Fields:
    vocabulary = _Vocabulary(header)
    return Fields(header.path, vocabulary.template_settings() | vocabulary.generation_settings())


class _Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header = header
        self._metadata = header.fields
        self._kind = self._metadata.get("tokenizer.ggml.model", str, "none")
        if self._kind not in ("gpt2", "llama"):
            raise self._refusal("model", f"is {self._kind[:80]!r}, and not 'gpt2' or 'llama'")
        self._tokens, self._types = _read_tokens(header)

    def tokenizer(self) -> Json:
        ids = {token: id_ for id_, token in enumerate(self._tokens)}
        if len(ids) < len(self._tokens):
            twice = next(token for id_, token in enumerate(self._tokens) if ids[token] != id_)
            raise self._refusal("tokens", f"has {twice!r} twice")
        steps = self._byte_level() if self._kind == "gpt2" else self._sentencepiece()
        steps["model"] |= {"type": "BPE", "vocab": ids}
        return {"version": "1.0", "added_tokens": list(self._added_tokens()), **steps}

    def template_settings(self) -> Json:
        """The special tokens and the chat templates."""
        values: Json = {name: self._token(role) for name, role in _SPECIAL_TOKENS.items()}
        values["chat_template"] = [
            {"name": key.removeprefix("tokenizer.chat_template")[1:] or "default", "template": source}
            for key in self._metadata.values
            if re.fullmatch(r"tokenizer\.chat_template(\.\w+)?", key) and (source := self._metadata.get(key, str))
        ]
        return values

    def generation_settings(self) -> Json:
        """The end tokens and the sampling defaults."""
        values = {name: self._metadata.values.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        ends = {id_ for role in ("eos", "eot", "eom") if (id_ := self._id(role)) is not None}
        ends.update(
            id_ for id_, token in enumerate(self._tokens) if token in _END_TOKENS and self._types[id_] not in _IN_MODEL
        )
        return {**values, "eos_token_id": sorted(ends)}

    def _byte_level(self) -> Json:
        name = self._metadata.get("tokenizer.ggml.pre", str, None)
        if name not in SPLITTINGS:
            found = "is missing" if name is None else f"is {name[:80]!r}"
            raise self._refusal("pre", f"{found}, so how this vocabulary splits text is not known")
        splitting = SPLITTINGS[name]
        composes = self._metadata.flag("tokenizer.ggml.normalizer.nfc", splitting.composes)
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            **byte_level_steps(splitting.patterns),
            "post_processor": self._post_processor(adds_bos=splitting.adds_bos),
            "model": {"merges": self._listed_merges(), "ignore_merges": splitting.whole_words},
        }

    def _sentencepiece(self) -> Json:
        normalizers: list[Json] = [{"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}]
        decoders: list[Json] = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
        ]
        if self._metadata.flag("tokenizer.ggml.add_space_prefix", True):
            normalizers.insert(0, {"type": "Prepend", "prepend": _SPACE})
            decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "post_processor": self._post_processor(adds_bos=True),
            "decoder": {"type": "Sequence", "decoders": decoders},
            "model": {"merges": self._scored_merges(), "byte_fallback": True, "unk_token": self._token("unknown")},
        }

    def _listed_merges(self) -> list[str]:
        merges = self._header.array("tokenizer.ggml.merges", str)
        known = set(self._tokens)
        for merge in merges:  # the library panics on some such merges
            if merge.replace(" ", "", 1) not in known:
                raise self._refusal("merges", f"has {merge[:80]!r}, which makes no token")
        return merges

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece joins whichever neighbours make the piece of highest score, and the leftmost of equals."""
        scores = self._header.array("tokenizer.ggml.scores", float, len(self._tokens))
        pieces = {
            token: score
            for token, score, kind in zip(self._tokens, scores, self._types, strict=True)
            if kind == _Type.NORMAL
        }
        if sum(len(piece) ** 2 for piece in pieces) > _MAX_MERGE_CHARACTERS:
            raise self._refusal("tokens", "has pieces that are too long")
        merges = [
            (left, piece[cut:])
            for piece in pieces
            for cut in range(1, len(piece))
            if (left := piece[:cut]) in pieces and piece[cut:] in pieces
        ]
        # A file that was made from a tokenizer.json may have no real scores. Its ids are in the order of merging.
        if len(set(pieces.values())) > 1:
            merges.sort(key=lambda merge: (-pieces[merge[0] + merge[1]], -len(merge[0])))
        return merges

    def _added_tokens(self) -> Iterator[Json]:
        # No key says that Phi-3's markers swallow the whitespace after them. llama.cpp too goes by the model's name.
        is_phi3 = re.search("phi-?3", self._metadata.get("general.name", str, ""), re.IGNORECASE) is not None
        for id_, (token, kind) in enumerate(zip(self._tokens, self._types, strict=True)):
            if kind in _IN_MODEL:
                continue
            is_control = kind != _Type.ADDED or _CONTROL_TEXT.fullmatch(token) is not None
            if is_control and len(token) > _MAX_CONTROL_TOKEN:
                raise self._refusal("tokens", f"has a control token of over {_MAX_CONTROL_TOKEN} characters")
            yield {
                "id": id_,
                "content": token,
                "special": is_control,
                "rstrip": is_phi3 and token not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("lstrip", "single_word", "normalized"), False),
            }

    def _post_processor(self, *, adds_bos: bool) -> Json:
        added = {
            role: {"id": role, "ids": [id_], "tokens": [self._tokens[id_]]}
            for role, default in (("bos", adds_bos), ("eos", False))
            if self._metadata.flag(f"tokenizer.ggml.add_{role}_token", default) and (id_ := self._id(role)) is not None
        }
        template = [
            {"Sequence" if name == "A" else "SpecialToken": {"id": name, "type_id": 0}}
            for name in ("bos", "A", "eos")
            if name == "A" or name in added
        ]
        return {"type": "TemplateProcessing", "single": template, "pair": template, "special_tokens": added}

    def _id(self, role: str) -> int | None:
        defaults = {"unknown": 0, "bos": 1, "eos": 2} if self._kind == "llama" else {}
        id_: int | None = self._metadata.get(f"tokenizer.ggml.{role}_token_id", int, defaults.get(role))
        return id_ if id_ is not None and 0 <= id_ < len(self._tokens) else None  # some files write -1 for none

    def _token(self, role: str) -> str | None:
        return None if (id_ := self._id(role)) is None else self._tokens[id_]

    def _refusal(self, key: str, problem: str) -> CheckpointError:
        return self._metadata.error(f"tokenizer.ggml.{key}", f"{problem}; {_REMEDY}")


def _read_tokens(header: Header) -> tuple[list[str], list[int]]:
    """Each token's text and type, without the unused ones that pad the vocabulary to the embedding's size."""
    tokens = header.array("tokenizer.ggml.tokens", str)
    types = header.array("tokenizer.ggml.token_type", int, len(tokens))
    while types and types[-1] == _Type.UNUSED:
        types.pop()
    del tokens[len(types) :]
    if not tokens or max(map(len, tokens)) > _MAX_TOKEN or sum(map(len, tokens)) > _MAX_CHARACTERS:
        raise header.fields.error("tokenizer.ggml.tokens", "is empty, or has tokens that are too long")
    added = (token for token, kind in zip(tokens, types, strict=True) if kind not in _IN_MODEL)
    if sum(len(token) + 1 for token in added) > _MAX_ADDED_CHARACTERS:
        raise header.fields.error("tokenizer.ggml.tokens", "has too many control and added tokens")
    return [token or f"[EMPTY_{id_}]" for id_, token in enumerate(tokens)], types
