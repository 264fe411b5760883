"""A request's two legs: the call to the prefill worker, which ends in a ticket, and the call that brings the ticket."""

import asyncio
import base64
import logging
import secrets
import time
from dataclasses import dataclass, replace
from typing import Any

from ..engine.prefix import Prefix
from ..service import Admitted, Model, Request
from .fetching import Fetcher
from .metrics import TransferMetrics, labels_of
from .offers import Offer, Offers
from .room import Room
from .wire import Signer, Ticket, TransferError

MAX_TICKET_CHARACTERS = 2**14
_CLOCK_SKEW_SECONDS = 300

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Shared:
    """What all the legs on one server use."""

    signer: Signer
    offers: Offers
    fetcher: Fetcher
    rooms: dict[Model, Room]
    metrics: TransferMetrics
    seconds: float


class Leg:
    async def admit(self, model: Model, request: Request) -> Admitted:
        """Stands in for `Model.admit`."""
        raise NotImplementedError

    def reply_fields(self) -> dict[str, Any]:
        """What to add to a whole reply, once it has been generated."""
        return {}

    def close(self) -> None:
        """The request is over."""


class PrefillLeg(Leg):
    def __init__(self, shared: Shared, url: str) -> None:
        self._shared = shared
        self._url = url
        self._salt = ""
        self._offers: dict[bytes, Offer] = {}  # by fingerprint, until a ticket names them
        self._offer_of: dict[Prefix, Offer] = {}

    async def admit(self, model: Model, request: Request) -> Admitted:
        self._model = model
        self._salt = request.cache_salt
        # The router forces `min_tokens`, which may contradict the client's fields. And if this reply had prompt
        # logprobs, it would put as many entries before the decoder's `logprobs`, which are complete already.
        sampling = {name: value for name, value in request.sampling.items() if name != "min_tokens"}
        admitted = await model.admit(replace(request, sampling=sampling, prompt_logprobs=None))
        # So the last, partly filled block is published too, and a recurrent state is left at its end.
        jobs = [replace(job, shared_tokens=len(job.prompt) - 1) for job in admitted.work.jobs]
        work = admitted.work._replace(jobs=jobs)
        return replace(admitted, work=work, sources=[self._note], on_prompt_read=self._hold)

    def reply_fields(self) -> dict[str, Any]:
        if not self._offers:
            return {}
        limits = self._model.engine.limits
        ticket = Ticket(
            id=secrets.token_bytes(16),
            url=self._url,
            expires=time.time() + self._shared.seconds + _CLOCK_SKEW_SECONDS,
            identity=limits.cache_identity,
            dtype=limits.cache_dtype,
            block_size=limits.block_size,
            ends={fingerprint: offer.end for fingerprint, offer in self._offers.items()},
        )
        for fingerprint, offer in self._offers.items():
            self._shared.offers.add((ticket.id, fingerprint), offer)
        self._offers = {}
        sealed = base64.b64encode(self._shared.signer.seal(ticket)).decode()
        return {"kv_transfer_params": {"do_remote_prefill": True, "do_remote_decode": False, "ticket": sealed}}

    def close(self) -> None:
        for offer in self._offers.values():
            offer.close()

    async def _note(self, prefix: Prefix) -> None:
        fingerprint = self._shared.signer.fingerprint(prefix.job, self._salt)
        if fingerprint not in self._offers:
            self._offers[fingerprint] = Offer(self._model, prefix.job)
        self._offer_of[prefix] = self._offers[fingerprint]

    def _hold(self, prefix: Prefix) -> None:
        self._offer_of[prefix].hold()
        prefix.release()


class DecodeLeg(Leg):
    """Whatever goes wrong, the request is served as if it had come without a ticket."""

    def __init__(self, shared: Shared, sealed: object, request_id: str) -> None:
        self._shared = shared
        self._sealed = sealed if isinstance(sealed, str) and len(sealed) <= MAX_TICKET_CHARACTERS else ""
        self._request_id = request_id
        self._salt = ""
        self._seconds_left = shared.seconds  # for all of the request's prompts
        self._logged: set[str] = set()

    async def admit(self, model: Model, request: Request) -> Admitted:
        self._labels = labels_of(model)
        self._room = self._shared.rooms.get(model)
        self._salt = request.cache_salt
        return replace(await model.admit(request), sources=[self._bring])

    async def _bring(self, prefix: Prefix) -> None:
        metrics = self._shared.metrics
        started = time.monotonic()
        cached = prefix.cached
        try:
            outcome = "fetched" if await self._fetch(prefix) else "unneeded"
        except TransferError as error:
            outcome = error.reason
            if outcome not in self._logged:
                self._logged.add(outcome)
                logger.warning("request %s computes its own prompt (%s): %s", self._request_id, outcome, error)
        except Exception:
            outcome = "error"
            logger.exception("request %s computes its own prompt (error)", self._request_id)
        seconds = time.monotonic() - started
        self._seconds_left -= seconds
        self._room = None  # a later prompt could be waiting for the room that this one has
        metrics.fetches.labels(*self._labels, outcome).inc()
        metrics.seconds.labels(*self._labels).observe(seconds)
        metrics.queries.labels(*self._labels).inc(prefix.length - cached)
        metrics.hits.labels(*self._labels).inc(max(prefix.cached - cached, 0))

    async def _fetch(self, prefix: Prefix) -> bool:
        ticket = self._ticket()
        if ticket.identity != prefix.limits.cache_identity:
            raise TransferError("other_model", f"{ticket.url} has other weights, or runs them in another way")
        fingerprint = self._shared.signer.fingerprint(prefix.job, self._salt)
        if fingerprint not in ticket.ends:
            raise TransferError("other_prompt", f"{ticket.url} had other tokens, images, adapter or cache_salt")
        received = self._shared.metrics.bytes.labels(*self._labels, "received").inc
        try:
            fetching = self._shared.fetcher.fetch(ticket, fingerprint, prefix, received, self._room)
            return await asyncio.wait_for(fetching, self._seconds_left)
        except asyncio.TimeoutError:
            raise TransferError("timeout", f"{ticket.url} took over {self._shared.seconds:g} s") from None

    def _ticket(self) -> Ticket:
        try:
            sealed = base64.b64decode(self._sealed, validate=True)
        except ValueError:
            sealed = b""
        ticket = self._shared.signer.open(sealed, Ticket)
        if ticket.expires < time.time():  # by now, its address may be someone else's
            raise TransferError("expired", "the ticket is too old, or the workers' clocks differ")
        return ticket
