"""Asks the router or Service, and decides whether a failure is worth asking again."""

import asyncio
import io
import math
import random
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

import aiohttp
import msgspec
from prometheus_client import CollectorRegistry, Counter
from yarl import URL

from ..api.errors import ApiError
from ..api.state import EXCHANGE
from ..settings import RelaySettings
from .call import Call
from .paces import Paces, Search

T = TypeVar("T")
_Reader = Callable[[aiohttp.ClientResponse], Awaitable[T]]

_CONNECT_SECONDS = 5
_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0
_SURELY_TAKEN = 10.0  # seconds; an ask that fails after this long had reached a worker
_MAX_UNANSWERED = 5  # asks in a row, each of which waits twice as long as the one before
_MAX_ERROR_BYTES = 2**16
_ADDRESS = re.compile(r"https?://[^\s,)]*[^\s,):]")  # the router's errors name workers, and clients read them
_UNREACHED = (aiohttp.ClientError, asyncio.TimeoutError, OSError)


class UnavailableError(Exception):
    """No worker took the request."""


class BrokenError(Exception):
    """A worker took the request, and did not finish it."""


class UnfitError(BrokenError):
    """A worker refused a stream that was good enough for another, so a third may take it."""


class RefusalError(ApiError):
    """An answer that is an error. A worker's is passed on as it is, and the router's plain text gets its shape."""

    def __init__(self, response: aiohttp.ClientResponse, body: bytes) -> None:
        status = response.status
        try:
            error = msgspec.json.decode(body, type=_ErrorBody).error
            self.is_from_worker = True
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            error = _Error(_ADDRESS.sub("a worker", body.decode(errors="replace").strip()) or f"status {status}")
            self.is_from_worker = False
        super().__init__(status if status >= 400 else 502, error.message, param=error.param, code=error.code)
        self.headers = {name: response.headers[name] for name in _ERROR_HEADERS if name in response.headers}


_ERROR_HEADERS = ("Retry-After", "WWW-Authenticate")


class _Error(msgspec.Struct):
    message: str
    param: str | None = None
    code: str | None = None


class _ErrorBody(msgspec.Struct):
    error: _Error


