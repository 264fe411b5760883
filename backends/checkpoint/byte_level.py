"""Byte-level vocabularies, as `tokenizer.json` describes them."""

from collections.abc import Iterable
from typing import Any

# Printable bytes are written as themselves, and the others as the characters from 256 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256))
CHARACTER_OF_BYTE = {byte: character for character, byte in BYTE_OF_CHARACTER.items()}


def byte_level_steps(patterns: Iterable[str]) -> dict[str, Any]:
    """The steps that split text into words by `patterns` and spell them in bytes, and that undo it."""
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in patterns
    ]
    to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]}, "decoder": to_bytes}
