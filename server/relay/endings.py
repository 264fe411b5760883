"""How each API's stream ends. The relay looks into events only here, when something has gone wrong."""

import re
from typing import Any

import msgspec

from ..api import anthropic, sse
from ..api.errors import ApiError
from ..api.response_events import failure_of

_LAST = re.compile(
    rb'^(data: (\[DONE]|\{"error")|event: (error|message_stop|response\.(completed|incomplete|failed))$)', re.MULTILINE
)
_CREATED = re.compile(rb"^event: response\.created\ndata: (.*)", re.MULTILINE)
_NUMBER = re.compile(rb'^data: \{"type":"[\w.]+","sequence_number":(\d+)', re.MULTILINE)


def is_last(events: bytes) -> bool:
    return _LAST.search(events) is not None


def error_events(path: str, error: ApiError, first: bytes, latest: bytes) -> list[bytes]:
    """An error as the route's own worker would send it, after a stream's `first` and `latest` events."""
    if path == "/v1/messages":
        return [sse.named_event(anthropic.error_body(error))]
    if path != "/v1/responses":
        return [sse.event(error.body())]
    created = _CREATED.search(first)
    response: dict[str, Any] = msgspec.json.decode(created[1])["response"] if created else {"object": "response"}
    number = max(map(int, _NUMBER.findall(latest)), default=-1) + 1
    return [
        sse.named_event({"type": kind, "sequence_number": number + more, **fields})
        for more, (kind, fields) in enumerate(failure_of(response, error))
    ]
