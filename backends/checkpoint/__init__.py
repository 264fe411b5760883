"""Reads the files of a model or an adapter. It knows nothing of what is built from them."""

from .fields import Fields
from .weights import Weight, Weights, open_weights

__all__ = ["Fields", "Weight", "Weights", "open_weights"]
