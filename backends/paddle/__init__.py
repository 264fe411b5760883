"""The shared model on stock PaddlePaddle operators, for an NVIDIA GPU or the CPU. This imports without Paddle."""

from .backend import PaddleBackend, PaddleOptions

__all__ = ["PaddleBackend", "PaddleOptions"]
