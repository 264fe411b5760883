"""The shared model on PyTorch: CUDA, MPS or CPU. Only `backend` may be imported where torch is missing."""

from .backend import TorchBackend

__all__ = ["TorchBackend"]
