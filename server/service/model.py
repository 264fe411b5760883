"""One model: loading it, and each request's way through it. Admit, prepare, submit, reply."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...backends import Backend, BackendError, Capability, LoadConfig
from ...backends.checkpoint.classifier import Classifier, read_classifier
from ...backends.machine import host
from ...sampling import LogitsProcessor
from ..engine import Engine, Job, StoppedError, Stream
from ..engine.beams import search_beams
from ..engine.host_cache import HostCache
from ..engine.job import Adapter
from ..engine.prefix import Prefix
from ..engine.watchdog import WatchedBackend
from ..metrics import Metrics
from ..settings import ModelSettings
from ..text.defaults import with_overrides
from ..text.grammar_compiler import GrammarCompiler
from ..text.grammars import GrammarWriter
from ..text.model_text import ModelText
from . import loading
from .adapters import Adapters
from .admission import Admission, Ticket
from .fields.call import Call, PromptOrMessages
from .jobs import Work, plan_work
from .model_images import ModelImages
from .policy import RequestPolicy
from .pools import ThreadPools
from .preparation import Preparer
from .reply import Reply
from .request import Delta, Generation, Request
from .sources import Source, bring_in

logger = logging.getLogger(__name__)


class UnknownModelError(LookupError):
    """A request names neither the model nor one of its adapters."""


@dataclass(frozen=True)
class Admitted:
    """A request that has passed its checks and has its place in the queue."""

    arrived: float
    work: Work
    ticket: Ticket
    scope: ExitStack  # holds the ticket and the adapter; close it if `Model.run` is never entered
    sources: Sequence[Source] = ()  # its own, which are asked after the model's
    # With any sources: called once a prompt is cached, and before any of it can be evicted.
    on_prompt_read: Callable[[Prefix], None] = Prefix.release


class Model:
    """`async with Model(settings) as model` loads a model and runs its engine; the scope's end frees the device.

    A program calls `generate` and `stream`. The other methods are the steps of those, which `Server` takes one by one.
    """

    # Set by `load`.
    config: LoadConfig
    text: ModelText
    engine: Engine
    adapters: Adapters
    created: int
    classifier: Classifier | None  # None unless it classifies or reranks

    def __init__(
        self,
        settings: ModelSettings,
        *,
        backend: Backend | None = None,
        logits_processors: Sequence[LogitsProcessor] = (),
        metrics: Metrics | None = None,
    ) -> None:
        """Choose the backend that the settings name, unless one is given. Nothing is loaded yet."""
        if backend is None:
            self.backend_name, backend = loading.create_backend(settings)
        else:
            self.backend_name = type(backend).__name__
        self.names = settings.names
        self.name = self.names[0]
        self.metrics = metrics or Metrics()
        self.failure: str | None = None  # why it can serve nothing more
        self.settings = settings
        self.shares_memory = "cache_budget" in backend.honours
        self.host_cache: HostCache | None = None
        self.sources: list[Source] = []  # of prefixes that the cache lacks, nearest first
        self.batches_for_itself = backend.batches_for_itself
        self._processors = logits_processors
        self._backend = WatchedBackend(backend, settings.stall_timeout)
        self.admission = Admission(settings.max_queue)
        self._pools = ThreadPools("text")
        self._tasks: list[asyncio.Task[None]] = []  # the engine's loop and the backend's watch, from `load` to `stop`
        self._ended = asyncio.Event()  # by a failure, or by `stop`

    async def __aenter__(self) -> "Model":
        if self._tasks or self._ended.is_set():
            raise RuntimeError("a Model is loaded only once; make another")
        try:
            await self.load()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def generate(self, prompt: PromptOrMessages, **fields: Any) -> Generation:
        """Continue a prompt with the fields of /v1/completions, or messages with those of /v1/chat/completions."""
        async with self.run(await self._admit_call(Call(prompt, fields))) as reply:
            return Generation(list(await reply.whole()), reply.usage)

    @asynccontextmanager
    async def stream(self, prompt: PromptOrMessages, **fields: Any) -> AsyncIterator[AsyncIterator[Delta]]:
        """As `generate`, but gives deltas as they are made. Leaving the scope aborts what is unfinished."""
        async with self.run(await self._admit_call(Call(prompt, fields))) as reply:
            yield (delta async for deltas in reply for delta in deltas if not delta.is_empty)

    async def check(self, prompt: PromptOrMessages, **fields: Any) -> None:
        """Raise as `generate` would for a bad prompt or field, and run nothing."""
        (await self._admit_call(Call(prompt, fields))).scope.close()

    async def wait(self) -> None:
        """Wait until the model has stopped, or raise `BackendError` once its backend has failed."""
        await self._ended.wait()
        if self.failure is not None:
            raise BackendError(self.failure)

    async def locate(self) -> tuple[LoadConfig, Path]:
        """Fetch the model. Gives what its backend is to load, and the folder of its tokenizer."""
        return await loading.locate(self.settings, self.backend_name, self._backend.inner, self._processors)

    async def load(self, located: tuple[LoadConfig, Path] | None = None) -> None:
        """Load the model, and start its engine. Call `close` afterwards, even if this fails."""
        settings = self.settings
        config, text_folder = located or await self.locate()
        reading_text = asyncio.to_thread(
            ModelText,
            text_folder,
            chat_template=settings.chat_template,
            allow_markers=settings.allow_control_markers,
            tool_call_parser=settings.tool_call_parser,
            reasoning_parser=settings.reasoning_parser,
        )
        loading_weights = asyncio.ensure_future(self._backend.load(config))
        try:
            limits, self.text = await asyncio.gather(loading_weights, reading_text)
        finally:
            loading_weights.cancel()  # if the text's files were refused, the weights are not wanted
        self.text.defaults = with_overrides(
            self.text.defaults,
            settings.override_generation_config or {},
            keeps_own=settings.generation_config == "auto",
        )
        self._policy = RequestPolicy(settings, limits, self.backend_name)
        self.config = config
        pools = Capability.POOLING in limits.capabilities
        self.classifier = await asyncio.to_thread(read_classifier, config.model, config.task) if pools else None
        self.engine = Engine(self._backend, limits, self.text.end_ids(limits.vocab_size))
        if config.host_cache_bytes:
            self.host_cache = HostCache(self.engine, self._backend, config.host_cache_bytes)
            self.sources.insert(0, self.host_cache.restore)
            self.metrics.attach_host_cache(self.name, self.backend_name, self.host_cache)
        self._images = ModelImages(
            settings, config.model, self.text, self._backend, self.backend_name, limits, self._pools
        )
        template_kwargs = settings.default_chat_template_kwargs or {}
        self._preparer = Preparer(
            self.text, limits, self.backend_name, template_kwargs, self._images.prompter, self.classifier
        )
        self._grammars = GrammarCompiler(self.text.tokenizer)
        if Capability.GRAMMAR in limits.capabilities:
            self._grammars.load_vocabulary(limits.vocab_size, self.engine.end_ids)
        host.return_freed_memory()  # what reading the tokenizer's JSON took
        self.adapters = await asyncio.to_thread(Adapters, self._backend, config.adapters, settings.lora_dir)
        self._recorder = self.metrics.attach(self.name, self.backend_name, self.engine, lambda: self.adapters.in_use)
        self.created = int(time.time())
        self._tasks = [asyncio.create_task(self._watch(work)) for work in (self.engine.run, self._backend.failure)]

    async def stop(self) -> None:
        """Stop the engine and the threads. Open and later requests get `StoppedError`."""
        self._ended.set()
        tasks = self._tasks
        if not tasks:
            return
        self._tasks = []
        for task in tasks:
            task.cancel()
        try:
            await asyncio.wait(tasks)
        finally:
            self._pools.stop()
            if self.host_cache:
                await self.host_cache.close()
            await self._grammars.close()

    async def close(self) -> None:
        """Stop, and free the device."""
        try:
            await self.stop()
        finally:
            await self._backend.close()

    def check_name(self, name: str | None) -> None:
        """Raise `UnknownModelError` unless a request's `model` is empty, or a name of this model or an adapter."""
        if name and name not in self.names and name not in self.adapters.by_name:
            raise UnknownModelError(f"the model {name[:200]!r} does not exist; this server has {self.name!r}")

    @property
    def task(self) -> str:
        """What it does: generate, embed, score or classify."""
        if self.classifier:
            return "score" if len(self.classifier.labels) == 1 else "classify"
        return "embed" if Capability.POOLING in self.engine.limits.capabilities else "generate"

    @property
    def max_images(self) -> int:
        """In a request."""
        return self._images.most

    async def admit(self, request: Request) -> Admitted:
        """Queue, tokenize and check a request, which can then be dropped. Only its grammar is left to be refused."""
        arrived = time.monotonic()
        self._check_running()
        self.check_name(request.model)
        request = self._policy.applied(request)
        with ExitStack() as scope, ExitStack() as reading:
            adapter = scope.enter_context(self.adapters.using(request.model))
            sequences = request.n * len(request.inputs)
            place = self.admission.place(request.priority, request.caller, sequences, resumes=bool(request.progress))
            ticket = scope.enter_context(place)
            request = await self._images.read(request, reading)
            work = await self._pools.run(request.size, lambda: self._prepare(request, adapter))
            self._images.hold(work.images, scope)
            return Admitted(arrived, work, ticket, scope.pop_all())

    @asynccontextmanager
    async def run(self, admitted: Admitted) -> AsyncIterator[Reply]:
        """Submit an admitted request to the engine, and give its reply. Leaving the scope aborts what is unfinished."""
        work = admitted.work

        ahead = ExitStack()  # holds a turn for images, until the request has a slot

        def on_scheduled() -> None:
            ahead.close()
            self.admission.scheduled(admitted.ticket)
            self._recorder.scheduled(time.monotonic() - admitted.arrived)

        async with AsyncExitStack() as scope:
            scope.enter_context(admitted.scope)
            jobs = work.jobs
            if work.grammar is not None:
                grammar = await scope.enter_async_context(self._grammars.compiled(work.grammar))
                jobs = [replace(job, grammar=grammar) for job in jobs]
            if work.images:
                spans = await self._images.encode(work.images, scope.enter_context(ahead))
                jobs = [replace(job, images=spans) for job in jobs]
            prefixes: list[Prefix] = []
            if sources := [*self.sources, *admitted.sources]:
                jobs, prefixes = await bring_in(self.engine, jobs, work.n, sources, scope, set(work.finished))
            stream = scope.enter_context(self._submit(work, jobs))
            if prefixes:
                stream.on_prompt_read = lambda index: admitted.on_prompt_read(prefixes[index // work.n])
            stream.on_scheduled = on_scheduled
            admitted.ticket.stream = stream
            for _ in work.finished:  # they will never get a slot
                self.admission.scheduled(admitted.ticket)
            reply = Reply(stream, work, self._recorder, admitted.arrived)
            try:
                yield reply
            finally:
                admitted.ticket.stream = None  # they refer to each other, and the cycle would keep both in memory
                self._recorder.aborted(len(jobs) - len(reply.finish_reasons))

    async def tokenize(self, request: Request) -> list[Sequence[int]]:
        """The prompts that a request would run, even where they do not fit the context."""
        self._check_running()
        with ExitStack() as reading:
            request = await self._images.read(request, reading)
            return await self._pools.run(request.size, lambda: self._preparer.tokenize(request))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        self._check_running()
        return await self._pools.run(4 * len(tokens), lambda: self._preparer.detokenize(tokens))

    def _check_running(self) -> None:
        if self.failure is not None:
            raise StoppedError(self.failure)
        if not self._tasks:
            stopped = self._ended.is_set()
            raise StoppedError("the model has stopped" if stopped else "the model is not loaded; use `async with`")

    async def _admit_call(self, call: Call) -> Admitted:
        self._check_running()
        return await self.admit(await self._pools.run(call.size, call.to_request))

    def _prepare(self, request: Request, adapter: Adapter) -> Work:
        prompts = self._preparer.prepare(request)
        writer = GrammarWriter(self._grammars.special_id)
        return plan_work(request, prompts, adapter, self.text, writer, self.engine.limits)

    def _submit(self, work: Work, jobs: list[Job]) -> AbstractContextManager[Stream]:
        if work.length_penalty is None:
            return self.engine.submit(jobs)
        return search_beams(self.engine, jobs[:: work.n], work.n, work.length_penalty)

    async def _watch(self, work: Callable[[], Awaitable[None]]) -> None:
        """Run something that should go on until it is cancelled, and record its error as the model's failure."""
        try:
            await work()
        except Exception as error:
            if self.failure is None:  # the engine and the backend may both report it
                self.failure = f"the backend has failed: {error}"
                logger.error(self.failure, exc_info=error.__cause__ if isinstance(error, BackendError) else error)
        finally:
            self._ended.set()
