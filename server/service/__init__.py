"""The one request lifecycle. A route only translates into it and out of it."""

from .admission import OverloadedError
from .reply import Reply
from .request import Delta, Request, Usage
from .scores import ScoredToken
from .service import Service, UnknownModelError

__all__ = ["Delta", "OverloadedError", "Reply", "Request", "ScoredToken", "Service", "UnknownModelError", "Usage"]
