"""What a backend plugin is written against."""

from .batch import PENDING, Batch, SlotResult
from .errors import BackendError, CheckpointError, StartupError
from .interface import Backend, BackendOptions, CacheGroup, Capability, Limits, LoadConfig, Probe, Speculation
from .runtime.backend import StepBackend
from .runtime.runner import Runner

__all__ = [
    "PENDING",
    "Backend",
    "BackendError",
    "BackendOptions",
    "Batch",
    "CacheGroup",
    "Capability",
    "CheckpointError",
    "Limits",
    "LoadConfig",
    "Probe",
    "Runner",
    "SlotResult",
    "Speculation",
    "StartupError",
    "StepBackend",
]
