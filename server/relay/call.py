"""A client's request, as the relay sends it on, any number of times."""

import codecs

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..api import access
from ..api.app import RELAYED
from ..api.bodies import JOURNAL_FIELD, ORIGINALS_FIELD
from ..api.state import EXCHANGE, STATE

# Traces, and what routers keep a session together by. Any other header could steer the router itself.
_PASSED_ON = ("traceparent", "tracestate", "X-Session-Id", "X-User-Id", "X-Tenant-Id", "X-Correlation-Id", "X-Trace-Id")
_MAX_BAGGAGE = 4096  # characters of a client's; with ours, more could pass a worker's limit for a header

_REWRITTEN = ("/v1/embeddings", "/v1/rerank")  # the router drops some of their fields, so they always go past it
# The router drops these members of a completion's fields, so a field that has one is sent twice.
_DROPPED = {"tools": b'"strict"', "stream_options": b'"continuous_usage_stats"'}


class _Fields(msgspec.Struct):
    stream: msgspec.Raw = msgspec.Raw()
    stream_options: msgspec.Raw = msgspec.Raw()
    tools: msgspec.Raw = msgspec.Raw()


class Call:
    def __init__(self, http: web.Request, path: str) -> None:
        self.path = path
        self.method = "POST" if http.method == "POST" else "GET"
        self.headers = _headers(http)
        self.streams = False
        self.has_failed = False
        self.unanswered = 0  # asks in a row that timed out before their headers
        self.bypasses = path in _REWRITTEN  # it goes under the prefix that the router only proxies
        self.can_bypass = self.bypasses or path.endswith("/completions")
        self.journal = bytearray()  # the entries of all that the client has had, with a space between them
        self._body = b""
        self._originals: dict[str, msgspec.Raw] = {}
        self.generates = False

    def take_body(self, body: bytes, *, generates: bool) -> None:
        """Nothing is built from it, and what it holds is for a worker to judge."""
        body = body.removeprefix(codecs.BOM_UTF8).strip()
        self.headers["Content-Type"] = "application/json"
        self.generates = generates
        self._body = body
        if not generates:
            return
        try:
            fields = msgspec.json.decode(body, type=_Fields)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            raise InvalidParameterError(None, f"the body is not a JSON object: {error}") from None
        self.streams = bytes(fields.stream) == b"true"
        if self.path.endswith("/completions"):
            given = msgspec.structs.asdict(fields)
            self._originals = {name: given[name] for name, member in _DROPPED.items() if member in bytes(given[name])}

    @property
    def target(self) -> str:
        return RELAYED + self.path if self.bypasses else self.path

    @property
    def size(self) -> int:
        return len(self._body) + len(self.journal)

    def body(self) -> bytes:
        """The client's bytes, with our fields last, where they win over any of the same name."""
        if not self.generates:
            return self._body
        fields: dict[str, object] = {JOURNAL_FIELD: self.journal.decode(errors="replace")}
        if self._originals:
            fields[ORIGINALS_FIELD] = self._originals
        ours = msgspec.json.encode(fields)
        theirs = self._body[:-1].rstrip()
        return ours if theirs == b"{" else b"%b,%b" % (theirs, ours[1:])


def _headers(http: web.Request) -> dict[str, str]:
    headers = {name: value for name in _PASSED_ON if (value := http.headers.get(name)) and value.isascii()}
    headers["X-Request-Id"] = EXCHANGE.get().id
    offered = access.offered_keys(http)
    keys = [key for key in http.app[STATE].settings.api_key if key in offered] or offered
    baggage = [access.proof_of(key) for key in keys]
    given = http.headers.get("baggage", "")
    if 0 < len(given) <= _MAX_BAGGAGE and given.isascii() and "slotserve" not in given:  # clients may not set ours
        baggage.append(given)
    if baggage:
        headers["baggage"] = ",".join(baggage)
    if keys and keys[0].isascii():  # the router's calls to the render routes go with this
        headers["Authorization"] = f"Bearer {keys[0]}"
    return headers
