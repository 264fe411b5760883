"""NVIDIA's TensorRT-LLM, which batches, samples and caches by itself. No module imports it before `load`."""

from .backend import TrtllmBackend
from .options import TrtllmOptions

__all__ = ["TrtllmBackend", "TrtllmOptions"]
