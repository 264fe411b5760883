"""A body is validated once, here, into a typed struct."""

import logging
import re
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service.lanes import SHORT_BYTES
from ..text.json_reader import MAX_VALUES, JsonError, JsonReader
from .state import EXCHANGE, STATE

B = TypeVar("B", bound=msgspec.Struct)
T = TypeVar("T")

_BYTES_PER_TOKEN_ID = 5  # in JSON, as few as a real prompt averages
_MIN_TOKEN_IDS = 8 * 2**20 // _BYTES_PER_TOKEN_ID
# What a request holds while it is prepared: its text in a few forms, and an object for each value.
_HELD_PER_BYTE = 4
_HELD_PER_VALUE = 40
_MAX_REPORTED_FIELDS = 256
_UNITS = {"str": "characters", "array": "items", "object": "members"}

logger = logging.getLogger(__name__)
_reported_fields: set[str] = set()


async def read_body(http: web.Request, kind: type[B]) -> B:
    state, exchange = http.app[STATE], EXCHANGE.get()
    token_ids = max(_MIN_TOKEN_IDS, state.settings.max_body_bytes // _BYTES_PER_TOKEN_ID)
    reader = JsonReader(token_ids if getattr(kind, "takes_token_ids", False) else MAX_VALUES)
    async with state.intake.receive(http) as data:
        exchange.size = len(data)
        try:
            await translate(http, lambda: reader.measure(data))
            held = _HELD_PER_BYTE * len(data) + _HELD_PER_VALUE * reader.values
            await state.intake.hold_decoded(exchange.body_scope, len(data), held)
            decoded = await translate(http, lambda: reader.decode(data))
        except JsonError as error:
            raise InvalidParameterError(None, f"the body {error}") from None
    body = await translate(http, lambda: _typed(decoded, kind))
    exchange.field_names = getattr(body, "field_names", {})
    return body


async def translate(http: web.Request, work: Callable[[], T]) -> T:
    """Do work that grows with the body: on the event loop only if the body is short."""
    size = EXCHANGE.get().size
    return work() if size <= SHORT_BYTES else await http.app[STATE].lanes.run(size, work)


def _typed(body: Any, kind: type[B]) -> B:
    try:
        typed = msgspec.convert(body, kind)
    except msgspec.ValidationError as error:
        raise _named(str(error)) from None
    not_offered: dict[str, tuple[Any, ...]] = getattr(kind, "not_offered", {})
    for name, harmless in not_offered.items():
        if name in body and body[name] not in (None, "", [], {}, *harmless):
            raise InvalidParameterError(name, f"{name} is not supported")
    known = kind.__struct_encode_fields__
    _report_unknown(name for name in body if name not in known and name not in not_offered)
    return typed


def _named(problem: str) -> InvalidParameterError:
    """From msgspec's message, which ends with the path of the value."""
    path = re.search(r" - at `(?:key` in `)?\$\.((\w+)[^`]*)`$", problem[-1000:])
    if path is None:
        missing = re.match(r"Object missing required field `(\w+)`", problem)
        return InvalidParameterError(missing[1] if missing else None, problem)
    if too_long := re.match(r"Expected `(\w+)` of length <= (\d+)", problem):
        what = f"a key of {path[1]}" if "`key`" in path[0] else path[1]
        return InvalidParameterError(path[2], f"{what} exceeds the limit of {too_long[2]} {_UNITS[too_long[1]]}")
    return InvalidParameterError(path[2], problem.replace("`$.", "`"))


def _report_unknown(names: Iterable[str]) -> None:
    """Routers add fields of their own, so an unknown one is no error."""
    for name in islice(names, _MAX_REPORTED_FIELDS):
        if name[:64] not in _reported_fields and len(_reported_fields) < _MAX_REPORTED_FIELDS:
            _reported_fields.add(name[:64])
            logger.warning("ignoring the unknown request field %r", name[:64])
