"""The one request lifecycle. A route only translates into it and out of it."""

from .admission import OverloadedError
from .reply import Reply
from .request import Delta, Request, ScoredToken, Usage
from .service import Admitted, Service, UnknownModelError

__all__ = [
    "Admitted",
    "Delta",
    "OverloadedError",
    "Reply",
    "Request",
    "ScoredToken",
    "Service",
    "UnknownModelError",
    "Usage",
]
