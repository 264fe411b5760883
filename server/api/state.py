"""What the routes know of the running server, and of the request at hand."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace

from aiohttp import web

from ..metrics import Metrics
from ..service import Reply, Request, Service
from ..settings import ServeSettings
from ..text.tokenizer import Prompt
from .errors import ApiError


@dataclass
class State:
    settings: ServeSettings
    metrics: Metrics = field(default_factory=Metrics)
    service: Service | None = None  # None until the model has loaded
    draining: bool = False  # not ready
    refusing: bool = False  # and no longer taking work
    failure: str | None = None
    open_requests: int = 0

    async def until_idle(self) -> None:
        while self.open_requests:  # noqa: ASYNC110  # once in a server's life
            await asyncio.sleep(0.02)


@dataclass
class Exchange:
    """One request and its response."""

    id: str
    key_name: str = ""  # which API key it came with; never the key itself
    is_heavy: bool = False  # its body is long enough to take more than a few milliseconds to prepare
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
    if model and model != state.service.model_name and model not in state.service.adapters.by_name:
        message = f"the model {model[:200]!r} does not exist; this server has {state.service.model_name!r}"
        raise ApiError(404, message, param="model", code="model_not_found")
    return state.service


async def prompts_of(service: Service, request: Request) -> list[Prompt]:
    return await service.tokenize(request, heavy=EXCHANGE.get().is_heavy)


@asynccontextmanager
async def generate(service: Service, request: Request) -> AsyncIterator[Reply]:
    """`Service.generate`, with the API key as the caller and the outcome noted for the log."""
    exchange = EXCHANGE.get()
    request = replace(request, caller=exchange.key_name) if exchange.key_name else request
    async with service.generate(request, heavy=exchange.is_heavy) as reply:
        try:
            yield reply
        finally:
            usage, finish = reply.usage, ",".join(sorted(set(reply.finish_reasons))) or "abort"
            exchange.outcome = (
                f" prompt={usage.prompt_tokens} cached={usage.cached_tokens} output={usage.completion_tokens}"
                f" finish={finish}"
            )
