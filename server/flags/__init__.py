"""Settings from a command line, variables and a YAML file, in our spelling or in vLLM's."""

from .reading import read_models, read_settings
from .relay import read_relay
from .usage import describe
from .words import FlagError

__all__ = ["FlagError", "describe", "read_models", "read_relay", "read_settings"]
