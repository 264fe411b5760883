"""The server's life: listen, load, serve, drain, stop."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress

from ..backends import Backend, BackendError, Capability
from ..backends.machine import host
from ..sampling import LogitsProcessor
from .api.listener import listen
from .api.state import State
from .engine import Engine
from .loading import create_backend, locate
from .service import Service
from .service.adapters import Adapters
from .settings import ServeSettings
from .text.grammar_compiler import GrammarCompiler
from .text.model_text import ModelText
from .watchdog import WatchedBackend

logger = logging.getLogger(__name__)

_FAILURE_NOTICE_SECONDS = 2  # lets open streams get their error, and probes their 503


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
        self.state = State(settings)
        self.url = ""

    async def __aenter__(self) -> "Server":
        async with AsyncExitStack() as stack:
            given = self._backend
            name, backend = (type(given).__name__, given) if given else create_backend(self._settings)
            watched = WatchedBackend(backend, self._settings.stall_timeout)
            stack.push_async_callback(watched.close)
            stack.callback(self.state.lanes.stop)
            self.url = await listen(self.state, stack)
            logger.info("listening on %s, and loading %s", self.url, self._settings.model)
            service = await self._load(name, watched)
            stack.push_async_callback(service.close)
            self._tasks = [asyncio.create_task(self._watch(work)) for work in (service.engine.run, watched.failure)]
            stack.push_async_callback(self._stop_engine)
            self.state.service = service
            self._cleanup = stack.pop_all()
        logger.info("ready: %s at %s/v1", service.model_name, self.url)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def wait(self) -> None:
        """Returns only by raising `BackendError`, once the backend has failed."""
        await asyncio.wait(self._tasks, return_when=asyncio.FIRST_COMPLETED)
        await asyncio.sleep(_FAILURE_NOTICE_SECONDS)
        raise BackendError(self.state.failure)

    async def drain(self) -> None:
        """Fail readiness, keep serving until routers have noticed, then refuse new work and finish the rest."""
        self.state.draining = True
        logger.info("draining")
        await asyncio.sleep(self._settings.shutdown_delay)
        self.state.refusing = True
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self.state.until_idle(), self._settings.drain_timeout)

    async def _load(self, backend_name: str, backend: WatchedBackend) -> Service:
        settings = self._settings
        config, text_folder = await locate(settings, backend.inner, self._processors)
        limits, text = await asyncio.gather(
            backend.load(config),
            asyncio.to_thread(
                ModelText,
                text_folder,
                chat_template=settings.chat_template,
                allow_markers=settings.allow_control_markers,
            ),
        )
        model_name = settings.served_model_name or settings.model
        engine = Engine(backend, limits, text.end_ids(limits.vocab_size))
        grammars = GrammarCompiler(text.tokenizer)
        if Capability.GRAMMAR in limits.capabilities:
            grammars.load_vocabulary(limits.vocab_size, engine.end_ids)
        host.return_freed_memory()  # what reading the tokenizer's JSON took
        adapters = await asyncio.to_thread(Adapters, backend, config.adapters, settings.lora_dir)
        return Service(
            model_name=model_name,
            backend_name=backend_name,
            text=text,
            grammars=grammars,
            engine=engine,
            metrics=self.state.metrics.attach(model_name, backend_name, engine, backend, lambda: adapters.in_use),
            adapters=adapters,
            max_queue=settings.max_queue,
        )

    async def _watch(self, work: Callable[[], Awaitable[None]]) -> None:
        try:
            await work()
        except Exception as error:
            if self.state.failure is not None:  # the engine and the backend may both report it
                return
            self.state.failure = f"the backend has failed: {error}"
            logger.error(self.state.failure, exc_info=error.__cause__ if isinstance(error, BackendError) else error)

    async def _stop_engine(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.wait(self._tasks)
