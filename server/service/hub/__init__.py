"""From MODEL, a path or a Hugging Face name, to a folder or a GGUF file."""

from .files import Part
from .source import Source, find, names_gguf, resolve_model

__all__ = ["Part", "Source", "find", "names_gguf", "resolve_model"]
