"""The default backend: C kernels, and no tensor framework."""

from .backend import CpuBackend

__all__ = ["CpuBackend"]
