"""The listening socket, and what goes wrong before a request reaches a route."""

import asyncio
import errno
import logging
import math
import os
import time
from contextlib import AsyncExitStack

from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...backends import StartupError
from .state import STATE
from .tls import tls_context

_KEEP_ALIVE_SECONDS = 120  # longer than routers commonly keep an idle connection
_READ_AHEAD_BYTES = 2**15
_REMINDER_SECONDS = 10

logger = logging.getLogger(__name__)
_protocol_logger = logging.getLogger(f"{__name__}.protocol")


async def listen(app: web.Application, stack: AsyncExitStack) -> str:
    """Serve until `stack` closes. Gives the server's URL."""
    state = app[STATE]
    host = state.settings.host
    port = state.settings.port
    tls = tls_context(state.settings)
    if tls and state.settings.ssl_ca_certs and not state.settings.ssl_cert_reqs:
        logger.warning("--ssl-ca-certs has no effect without --ssl-cert-reqs, so any client may connect")
    runner = web.AppRunner(
        app,
        handler_cancellation=True,
        access_log=None,
        logger=_protocol_logger,
        auto_decompress=False,
        read_bufsize=_READ_AHEAD_BYTES,
        shutdown_timeout=1,
        keepalive_timeout=max(state.settings.client_timeout, _KEEP_ALIVE_SECONDS),
    )
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    assert runner.server is not None
    try:
        server = await asyncio.get_running_loop().create_server(
            _Acceptor(runner.server), host, port, backlog=4096, ssl=tls
        )
    except OSError as error:
        raise StartupError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    stack.callback(server.close)
    address = f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{address}:{server.sockets[0].getsockname()[1]}"


class _Acceptor:
    """Says when a connection has taken the last file descriptor, since uvloop drops the next ones in silence."""

    def __init__(self, server: web.Server) -> None:
        self._server = server
        self._last_warning = -math.inf

    def __call__(self) -> asyncio.BaseProtocol:
        try:
            os.close(os.open(os.devnull, os.O_RDONLY))
        except OSError as error:
            if (
                error.errno in (errno.EMFILE, errno.ENFILE)
                and time.monotonic() > self._last_warning + _REMINDER_SECONDS
            ):
                self._last_warning = time.monotonic()
                logger.warning("no file descriptors are left, so new connections are dropped; raise `ulimit -n`")
        return self._server()


def _without_client_text(record: logging.LogRecord) -> bool:
    """Rewrite aiohttp's parse errors, which quote bytes that may be a key or a prompt."""
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, HttpProcessingError | web.RequestPayloadError):
        record.msg = "a request was not valid HTTP: %s"
        record.args = (type(error).__name__,)
        record.levelno = logging.WARNING
        record.levelname = "WARNING"
        record.exc_info = None
    return True


_protocol_logger.addFilter(_without_client_text)
