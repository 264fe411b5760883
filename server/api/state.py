"""What the routes know of the running server, and of the request at hand."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from aiohttp import web

from ..metrics import Metrics
from ..service import Admitted, Model, Reply, Request
from ..service.group import ModelGroup
from ..service.pools import ThreadPools
from ..settings import HttpSettings
from .declines import Gate
from .errors import ApiError, DrainingError
from .intake import Intake

if TYPE_CHECKING:
    from ..kv_events.publisher import Publisher
    from ..transfer import Leg, Transfer
    from .tracing import Tracer


@dataclass
class State:
    settings: HttpSettings
    metrics: Metrics = field(default_factory=Metrics)
    group: ModelGroup | None = None  # None until every model has loaded
    draining: bool = False  # not ready
    refusing: bool = False  # and no longer taking work
    handing_over: bool = False  # taking no work from a relay
    takes_proofs: bool = True  # of a key, in its place. A relay, which faces the clients, takes none
    open_requests: int = 0
    tracer: "Tracer | None" = None
    kv_events: "Publisher | None" = None
    transfer: "Transfer | None" = None  # with --kv-transfer-secret
    gates: dict[Model, Gate] = field(default_factory=dict)  # of the models that have a target time between tokens

    def __post_init__(self) -> None:
        self.intake = Intake(self.settings.max_body_bytes, self.settings.client_timeout)
        self.pools = ThreadPools("body")
        self._relayed: dict[asyncio.Transport, Exchange] = {}

    @property
    def model(self) -> Model | None:
        """The first."""
        return self.group.models[0] if self.group else None

    @property
    def failure(self) -> str | None:
        return self.group.failure if self.group else None

    @contextmanager
    def relayed(self, http: web.Request) -> Iterator[None]:
        """For the scope, a request can be handed over."""
        if (transport := http.transport) is None:
            raise ApiError(499, "the client has left")
        self._relayed[transport] = EXCHANGE.get()
        try:
            yield
        finally:
            del self._relayed[transport]

    def hand_over(self) -> None:
        """Break off every request that came through a relay, which then asks another worker."""
        self.handing_over = True
        for transport, exchange in self._relayed.items():
            exchange.outcome["handed_over"] = True
            transport.abort()

    async def drain(self) -> None:
        """Fail readiness, keep serving until routers have noticed, then refuse new work and finish the rest."""
        self.draining = True
        await asyncio.sleep(self.settings.shutdown_delay)
        self.refusing = True
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.until_idle(), self.settings.drain_timeout)

    async def until_idle(self) -> None:
        # Polls, once in a server's life.
        while self.open_requests or (self.transfer and self.transfer.offers.expects_peer):  # noqa: ASYNC110
            await asyncio.sleep(0.02)


@dataclass
class Exchange:
    """One request and its response."""

    id: str
    key_name: str = ""  # which API key it came with; never the key itself
    size: int = 0  # of its body, in bytes
    fingerprint: int = 0  # of its body, to know it again
    gate: Gate | None = None  # of its model
    journal: object = None  # as the body had it, until `open_journal` takes it
    is_relayed: bool = False  # it generates, and a relay will ask again if it is broken off or declined
    field_names: Mapping[str, str] = field(default_factory=dict)  # the client's name for a field, by ours
    body_scope: ExitStack = field(default_factory=ExitStack)  # closed once the body has been dropped
    scope: ExitStack = field(default_factory=ExitStack)  # closed once the response has been sent
    outcome: dict[str, Any] = field(default_factory=dict)  # for its line in the log
    leg: "Leg | None" = None  # its part in a prefill and decode split


# The sending of a reply, which a route returns unawaited. So the route's variables, and with them the body, are freed
# before generation begins.
Answer = Awaitable[web.StreamResponse]

STATE = web.AppKey("state", State)
EXCHANGE: ContextVar[Exchange] = ContextVar("exchange")


def model_for(http: web.Request, name: str | None, tasks: Sequence[str] = ("generate",)) -> Model:
    return group_for(http).named(name, tasks)


def group_for(http: web.Request) -> ModelGroup:
    """The server's models. Raises if it cannot take requests now."""
    state = http.app[STATE]
    if state.failure is not None:
        raise ApiError(503, state.failure, code="backend_failed")
    if state.refusing:
        raise DrainingError
    if state.group is None:
        raise ApiError(503, "the model is still loading", code="loading")
    return state.group


def keep(http: web.Request, size: int) -> None:
    """Count bytes that the request holds until its reply has been sent."""
    http.app[STATE].intake.hold_kept(EXCHANGE.get().scope, size)


async def tokens_of(http: web.Request, model: Model, request: Request) -> list[Sequence[int]]:
    prompts = await model.tokenize(replace(request, size=EXCHANGE.get().size))
    keep(http, 4 * sum(map(len, prompts)))
    return prompts


async def admit(http: web.Request, model: Model, request: Request) -> Admitted:
    """`Model.admit`, with the API key as the caller, unless the request is declined."""
    exchange = EXCHANGE.get()
    exchange.gate = http.app[STATE].gates.get(model)
    if exchange.gate and not exchange.leg:  # in a split, the router would choose the same workers again
        exchange.gate.check(http, request, exchange.fingerprint)
    request = replace(request, caller=exchange.key_name or request.caller, size=exchange.size)
    admitted = await (
        exchange.leg.admit(model, request) if exchange.leg and not request.embed else model.admit(request)
    )
    exchange.scope.enter_context(admitted.scope)
    keep(http, admitted.work.kept_bytes)
    return admitted


@asynccontextmanager
async def generate(model: Model, admitted: Admitted) -> AsyncIterator[Reply]:
    """`Model.run`, with the outcome noted for the log."""
    exchange = EXCHANGE.get()
    async with model.run(admitted) as reply:
        try:
            yield reply
        finally:
            usage = reply.usage
            finish = ",".join(sorted(set(reply.finish_reasons))) or "abort"
            exchange.outcome |= {
                "prompt": usage.prompt_tokens,
                "cached": usage.cached_tokens,
                "output": usage.completion_tokens,
                "finish": finish,
            }
