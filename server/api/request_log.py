"""A request's line in the log. It says why a request failed, and holds none of the request's text."""

import logging
import re
from typing import Any, NamedTuple

from aiohttp import web

from ..logs import as_pairs
from .errors import ApiError, DeclinedError

_MAX_REASON = 300  # characters
# Our messages hold a client's text only as a Python literal, or after a colon, where a library's own message follows.
_QUOTED = re.compile(r"""(?<!\w)b?('([^'\\]|\\.)*('|\\?$)|"([^"\\]|\\.)*("|\\?$))|(?<=unknown field )`.*""", re.DOTALL)
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?!0{16})([0-9a-f]{16})-[0-9a-f]{2}(-.*)?")

logger = logging.getLogger(__name__)


class Ended(NamedTuple):
    """A request that is over."""

    id: str
    method: str
    route: str
    status: int
    seconds: float
    outcome: dict[str, Any]

    @property
    def final_status(self) -> int:
        """That of a stream's error event, if it had one."""
        return int(self.outcome.get("error", self.status))

    @property
    def has_failed(self) -> bool:
        return "reason" in self.outcome


def failure_fields(error: ApiError) -> dict[str, str]:
    if isinstance(error, DeclinedError):
        return {"declined": str(error.code)}
    message = str(error).removeprefix(f"{error.status}: ")  # as aiohttp words its own
    reason = _QUOTED.sub("...", message[:_MAX_REASON]).partition(": ")[0]
    param = error.param if re.fullmatch(r"\w{1,64}", error.param or "", re.ASCII) else None
    return {name: value for name, value in (("code", error.code), ("param", param), ("reason", reason)) if value}


def header_fields(request: web.Request, is_unknown: bool) -> dict[str, str]:
    """The trace that a request belongs to, and the path of one that has no route, if that looks like a route's."""
    fields: dict[str, str] = {}
    if is_unknown and re.fullmatch(r"[\w./-]{1,100}", request.path, re.ASCII):
        fields |= {"method": request.method[:10], "path": request.path}
    if parent := _TRACEPARENT.fullmatch(request.headers.get("traceparent", "")):
        fields |= {"trace_id": parent[1], "parent_id": parent[2]}
    return fields


def log_request(ended: Ended) -> None:
    level = logging.ERROR if ended.final_status == 500 else logging.WARNING if ended.has_failed else logging.INFO
    if "declined" in ended.outcome:
        level = logging.DEBUG
    if logger.isEnabledFor(level):
        id_, _, route, status, seconds, outcome = ended
        fields = {"request_id": id_, "route": route, "status": status, "seconds": round(seconds, 3), **outcome}
        logger.log(level, "%s %s %d %.3fs%s", id_, route, status, seconds, as_pairs(outcome), extra={"fields": fields})
