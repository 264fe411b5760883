"""From MODEL, a folder or a Hugging Face name, to a folder."""

from .files import Part
from .source import Source, find, resolve_model

__all__ = ["Part", "Source", "find", "resolve_model"]
