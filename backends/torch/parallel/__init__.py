"""One model across several devices, a process for each. Rank 0 serves and samples, and the others follow it.

`collectives`, `loader` and `stage` import torch, so the other modules import them only once a device is open.
"""

from .backend import ParallelBackend

__all__ = ["ParallelBackend"]
