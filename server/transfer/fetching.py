"""The decode side: asks the peer that a ticket names for what the cache lacks, and writes it there piece by piece."""

import asyncio
import hmac
import secrets
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from itertools import groupby

import aiohttp
import numpy as np

from ...backends import Limits
from ...backends.kv import KV_DTYPES, Rows
from ..engine.prefix import Lack, NoRoomError, Prefix
from .room import Room
from .wire import MAX_PIECES, PATH, STATE, TAG_BYTES, Order, Piece, Signer, Ticket, TransferError

PIECE_BYTES = 4 * 2**20  # or one block, or one state. Steps wait while a piece is read or written
_CONNECTIONS = 8  # to each peer, which bounds the pieces in memory
_CONNECT_SECONDS = 5
_MAX_NOTICES = 256


class Fetcher:
    def __init__(self, signer: Signer, tls: ssl.SSLContext | None, seconds: float) -> None:
        self._signer = signer
        self._seconds = seconds
        self._notices: set[asyncio.Task[None]] = set()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, limit_per_host=_CONNECTIONS, ssl=tls or True),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            read_bufsize=2**19,
        )

    async def close(self) -> None:
        for notice in self._notices:
            notice.cancel()
        await asyncio.gather(*self._notices, return_exceptions=True)
        await self._session.close()

    async def fetch(
        self, ticket: Ticket, fingerprint: bytes, prefix: Prefix, received: Callable[[int], None], room: Room | None
    ) -> bool:
        """Bring in what is on offer. False if none of it is needed. Raises `TransferError`, and sets no time limit.

        Pieces that came whole before a failure stay in the cache, since each was checked by itself.
        """
        end = _usable_end(ticket.ends[fingerprint], prefix)
        if room and end > prefix.cached:
            await room.wait(prefix, end)
        try:
            if end <= prefix.cached or not (pieces := list(_pieces(prefix.reserve(end), end, prefix, ticket))):
                prefix.keep(prefix.cached)  # since the peer drops its own
                self._decline(ticket, fingerprint)
                return False
            for first in range(0, len(pieces), MAX_PIECES):
                last = first + MAX_PIECES
                order = Order(ticket.id, fingerprint, secrets.token_bytes(16), pieces[first:last], last >= len(pieces))
                async with self._ask(ticket, order) as content:
                    for number in range(len(order.pieces)):
                        rows = await self._receive(content, ticket, order, number, prefix.limits)
                        if prefix.gave_way:  # the sequence that was short may have taken little, or still be waiting
                            prefix.reserve(end)
                        await _write(prefix, order.pieces[number], rows, ticket)
                        received(rows.nbytes)
        except NoRoomError as error:
            self._decline(ticket, fingerprint)
            raise TransferError("no_room", str(error)) from None
        return True

    @asynccontextmanager
    async def _ask(self, ticket: Ticket, order: Order) -> AsyncIterator[aiohttp.StreamReader]:
        sealed = self._signer.seal(order)
        try:
            async with self._session.post(ticket.url + PATH, data=sealed, allow_redirects=False) as response:
                if response.status == 410:
                    raise TransferError("expired", f"{ticket.url} no longer has it")
                if response.status != 200:
                    raise TransferError("unreachable", f"{ticket.url} answered {response.status}")
                yield response.content
        except (aiohttp.ClientPayloadError, asyncio.IncompleteReadError):
            raise TransferError("corrupt", f"the data from {ticket.url} broke off") from None
        except (aiohttp.ClientError, OSError) as error:  # of a bad answer, its text would quote what was sent
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
            raise TransferError("unreachable", f"no answer from {ticket.url}: {cause}") from None

    async def _receive(
        self, content: aiohttp.StreamReader, ticket: Ticket, order: Order, number: int, limits: Limits
    ) -> Rows:
        """One piece, checked. Only this side has a say in its size."""
        piece = order.pieces[number]
        if piece.group == STATE:
            rows = np.empty((1, limits.state_features), np.float32)
        else:
            shape = piece.end - piece.start, limits.cache_features[piece.group]
            rows = np.empty(shape, KV_DTYPES[ticket.dtype])
        data = rows.reshape(-1).view(np.uint8).data
        await _fill(data, content)
        tag = await content.readexactly(TAG_BYTES)
        if not hmac.compare_digest(tag, await asyncio.to_thread(self._signer.piece_tag, order, number, data)):
            raise TransferError("corrupt", f"the data from {ticket.url} does not match its signature")
        return rows

    def _decline(self, ticket: Ticket, fingerprint: bytes) -> None:
        """Tell the peer that it can drop an offer. Nothing waits for that, since the offer would lapse anyway."""

        async def tell() -> None:
            async with self._ask(ticket, Order(ticket.id, fingerprint, secrets.token_bytes(16), [], True)):
                pass

        async def try_to_tell() -> None:
            with suppress(TransferError, asyncio.TimeoutError):
                await asyncio.wait_for(tell(), self._seconds)

        if len(self._notices) < _MAX_NOTICES:
            notice = asyncio.create_task(try_to_tell())
            self._notices.add(notice)
            notice.add_done_callback(self._notices.discard)


def _usable_end(offered: int, prefix: Prefix) -> int:
    """The last point within what is on offer at which a job can resume here. A state serves only its own point."""
    end = prefix.length if offered >= prefix.length else offered // prefix.block_size * prefix.block_size
    return 0 if prefix.limits.states and end != offered else end


def _pieces(lack: Lack, end: int, prefix: Prefix, ticket: Ticket) -> Iterator[Piece]:
    size = prefix.block_size
    for group, indexes in enumerate(lack.blocks):
        block_bytes = size * prefix.limits.cache_features[group] * KV_DTYPES[ticket.dtype].itemsize
        # The peer reads whole blocks of its own, so a piece is no smaller than one.
        step = size * max(PIECE_BYTES // max(block_bytes, 1), -(-ticket.block_size // size))
        for _, pairs in groupby(enumerate(indexes), key=lambda pair: pair[1] - pair[0]):
            run = [index for _, index in pairs]
            stop = min((run[-1] + 1) * size, end)
            yield from (Piece(group, start, min(start + step, stop)) for start in range(run[0] * size, stop, step))
    if lack.state:
        yield Piece(STATE, 0, end)


async def _write(prefix: Prefix, piece: Piece, rows: Rows, ticket: Ticket) -> None:
    try:
        if piece.group == STATE:
            await prefix.write_state(piece.end, rows)
        else:
            size = prefix.block_size
            await prefix.write_blocks(piece.group, range(piece.start // size, -(-piece.end // size)), rows)
    except ValueError as error:
        raise TransferError("corrupt", f"the backend refused the data from {ticket.url}: {error}") from None


async def _fill(buffer: memoryview, content: aiohttp.StreamReader) -> None:
    """As `readexactly`, without its second copy."""
    filled = 0
    while filled < len(buffer):
        if not (chunk := await content.read(len(buffer) - filled)):
            raise asyncio.IncompleteReadError(b"", len(buffer))
        buffer[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
