"""What the routes know of the running server, and of the request at hand."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from aiohttp import web

from ..metrics import Metrics
from ..service import Reply, Request, Service
from ..service.lanes import Lanes
from ..settings import ServeSettings
from ..text.tokenizer import Prompt
from .errors import ApiError
from .intake import Intake


@dataclass
class State:
    settings: ServeSettings
    metrics: Metrics = field(default_factory=Metrics)
    service: Service | None = None  # None until the model has loaded
    draining: bool = False  # not ready
    refusing: bool = False  # and no longer taking work
    failure: str | None = None
    open_requests: int = 0

    def __post_init__(self) -> None:
        self.intake = Intake(self.settings.max_body_bytes, self.settings.client_timeout)
        self.lanes = Lanes("body")

    async def until_idle(self) -> None:
        while self.open_requests:  # noqa: ASYNC110  # once in a server's life
            await asyncio.sleep(0.02)


@dataclass
class Exchange:
    """One request and its response."""

    id: str
    key_name: str = ""  # which API key it came with; never the key itself
    size: int = 0  # of its body, in bytes
    field_names: Mapping[str, str] = field(default_factory=dict)  # the client's, where the service has another
    scope: AsyncExitStack = field(default_factory=AsyncExitStack)  # closed once the response has been sent
    outcome: str = ""  # for its line in the log


STATE = web.AppKey("state", State)
EXCHANGE: ContextVar[Exchange] = ContextVar("exchange")


def service_for(http: web.Request, model: str | None = None) -> Service:
    state = http.app[STATE]
    if state.failure is not None:
        raise ApiError(503, state.failure, code="backend_failed")
    if state.refusing:
        raise ApiError(503, "the server is shutting down", code="draining")
    if state.service is None:
        raise ApiError(503, "the model is still loading", code="loading")
    state.service.check_model(model)
    return state.service


async def prompts_of(service: Service, request: Request) -> list[Prompt]:
    return await service.tokenize(replace(request, size=EXCHANGE.get().size))


@asynccontextmanager
async def generate(service: Service, request: Request) -> AsyncIterator[Reply]:
    """`Service.generate`, with the API key as the caller and the outcome noted for the log."""
    exchange = EXCHANGE.get()
    request = replace(request, caller=exchange.key_name or request.caller, size=exchange.size)
    async with service.generate(request) as reply:
        try:
            yield reply
        finally:
            usage, finish = reply.usage, ",".join(sorted(set(reply.finish_reasons))) or "abort"
            exchange.outcome = (
                f" prompt={usage.prompt_tokens} cached={usage.cached_tokens} output={usage.completion_tokens}"
                f" finish={finish}"
            )
