"""The server's life: listen, load, serve, stop."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack

from aiohttp import web

from ..backends import Backend, StartupError
from ..sampling import LogitsProcessor
from .api.app import create_app
from .api.state import State
from .engine import Engine
from .loading import create_backend, find_model, load_config
from .service import Service
from .settings import ServeSettings
from .text.model_text import ModelText

logger = logging.getLogger(__name__)


class Server:
    """`async with Server(settings) as server` listens, then loads the model; the scope's end stops it."""

    def __init__(
        self,
        settings: ServeSettings,
        *,
        backend: Backend | None = None,
        logits_processors: Sequence[LogitsProcessor] = (),
    ) -> None:
        """A `backend` given here is used instead of the one that the settings name."""
        self._settings, self._backend, self._processors = settings, backend, logits_processors
        self.state = State()
        self.url = ""

    async def __aenter__(self) -> "Server":
        async with AsyncExitStack() as stack:
            name, backend = (
                (type(self._backend).__name__, self._backend) if self._backend else create_backend(self._settings)
            )
            stack.push_async_callback(backend.close)
            await self._listen(stack)
            service = await self._load(name, backend)
            self._engine_task = asyncio.create_task(service.engine.run())
            stack.push_async_callback(self._stop_engine)
            self.state.service = service
            self._cleanup = stack.pop_all()
        logger.info("ready: %s at %s/v1", service.model_name, self.url)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def wait(self) -> None:
        """Returns only by raising: the error with which the backend failed."""
        await asyncio.shield(self._engine_task)

    async def _listen(self, stack: AsyncExitStack) -> None:
        host, port = self._settings.host, self._settings.port
        runner = web.AppRunner(create_app(self.state), handler_cancellation=True, access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(runner, host, port, backlog=4096).start()
        except OSError as error:
            raise StartupError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{runner.addresses[0][1]}"
        logger.info("listening on %s, and loading %s", self.url, self._settings.model)

    async def _load(self, backend_name: str, backend: Backend) -> Service:
        settings = self._settings
        folder = await find_model(settings.model)
        limits, text = await asyncio.gather(
            backend.load(load_config(settings, folder, self._processors)),
            asyncio.to_thread(
                ModelText, folder, chat_template=settings.chat_template, allow_markers=settings.allow_control_markers
            ),
        )
        end_ids = frozenset(id_ for id_ in text.defaults.end_ids if 0 <= id_ < limits.vocab_size)
        return Service(
            model_name=settings.served_model_name or settings.model,
            backend_name=backend_name,
            text=text,
            engine=Engine(backend, limits, end_ids),
        )

    async def _stop_engine(self) -> None:
        self._engine_task.cancel()
        await asyncio.wait([self._engine_task])
