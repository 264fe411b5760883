"""The one place where exceptions become statuses."""

import logging
from typing import Any

from aiohttp import web

from ...sampling import InvalidParameterError
from ..engine import JobError, StoppedError
from ..service import OverloadedError

logger = logging.getLogger(__name__)


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.headers: dict[str, str] = {}

    def body(self) -> dict[str, Any]:
        kind = (
            "server_error"
            if self.status >= 500
            else "rate_limit_error"
            if self.status == 429
            else "invalid_request_error"
        )
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case InvalidParameterError():
            return ApiError(400, str(error), param=error.param)
        case OverloadedError():
            converted = ApiError(429, str(error), code="queue_full")
            converted.headers["Retry-After"] = "1"
            return converted
        case StoppedError():
            return ApiError(503, str(error))
        case JobError():
            return ApiError(500, str(error))
        case web.HTTPException():
            converted = ApiError(error.status, error.text or error.reason)
            converted.headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
            return converted
    logger.error("a request failed unexpectedly", exc_info=error)
    return ApiError(500, "internal error; the server's log has the details")
