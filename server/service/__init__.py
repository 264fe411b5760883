"""The one request lifecycle. A route only translates into it and out of it."""

from .request import Delta, Request, ScoredToken, Usage, joined
from .service import Reply, Service

__all__ = ["Delta", "Reply", "Request", "ScoredToken", "Service", "Usage", "joined"]