class Upstream:
    def __init__(self, settings: RelaySettings, registry: CollectorRegistry) -> None:
        self.url = settings.upstream.rstrip("/").removesuffix("/v1")
        self._settings = settings
        self._session = _new_session(keeps_alive=True)
        # A Service chooses a worker for each connection, so one that was kept would lead to the same refusal.
        self._retry_session = _new_session(keeps_alive=False)
        retries = Counter("slotserve:relay_retries", "Requests that were asked again.", ["cause"], registry=registry)
        self._after_break = retries.labels("broken")
        self._after_refusal = retries.labels("unavailable")
        self._after_decline = retries.labels("declined")
        self._paces = Paces()
        self._lost = Counter("slotserve:relay_lost", "Requests that no worker finished.", registry=registry)
        self._open: set[aiohttp.ClientResponse] = set()

    async def close(self) -> None:
        for response in self._open:
            response.close()
        await self._session.close()
        await self._retry_session.close()

    async def ask(self, call: Call, read: _Reader[T]) -> T:
        """Send a call, and have `read` take the answer, until that succeeds or the bounds are reached.

        Breaks are bounded by their number, and each wait for a worker by its time.
        """
        breaks = 0
        give_up = math.inf
        pause = _FIRST_PAUSE
        search = Search(self._paces)
        while True:
            asked = time.monotonic()
            journalled = len(call.journal)
            try:
                return await self._ask_once(call, search, read)
            except (UnavailableError, BrokenError) as error:
                call.has_failed = True
                if isinstance(error, UnfitError):  # or the router, going by the prefix, would choose that worker again
                    call.bypasses = call.can_bypass
                cause = str(error)
                is_break = isinstance(error, BrokenError) or time.monotonic() - asked > _SURELY_TAKEN
            if is_break:
                breaks += 1
                give_up = math.inf
            if len(call.journal) > journalled:
                pause = _FIRST_PAUSE
            give_up = min(give_up, time.monotonic() + self._settings.retry_timeout)
            if breaks > self._settings.max_resumes:
                raise self.lost(f"the reply broke off {breaks} times, which is over --max-resumes: {cause}")
            if call.unanswered == _MAX_UNANSWERED:
                raise self.lost(f"no worker answered the request in {call.unanswered} tries")
            if not is_break and time.monotonic() >= give_up:
                raise self.lost(f"no worker took the request in {self._settings.retry_timeout:g} s: {cause}")
            (self._after_break if is_break else self._after_refusal).inc()
            outcome = EXCHANGE.get().outcome
            outcome["retries"] = outcome.get("retries", 0) + 1
            await asyncio.sleep(pause * random.uniform(0.5, 1))  # spread out, as a worker's streams break together
            pause = min(pause * 1.5, _LONGEST_PAUSE)

    def lost(self, why: str) -> ApiError:
        self._lost.inc()
        error = ApiError(503, why, code="reply_lost")
        error.headers["Retry-After"] = "1"
        return error

    async def _send(self, call: Call, headers: dict[str, str]) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise self.lost("the relay is shutting down")
        # In a split the router is silent until the prompt is computed, so a wait that proved too short is doubled.
        silence = self._settings.silence_timeout * 2**call.unanswered if call.streams else None
        sending = (self._retry_session if call.has_failed else self._session).request(
            call.method,
            URL(self.url + call.target, encoded=True),
            data=aiohttp.BytesIOPayload(io.BytesIO(call.body())) if call.method == "POST" else None,
            headers=headers,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=silence),
            allow_redirects=False,
        )
        try:
            response = await asyncio.wait_for(sending, silence)  # `sock_read` begins only once the body has been taken
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            raise UnavailableError("the relay cannot connect to its upstream") from None
        except _UNREACHED as error:
            call.unanswered += isinstance(error, asyncio.TimeoutError)
            raise UnavailableError(_described(error)) from None
        call.unanswered = 0
        return response

    async def _place(self, call: Call, search: Search) -> aiohttp.ClientResponse:
        """The first answer that is not a decline."""
        while True:
            response = await self._send(call, search.marked(call.headers))
            if not search.was_declined(response.status, response.headers):
                return response
            self._after_decline.inc()
            async with response:
                with suppress(BrokenError):
                    await _start_of(response)  # so that the connection can be used again

    async def _ask_once(self, call: Call, search: Search, read: _Reader[T], *, may_bypass: bool = True) -> T:
        response = await (self._place(call, search) if call.generates else self._send(call, call.headers))
        self._open.add(response)
        try:
            if response.status == 200:
                return await read(response)
            refusal = RefusalError(response, await _start_of(response))
        finally:
            self._open.discard(response)
            response.release()
        if call.bypasses and (refusal.status == 401 or (refusal.status == 404 and not refusal.code)):
            call.bypasses = False  # an older worker knows neither the prefix nor a key's proof
        elif may_bypass and call.can_bypass and refusal.status == 422 and not refusal.is_from_worker:
            call.bypasses = True  # the router knows fewer forms of a chat than the workers do
        else:
            raise _judged(refusal, call)
        return await self._ask_once(call, search, read, may_bypass=False)


def _new_session(*, keeps_alive: bool) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not keeps_alive),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=["Accept-Encoding"],
    )


async def chunks_of(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    """An answer's bytes as they come. Its errors are told apart from those of writing to the client."""
    try:
        while chunk := await response.content.readany():
            yield chunk
    except _UNREACHED as error:
        raise BrokenError(_described(error)) from None


async def _start_of(response: aiohttp.ClientResponse) -> bytes:
    body = b""
    async for chunk in chunks_of(response):
        if len(body := body + chunk) >= _MAX_ERROR_BYTES:
            break
    return body


def _judged(refusal: RefusalError, call: Call) -> Exception:
    """What an error answer comes to. A worker's 500 is final, since the request may well cause it again."""
    if refusal.status > 500 or (refusal.status == 500 and not refusal.is_from_worker):
        return UnavailableError(refusal)
    if refusal.status == 429 and call.has_failed:  # a worker may have accepted it, so it is not turned away now
        return UnavailableError(refusal)
    if refusal.status != 500 and call.journal:
        return UnfitError(refusal)
    return refusal


def _described(error: Exception) -> str:
    """With no address, since clients read it."""
    return "the worker fell silent" if isinstance(error, asyncio.TimeoutError) else "the connection was lost"
