"""A body is validated once, here, into a typed struct."""

import logging
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import islice
from typing import Any, TypeVar

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service.fields.validation import reader_for, unknown_fields, validated
from ..service.pools import SHORT_BYTES
from ..text.json_reader import JsonError
from .state import EXCHANGE, STATE

B = TypeVar("B", bound=msgspec.Struct)
T = TypeVar("T")

# What a request holds while it is prepared: its text in a few forms, and an object for each value.
_HELD_PER_BYTE = 4
_HELD_PER_VALUE = 40
_FINGERPRINTED = 2048  # bytes at each end
_MAX_WARNINGS = 256
JOURNAL_FIELD = "slotserve_journal"  # a relay adds it; see `open_journal`
ORIGINALS_FIELD = "slotserve_originals"  # and this, for fields that a router would damage

logger = logging.getLogger(__name__)
_warnings: set[str] = set()


async def read_body(http: web.Request, kind: type[B]) -> B:
    """Receive the body, decode it within the server's memory budgets, and validate it as a `kind`."""
    state = http.app[STATE]
    exchange = EXCHANGE.get()
    reader = reader_for(kind, state.settings.max_body_bytes)
    async with state.intake.receive(http) as data:
        exchange.size = len(data)
        exchange.fingerprint = hash((len(data), bytes(data[:_FINGERPRINTED]), bytes(data[-_FINGERPRINTED:])))
        try:
            await translate(http, lambda: reader.measure(data))
            held = _HELD_PER_BYTE * len(data) + _HELD_PER_VALUE * reader.values
            await state.intake.hold_decoded(exchange.body_scope, len(data), held)
            decoded = await translate(http, lambda: reader.decode(data))
        except JsonError as error:
            raise InvalidParameterError(None, f"the body {error}") from None
    if isinstance(decoded, dict):
        exchange.journal = decoded.pop(JOURNAL_FIELD, None)
        if isinstance(originals := decoded.pop(ORIGINALS_FIELD, None), dict):
            decoded |= {name: originals[name] for name in originals.keys() & decoded.keys()}
    if state.transfer and isinstance(decoded, dict):
        params = decoded.pop("kv_transfer_params", None)
        if leg := state.transfer.leg(params, http, exchange.id, streams=bool(decoded.get("stream"))):
            exchange.leg = exchange.scope.enter_context(closing(leg))
    body = await translate(http, lambda: _typed(decoded, kind))
    exchange.field_names = getattr(body, "field_names", {})
    return body


async def translate(http: web.Request, work: Callable[[], T]) -> T:
    """Do work that grows with the body: on the event loop only if the body is short."""
    size = EXCHANGE.get().size
    return work() if size <= SHORT_BYTES else await http.app[STATE].pools.run(size, work)


def _typed(body: Any, kind: type[B]) -> B:
    typed = validated(body, kind)
    _report_unknown(unknown_fields(body, kind))
    return typed


def report_left_out(what: str, kind: str) -> None:
    """Log, once for each kind, a hosted tool or its traces. Agents offer such tools unasked, so it is no error."""
    _warn_once(f"leaving out the {what} of type {kind[:64]!r}, which this server cannot run")


def _report_unknown(names: Iterable[str]) -> None:
    """Log each unknown field once. It is no error, since routers add fields of their own."""
    for name in islice(names, _MAX_WARNINGS):
        _warn_once(f"ignoring the unknown request field {name[:64]!r}")


def _warn_once(message: str) -> None:
    if message not in _warnings and len(_warnings) < _MAX_WARNINGS:
        _warnings.add(message)
        logger.warning("%s", message)
