"""Continuous batching over one backend. It knows neither tensors, text nor HTTP."""

from .engine import Engine
from .job import Job, JobError, Output, StoppedError
from .stream import Stream

__all__ = ["Engine", "Job", "JobError", "Output", "StoppedError", "Stream"]
