"""Admit, prepare, submit, reply."""

import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, asynccontextmanager
from dataclasses import replace

from ...backends.worker import check_interrupt
from ..engine import Engine, Job, Stream
from ..engine.beams import search_beams
from ..engine.job import Adapter
from ..metrics import RequestMetrics
from ..text.grammar_compiler import GrammarCompiler
from ..text.grammars import GrammarSource, GrammarWriter
from ..text.model_text import ModelText
from ..text.tokenizer import Prompt
from .adapters import Adapters
from .admission import Admission
from .choice import Choice, Echo
from .lanes import Lanes
from .preparation import Preparer
from .reply import Reply
from .request import Request


class UnknownModelError(LookupError):
    """A request names neither the model nor one of its adapters."""


class Service:
    def __init__(
        self,
        *,
        model_name: str,
        backend_name: str,
        text: ModelText,
        grammars: GrammarCompiler,
        engine: Engine,
        metrics: RequestMetrics,
        adapters: Adapters,
        max_queue: int,
    ) -> None:
        self.model_name, self.backend_name, self.text, self.engine = model_name, backend_name, text, engine
        self.adapters = adapters
        self.created = int(time.time())
        self._metrics, self._admission = metrics, Admission(max_queue)
        self._preparer = Preparer(text, engine.limits, backend_name)
        self._grammars = grammars
        self._lanes = Lanes("text")

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Reply]:
        """Whatever is wrong with the request is raised on entry. Leaving the scope aborts what is unfinished."""
        arrived = time.monotonic()
        self.check_model(request.model)  # an adapter may have been unloaded since the route looked
        async with AsyncExitStack() as scope:
            adapter = scope.enter_context(self.adapters.using(request.model))
            sequences = request.n * len(request.inputs)
            ticket = scope.enter_context(self._admission.place(request.priority, request.caller, sequences))
            jobs, choices, source = await self._lanes.run(request.size, lambda: self._prepare(request, adapter))
            if source is not None:
                grammar = await scope.enter_async_context(self._grammars.compiled(source))
                jobs = [replace(job, grammar=grammar) for job in jobs]

            def seated() -> None:
                self._admission.seated(ticket)
                self._metrics.seated(time.monotonic() - arrived)

            ticket.stream = stream = scope.enter_context(self._submit(request, jobs))
            stream.on_seated = seated
            reply = Reply(stream, choices, request.n, self._metrics, arrived)
            try:
                yield reply
            finally:
                self._metrics.aborted(len(jobs) - len(reply.finish_reasons))

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name and name not in self.adapters.by_name:
            raise UnknownModelError(f"the model {name[:200]!r} does not exist; this server has {self.model_name!r}")

    async def tokenize(self, request: Request) -> list[Prompt]:
        """The prompts that `generate` would run, even where they do not fit the context."""
        return await self._lanes.run(request.size, lambda: self._preparer.tokenize(request))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._lanes.run(4 * len(tokens), lambda: self._preparer.detokenize(tokens))

    async def close(self) -> None:
        self._lanes.stop()
        await self._grammars.close()

    def _submit(self, request: Request, jobs: list[Job]) -> AbstractContextManager[Stream]:
        if request.length_penalty is None:
            return self.engine.submit(jobs)
        return search_beams(self.engine, jobs[:: request.n], request.n, request.length_penalty)

    def _prepare(self, request: Request, adapter: Adapter) -> tuple[list[Job], list[Choice], GrammarSource | None]:
        prompts = self._preparer.prepare(request)
        jobs, choices = [], []
        for prepared in prompts:
            echo = Echo.of(prepared.prompt, self.text) if request.echo else None
            for choice in range(request.n):
                check_interrupt()
                jobs.append(
                    Job(
                        prepared.prompt.tokens,
                        prepared.params,
                        choice=choice,
                        priority=request.priority,
                        caller=request.caller,
                        cache_salt=request.cache_salt,
                        adapter=adapter,
                        shared_tokens=len(prepared.prompt.tokens) - 1 if request.n > 1 else 0,
                    )
                )
                choices.append(Choice(request, prepared, self.text, echo))
        if not request.has_grammar:
            return jobs, choices, None
        writer, call_format = GrammarWriter(self._grammars.special_id), self.text.chat.call_format
        return jobs, choices, writer.write(request.output_format, request.tool_use, call_format, prompts[0].reasoning)
