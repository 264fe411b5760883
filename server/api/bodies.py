"""JSON in and out. A body is validated once, here, into a typed struct."""

import asyncio
import logging
import re
from typing import Any, TypeVar

import msgspec
import numpy as np
from aiohttp import web

from ...sampling import InvalidParameterError
from .errors import ApiError
from .state import EXCHANGE, STATE

B = TypeVar("B", bound=msgspec.Struct)

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000  # objects and arrays; decoding holds the GIL, even off the loop
_HEAVY = 16 * 1024  # bytes
_MAX_REPORTED_FIELDS = 256
_PARSED_ON_THE_LOOP = 64 * 1024  # bytes

logger = logging.getLogger(__name__)
_reported_fields: set[str] = set()


async def read_body(request: web.Request, kind: type[B]) -> B:
    try:
        data = await asyncio.wait_for(request.read(), request.app[STATE].settings.client_timeout)
    except asyncio.TimeoutError:
        raise ApiError(408, "the body did not arrive in time") from None
    except ConnectionError:
        raise ApiError(499, "the client left before its body had arrived") from None
    except web.RequestPayloadError:
        raise InvalidParameterError(None, "the body is not encoded as its headers say") from None
    EXCHANGE.get().is_heavy = len(data) > _HEAVY
    return _parse(data, kind) if len(data) < _PARSED_ON_THE_LOOP else await asyncio.to_thread(_parse, data, kind)


def _parse(data: bytes, kind: type[B]) -> B:
    if has_too_many_containers(data):
        raise InvalidParameterError(None, f"the body holds more than {MAX_CONTAINERS} objects and arrays")
    try:
        body = msgspec.json.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InvalidParameterError(None, f"the body is not valid JSON: {error}") from None
    except RecursionError:
        body = None
        too_deep = True
    else:
        too_deep = _is_too_deep(body)
    if too_deep:
        raise InvalidParameterError(None, f"the body is nested more than {MAX_DEPTH} levels deep")
    try:
        typed = msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        field = re.search(r"at `\$\.(\w+)", str(error)) or re.search(r"required field `(\w+)`", str(error))
        raise InvalidParameterError(field[1] if field else None, str(error).replace("`$.", "`")) from None
    not_offered: dict[str, tuple[Any, ...]] = getattr(kind, "not_offered", {})
    for name in not_offered.keys() & body.keys():
        if body[name] not in (None, "", [], {}, *not_offered[name]):
            raise InvalidParameterError(name, f"{name} is not supported")
    _report_unknown(body.keys() - kind.__struct_encode_fields__ - not_offered.keys())
    return typed


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def has_too_many_containers(data: bytes) -> bool:
    """Told without decoding. Brackets inside strings do not count."""
    if len(data) <= MAX_CONTAINERS or data.count(b"{") + data.count(b"[") <= MAX_CONTAINERS:
        return False
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside = codes[~np.logical_xor.accumulate(codes == ord('"'))]
    return bool(np.count_nonzero((outside == ord("{")) | (outside == ord("["))) > MAX_CONTAINERS)


def _is_too_deep(body: Any) -> bool:
    level = [body] if isinstance(body, dict | list) else []
    for _ in range(MAX_DEPTH):
        level = [
            item
            for parent in level
            for item in (parent.values() if type(parent) is dict else parent)
            if type(item) in (dict, list)
        ]
    return bool(level)


def _report_unknown(names: set[str]) -> None:
    """Routers add fields of their own, so an unknown one is no error."""
    for name in {name[:64] for name in names} - _reported_fields:
        if len(_reported_fields) < _MAX_REPORTED_FIELDS:
            _reported_fields.add(name)
            logger.warning("ignoring the unknown request field %r", name)
