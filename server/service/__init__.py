"""A model's loading and its one request lifecycle, with no HTTP. A route only translates into it and out of it."""

from .admission import OverloadedError
from .model import Admitted, Model, UnknownModelError
from .reply import Reply
from .request import Delta, Request, ScoredToken, Usage

__all__ = [
    "Admitted",
    "Delta",
    "Model",
    "OverloadedError",
    "Reply",
    "Request",
    "ScoredToken",
    "UnknownModelError",
    "Usage",
]
