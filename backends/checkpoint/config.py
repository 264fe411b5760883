"""A model's settings, whether JSON files or a GGUF's metadata hold them."""

from pathlib import Path

from .fields import Fields
from .gguf import gguf_config, gguf_text_settings, is_gguf


def read_config(model: Path) -> Fields:
    """The `config.json` of a folder, or what a GGUF file has in its place."""
    return gguf_config(model) if is_gguf(model) else Fields.read(model / "config.json")


def read_text_settings(model: Path, name: str) -> Fields:
    """An optional JSON file with special tokens, templates or sampling defaults. A GGUF has all these in one place."""
    return gguf_text_settings(model) if is_gguf(model) else Fields.read(model / name, optional=True)
