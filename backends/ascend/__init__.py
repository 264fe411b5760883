"""The shared model on Ascend NPUs. Only `backend`, `chips` and `vendor` may be imported where torch is missing."""

from .backend import AscendBackend
from .options import AscendOptions

__all__ = ["AscendBackend", "AscendOptions"]
