"""The prefill side: keeps prompts' KV for a while, and reads it out for the peer that comes with the ticket."""

import asyncio
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np

from ...backends.kv import Rows
from ...sampling import SamplingParams
from ..engine import Job
from ..service import Model
from .metrics import TransferMetrics, labels_of
from .wire import STATE, Order, Piece, Signer, TransferError

MAX_OFFERS = 1024
MAX_OFFERED_TOKENS = 2**22  # an offer keeps its prompt's tokens and digests in the host's memory
AWAITED_SECONDS = 1.0  # how long a worker that stops waits for an offer's peer; most come in milliseconds
_MARGIN = 1024  # tokens kept beyond a window and its sinks, for a peer whose blocks are larger
_NO_EMBEDDINGS = np.zeros(0, np.float32)

_Key = tuple[bytes, bytes]  # a ticket's id and a prompt's fingerprint


class Offer:
    """One prompt. Its blocks are held until `close`, unless a sequence needs them first."""

    def __init__(self, model: Model, job: Job) -> None:
        self.model = model
        self.end = 0  # how many of its leading tokens are on offer
        self.size = len(job.prompt)
        self._scope = ExitStack()
        images = [replace(span, embeddings=_NO_EMBEDDINGS) for span in job.images]
        bare = Job(
            job.prompt,
            SamplingParams(),
            cache_salt=job.cache_salt,
            adapter=job.adapter,
            digests=job.digests,
            images=images,
        )
        self._prefix = self._scope.enter_context(model.engine.prefix(bare))

    def hold(self) -> None:
        """Call it once the prompt has been computed."""
        if not self.end:
            lack = self._prefix.lacks(self._prefix.length)
            self.end = self._prefix.cached if lack.state or any(lack.blocks) else self._prefix.length
            self._prefix.keep(self.end, _MARGIN)

    def close(self) -> None:
        self._scope.close()

    def has(self, piece: Piece) -> bool:
        if piece.group == STATE:
            return bool(self._prefix.limits.states) and piece.end == self.end and not self._prefix.lacks(self.end).state
        in_range = 0 <= piece.group < len(self._prefix.limits.cache_groups) and 0 <= piece.start < piece.end <= self.end
        return in_range and self._prefix.has_blocks(piece.group, self._blocks_of(piece))

    async def read(self, piece: Piece) -> Rows:
        if piece.group == STATE:
            return await self._prefix.read_state(piece.end)
        rows = await self._prefix.read_blocks(piece.group, self._blocks_of(piece))
        return rows[piece.start % self._prefix.block_size :][: piece.end - piece.start]

    def _blocks_of(self, piece: Piece) -> range:
        size = self._prefix.block_size
        return range(piece.start // size, -(-piece.end // size))


class Offers:
    """Those that a ticket names. Each lapses after `seconds`, and the oldest sooner if there are too many."""

    def __init__(self, signer: Signer, metrics: TransferMetrics, seconds: float) -> None:
        self._signer = signer
        self._metrics = metrics
        self._seconds = seconds
        self._open: dict[_Key, tuple[Offer, asyncio.TimerHandle]] = {}  # oldest first
        self._tokens = 0
        self._last_added = 0.0

    @property
    def expects_peer(self) -> bool:
        return bool(self._open) and time.monotonic() < self._last_added + AWAITED_SECONDS

    def add(self, key: _Key, offer: Offer) -> None:
        while self._open and (len(self._open) >= MAX_OFFERS or self._tokens + offer.size > MAX_OFFERED_TOKENS):
            self._lapse(next(iter(self._open)))
        self._open[key] = offer, asyncio.get_running_loop().call_later(self._seconds, self._lapse, key)
        self._tokens += offer.size
        self._last_added = time.monotonic()
        self._metrics.offers.labels(*labels_of(offer.model)).inc()

    def close(self) -> None:
        for key in list(self._open):
            self._remove(key).close()

    def drop(self, order: Order) -> None:
        if (key := (order.ticket, order.fingerprint)) in self._open:
            self._remove(key).close()

    @contextmanager
    def answer(self, order: Order) -> Iterator[AsyncGenerator[bytes | memoryview, None]]:
        """Give the bytes that answer an order, or raise `TransferError`. The offer cannot lapse within the scope."""
        key = order.ticket, order.fingerprint
        if key not in self._open:
            raise TransferError("expired", "the offer has lapsed, or has been taken")
        offer = self._remove(key)
        goes_on = False
        try:
            if not all(map(offer.has, order.pieces)):
                raise TransferError("expired", "the blocks have been evicted")
            yield self._pieces(offer, order)
            goes_on = not order.is_last
        finally:
            if goes_on:
                self.add(key, offer)
            else:
                offer.close()

    async def _pieces(self, offer: Offer, order: Order) -> AsyncGenerator[bytes | memoryview, None]:
        for number, piece in enumerate(order.pieces):
            data = (await offer.read(piece)).reshape(-1).view(np.uint8).data
            yield data
            yield await asyncio.to_thread(self._signer.piece_tag, order, number, data)
            self._metrics.bytes.labels(*labels_of(offer.model), "sent").inc(len(data))

    def _lapse(self, key: _Key) -> None:
        offer = self._remove(key)
        offer.close()
        self._metrics.lapsed.labels(*labels_of(offer.model)).inc()

    def _remove(self, key: _Key) -> Offer:
        offer, timer = self._open.pop(key)
        timer.cancel()
        self._tokens -= offer.size
        self._metrics.offers.labels(*labels_of(offer.model)).dec()
        return offer
