"""The server's life: listen, load, serve, drain, stop."""

import asyncio
import gc
import logging
import resource
import signal
import sys
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING

from ..backends import Backend, BackendError, StartupError
from ..sampling import LogitsProcessor
from .api.app import create_app
from .api.declines import Gate
from .api.listener import listen
from .api.state import State
from .kv_events.start import open_publisher, publish_first
from .logs import as_pairs
from .service import Model
from .service.group import ModelGroup
from .settings import ModelSettings, ServeSettings
from .summary import summary

if TYPE_CHECKING:
    from .relay.relay import Relay

logger = logging.getLogger(__name__)

_FAILURE_NOTICE_SECONDS = 2  # lets open streams get their error, and probes their 503


class Server:
    """`async with Server(settings) as server` listens, then loads the model; the scope's end stops it.

    A `backend` given here is used instead of the one that the settings name. `more_models` are served beside the
    settings' own model, which alone has `backend` and `logits_processors`.
    """

    def __init__(
        self,
        settings: ServeSettings,
        *,
        backend: Backend | None = None,
        logits_processors: Sequence[LogitsProcessor] = (),
        more_models: Sequence[ModelSettings] = (),
    ) -> None:
        self._more_models = more_models
        self._settings = settings
        self._backend = backend
        self._processors = logits_processors
        self.state = State(settings)
        self.url = ""

    async def __aenter__(self) -> "Server":
        metrics = self.state.metrics
        first = Model(self._settings, backend=self._backend, logits_processors=self._processors, metrics=metrics)
        group = ModelGroup([first, *(Model(settings, metrics=metrics) for settings in self._more_models)])
        # On the way out the engine stops first, while open streams can still be told. The device, which may take
        # long to free, goes last.
        async with AsyncExitStack() as stack:
            stack.push_async_callback(group.close)
            stack.callback(self.state.pools.stop)
            if self._settings.otlp_traces_endpoint:
                self._start_tracing(self._settings.otlp_traces_endpoint, stack)
            if publisher := open_publisher(self._settings, group.models):
                self.state.kv_events = publisher
                stack.push_async_callback(publisher.close)
            if self._settings.kv_transfer_secret and all(model.batches_for_itself for model in group.models):
                raise StartupError(f"the {first.backend_name} backend does not support --kv-transfer-secret")
            self.url = await listen(create_app(self.state), stack)
            logger.info("listening on %s, and loading %s", self.url, ", ".join(m.settings.model for m in group.models))
            stack.push_async_callback(group.stop)
            await group.load()
            if publisher:
                publish_first(publisher, group.models)
            if self._settings.kv_transfer_secret:
                self._start_transfer(group, stack)
            if self._settings.target_itl_ms:
                await self._open_gates(group, self._settings.target_itl_ms, stack)
            self.state.group = group
            self._cleanup = stack.pop_all()
        for model in group.models:
            facts = summary(model, self._settings.api_key)
            logger.info("running:%s", as_pairs(facts), extra={"fields": facts})
        logger.info("ready: %s at %s/v1", ", ".join(model.name for model in group.models), self.url)
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._cleanup.aclose()

    async def _open_gates(self, group: ModelGroup, target_ms: float, stack: AsyncExitStack) -> None:
        """Measure each model before it is ready, so that even the first requests go by its speed."""
        for model in group.models:
            if model.task == "generate":
                self.state.gates[model] = gate = Gate(model, target_ms, self.state.metrics)
                stack.callback(gate.pacer.close)
                await gate.pacer.probe()
                idle_ms = gate.pacer.report().idle_pace
                logger.info("%s takes %g ms a token when idle, and the target is %g", model.name, idle_ms, target_ms)

    def _start_tracing(self, endpoint: str, stack: AsyncExitStack) -> None:
        try:
            from .api.tracing import Tracer

            self.state.tracer = Tracer(endpoint, self._settings.names[0])
        except ImportError:
            raise StartupError("--otlp-traces-endpoint needs `pip install 'slotserve[otel]'`") from None
        stack.push_async_callback(asyncio.to_thread, self.state.tracer.close)

    def _start_transfer(self, group: ModelGroup, stack: AsyncExitStack) -> None:
        from .transfer import Transfer

        self.state.transfer = Transfer(self._settings, self.state.metrics.registry)
        stack.push_async_callback(self.state.transfer.close)
        self.state.transfer.attach(group.models)

    async def wait(self) -> None:
        """Serve until a backend fails, and then raise `BackendError`."""
        assert self.state.group is not None
        await self.state.group.wait()
        await asyncio.sleep(_FAILURE_NOTICE_SECONDS)
        raise BackendError(self.state.failure)

    async def drain(self) -> None:
        """Hand over what came through a relay, fail readiness, and finish the rest."""
        logger.info("draining")
        if self._settings.hand_over:
            self.state.hand_over()
        await self.state.drain()


async def serve_until_signalled(server: "Server | Relay") -> None:
    """Run a server until it fails or is signalled. The first SIGTERM or SIGINT drains it, and a second stops it."""
    tune_process()
    task = asyncio.current_task()
    assert task is not None
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, task.cancel)
    with suppress(asyncio.CancelledError):
        async with server:
            gc.collect()
            gc.freeze()  # what was loaded stays, so later collections need not walk it
            with suppress(asyncio.CancelledError):
                await server.wait()
            if server.state.failure is None:
                await server.drain()
    if server.state.failure is not None:
        raise BackendError(server.state.failure)


def tune_process() -> None:
    sys.setswitchinterval(0.001)  # a thread that renders a long prompt must not keep the GIL from the loop
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # each stream is a file, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
