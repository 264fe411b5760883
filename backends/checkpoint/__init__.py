"""Reads the files of a model or an adapter. It knows nothing of what is built from them."""

from .config import read_config, read_text_settings
from .container import Weights
from .fields import Fields
from .quantized import Matrix, Weight
from .weights import open_weights

__all__ = ["Fields", "Matrix", "Weight", "Weights", "open_weights", "read_config", "read_text_settings"]
