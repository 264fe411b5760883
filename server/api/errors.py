"""The one place where exceptions become statuses."""

import errno
import logging
import re
from collections.abc import Mapping
from typing import Any

from aiohttp import web

from ...sampling import InvalidParameterError
from ..engine import JobError, StoppedError
from ..service import OverloadedError, UnknownModelError
from ..service.checks import ContextLengthError
from ..service.resumption import ResumeError

_MAX_MESSAGE = 1000  # characters; some messages quote what the client sent

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        if len(message) > _MAX_MESSAGE:
            message = f"{message[: _MAX_MESSAGE // 2]} ... {message[-_MAX_MESSAGE // 2 :]}"
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.headers: dict[str, str] = {}

    def body(self) -> dict[str, Any]:
        if self.status >= 500:
            kind = "server_error"
        elif self.status == 429:
            kind = "rate_limit_error"
        else:
            kind = "invalid_request_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class PromptTooLongError(ApiError):
    def __init__(self, error: ContextLengthError, field_names: Mapping[str, str]) -> None:
        message, param = _renamed(error, field_names)
        super().__init__(400, message, param=param, code="context_length_exceeded")
        self.needed = error.needed
        self.limit = error.limit


class DrainingError(ApiError):
    def __init__(self, who: str = "server") -> None:
        super().__init__(503, f"the {who} is shutting down", code="draining")


class DeclinedError(ApiError):
    """Another worker would serve the request better. Nothing has failed."""

    def __init__(self, status: int, target_seconds: float) -> None:
        message = f"this worker would miss its target of {1000 * target_seconds:g} ms between tokens; ask again"
        super().__init__(status, message, code="too_slow")
        self.headers["Retry-After"] = "1"


def as_api_error(error: Exception, field_names: Mapping[str, str]) -> ApiError:
    """The status and body for an exception. Fields are renamed by `field_names` to what the client calls them."""
    match error:
        case ApiError():
            return error
        case ContextLengthError():
            return PromptTooLongError(error, field_names)
        case InvalidParameterError():
            message, param = _renamed(error, field_names)
            return ApiError(400, message, param=param)
        case UnknownModelError():
            return ApiError(404, str(error), param="model", code="model_not_found")
        case OverloadedError():
            converted = ApiError(429, str(error), code="queue_full")
            converted.headers["Retry-After"] = "1"
            return converted
        case ResumeError():
            return ApiError(409, str(error), code="cannot_resume")
        case StoppedError():
            return ApiError(503, str(error))
        case JobError():
            return ApiError(500, str(error))
        case web.HTTPException():
            converted = ApiError(error.status, error.text or error.reason)
            converted.headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
            return converted
        case MemoryError() | OSError(errno=errno.EMFILE | errno.ENFILE | errno.ENOMEM | errno.EAGAIN):
            cause = error.strerror if isinstance(error, OSError) else "Out of memory"
            logger.error("a request failed for want of resources: %s", cause)
            return ApiError(503, f"the server is short of resources: {cause}", code="out_of_resources")
    logger.error("a request failed unexpectedly", exc_info=error)
    return ApiError(500, "internal error; the server's log has the details")


def _renamed(error: InvalidParameterError, field_names: Mapping[str, str]) -> tuple[str, str | None]:
    """An error's message and field, in the client's names."""
    if error.param is None or error.param not in field_names:
        return str(error), error.param
    return re.sub(rf"\b{error.param}\b", field_names[error.param], str(error)), field_names[error.param]
