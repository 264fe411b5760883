"""Finds the GGUF files that `NAME:Q4_K_M` stands for, among a repository's."""

import re
from collections.abc import Iterable

from ....backends.checkpoint.gguf.paths import part_names, stem_of


def gguf_models(files: Iterable[str]) -> list[str]:
    """The first file of each GGUF model. Vision projectors are left out, and so are parts of what is also whole."""
    models: dict[str, str] = {}
    for name in sorted(files, key=lambda name: (len(name), name)):
        if name.lower().endswith(".gguf") and "mmproj" not in name.lower():
            models.setdefault(stem_of(name), name)
    return sorted(part_names(name)[0] for name in models.values())


def matching(files: Iterable[str], variant: str) -> list[str]:
    """The models that fit `variant` best: as a file's whole name, else as the end of it, else as a word in it."""
    files = list(files)
    if variant in files and variant.lower().endswith(".gguf"):
        return part_names(variant)[:1]
    models = gguf_models(files)
    for pattern in (rf"(^|[-./_]){re.escape(variant)}$", rf"(^|[-./]){re.escape(variant)}[-./]"):
        if found := [name for name in models if re.search(pattern, stem_of(name), re.IGNORECASE)]:
            return found
    return []
