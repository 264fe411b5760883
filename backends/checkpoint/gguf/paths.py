"""How GGUF files are named."""

import os
import re
from pathlib import Path

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.gguf)", re.IGNORECASE)


def is_gguf(model: Path) -> bool:
    """Whether a model's path is that of a GGUF file, and not of a folder. The file need not exist."""
    return model.suffix.lower() == ".gguf" and not os.path.isdir(model)  # noqa: PTH112  # this one never raises


def part_names(name: str) -> list[str]:
    """The files of the model that this file is a part of, in order. A whole file is its own only part."""
    if not (match := _PART.fullmatch(name)) or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def stem_of(name: str) -> str:
    """A file's name without its part's number and its suffix."""
    return match[1] if (match := _PART.fullmatch(name)) else name.rpartition(".")[0]


def part_paths(model: Path) -> list[Path]:
    return [model.with_name(name) for name in part_names(model.name)]
