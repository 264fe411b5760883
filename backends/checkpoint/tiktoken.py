"""Kimi's vocabulary, which comes in tiktoken's format, as `tokenizer.json` would have it."""

import base64
from pathlib import Path
from typing import Any

import msgspec

from ..errors import CheckpointError
from .byte_level import CHARACTER_OF_BYTE, byte_level_steps
from .fields import Fields
from .gguf.splitting import SPLITTINGS

TIKTOKEN_FILE = "tiktoken.model"

_CLASS = "TikTokenTokenizer"  # Kimi's own code, which holds the rule for splitting words
_RESERVED = 256  # ids after the file's, for control tokens
_MAX_BYTES = 16 * 2**20
_MAX_TOKEN = 1024  # bytes
_MAX_MERGE_BYTES = 2**27  # each cut of a token may be a merge


def has_only_tiktoken(folder: Path) -> bool:
    return (folder / TIKTOKEN_FILE).is_file() and not (folder / "tokenizer.json").exists()


def tiktoken_tokenizer(folder: Path) -> bytes:
    config = Fields.read(folder / "tokenizer_config.json")
    if (name := config.get("tokenizer_class", str)) != _CLASS:
        raise config.error("tokenizer_class", f"is {name[:80]!r}; with {TIKTOKEN_FILE}, supported: {_CLASS}")
    ids = _read_ranks(folder / TIKTOKEN_FILE)
    # tiktoken joins whichever neighbours make the token of lowest rank.
    merges = [
        (left, token[cut:])
        for token in ids
        for cut in range(1, len(token))
        if (left := token[:cut]) in ids and token[cut:] in ids
    ]
    named = config.section("added_tokens_decoder")
    added = [_added_token(id_, named.section(str(id_))) for id_ in range(len(ids), len(ids) + _RESERVED)]
    vocabulary = ids | {token["content"]: token["id"] for token in added}
    if len(vocabulary) != len(ids) + _RESERVED:
        raise config.error("added_tokens_decoder", "repeats a token")
    model = {"type": "BPE", "vocab": vocabulary, "merges": merges, "ignore_merges": True}
    steps = byte_level_steps(SPLITTINGS["kimi-k2"].patterns)
    return msgspec.json.encode({"version": "1.0", "added_tokens": added, "model": model, **steps})


def _read_ranks(file: Path) -> dict[str, int]:
    """Each line has a token in base64, and its rank, which is its id. The result is in that order."""
    if file.stat().st_size > _MAX_BYTES:
        raise CheckpointError(f"{file}: is over the limit of {_MAX_BYTES >> 20} MiB")
    try:
        lines = (line.split() for line in file.read_bytes().splitlines() if line)
        ranked = sorted((int(rank), base64.b64decode(token, validate=True)) for token, rank in lines)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"{file}: cannot be read as a tiktoken vocabulary: {error}") from None
    ids = {token.decode("latin-1").translate(CHARACTER_OF_BYTE): rank for rank, token in ranked}
    if list(ids.values()) != list(range(len(ranked))) or sum(len(token) == 1 for token in ids) != 256:
        raise CheckpointError(f"{file}: must rank its tokens from 0, each once, and have one for every byte")
    if max(map(len, ids)) > _MAX_TOKEN or sum(len(token) ** 2 for token in ids) > _MAX_MERGE_BYTES:
        raise CheckpointError(f"{file}: has tokens that are too long")
    return ids


def _added_token(id_: int, entry: Fields) -> dict[str, Any]:
    return {
        "id": id_,
        "content": entry.get("content", str, f"<|reserved_token_{id_}|>"),
        "special": entry.flag("special", True),
        **dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False),
    }
