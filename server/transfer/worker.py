"""A server's part in the split."""

import logging
import ssl
from collections.abc import Sequence

from aiohttp import web
from prometheus_client import CollectorRegistry

from ...backends import StartupError
from ...sampling import InvalidParameterError
from ..service import Model
from ..settings import KV_TRANSFER_CHOICES, ServeSettings
from .fetching import Fetcher
from .legs import DecodeLeg, Leg, PrefillLeg, Shared
from .metrics import TransferMetrics
from .offers import Offers
from .room import Room
from .wire import Signer

logger = logging.getLogger(__name__)


class Transfer:
    def __init__(self, settings: ServeSettings, registry: CollectorRegistry) -> None:
        metrics = TransferMetrics(registry)
        assert settings.kv_transfer_secret is not None
        self.signer = Signer(settings.kv_transfer_secret)
        self.seconds = settings.kv_transfer_timeout
        self.offers = Offers(self.signer, metrics, self.seconds)
        fetcher = Fetcher(self.signer, _client_tls(settings), self.seconds)
        self.rooms: dict[Model, Room] = {}
        self._shared = Shared(self.signer, self.offers, fetcher, self.rooms, metrics, self.seconds)
        self._url = settings.kv_transfer_url
        config = settings.kv_transfer_config or {}
        self._role = config.get("kv_role", "kv_both")
        if tuning := sorted(config.keys() - KV_TRANSFER_CHOICES.keys()):
            logger.warning("--kv-transfer-config: %s has no effect: KV moves over HTTP", ", ".join(tuning))

    def attach(self, models: Sequence[Model]) -> None:
        """Raises `StartupError` if a model generates text, and its KV cannot move."""
        for model in models:
            limits = model.engine.limits
            if limits.cache_identity:
                self._shared.metrics.attach(model)
                self.rooms[model] = Room(model.engine, self.seconds / 2)  # the fetch itself has the rest
            elif model.task == "generate":
                raise StartupError(
                    f"--kv-transfer-secret: the KV of {model.name} cannot move: {limits.why_no_transfer}"
                )

    async def close(self) -> None:
        self.offers.close()
        await self._shared.fetcher.close()

    def leg(self, params: object, http: web.Request, request_id: str, *, streams: bool) -> Leg | None:
        """What a request's `kv_transfer_params` ask of this worker, if anything."""
        if params is None:
            return None
        if not isinstance(params, dict):
            raise InvalidParameterError("kv_transfer_params", "kv_transfer_params must be an object")
        if params.get("do_remote_decode") is True:
            if streams or self._role == "kv_consumer":  # a stream has no place for the ticket
                return None
            return PrefillLeg(self._shared, self._url.rstrip("/") if self._url else _local_url(http))
        if params.get("do_remote_prefill") is True and self._role != "kv_producer":
            return DecodeLeg(self._shared, params.get("ticket"), request_id)
        return None


def _local_url(http: web.Request) -> str:
    """The address on which a request arrived. Its headers could name any other, and this one gets signed."""
    if http.transport is None:
        return ""  # the client has left
    host, port, *_ = http.transport.get_extra_info("sockname")
    scheme = "https" if http.transport.get_extra_info("sslcontext") else "http"
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def _client_tls(settings: ServeSettings) -> ssl.SSLContext | None:
    """Trusts the authority of this server's own clients too, and shows its certificate to a peer that asks for one."""
    if not settings.ssl_certfile:
        return None
    context = ssl.create_default_context()
    if settings.ssl_ca_certs:
        context.load_verify_locations(settings.ssl_ca_certs)
    context.load_cert_chain(settings.ssl_certfile, settings.ssl_keyfile)
    return context
