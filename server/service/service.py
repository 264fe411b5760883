"""Admit, prepare, submit, reply."""

import sys
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractContextManager, AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace

from ...backends.machine.threads import check_interrupt
from ..engine import Engine, Job, Stream
from ..engine.beams import search_beams
from ..engine.job import Adapter
from ..metrics import RequestMetrics
from ..text.grammar_compiler import GrammarCompiler
from ..text.grammars import GrammarSource, GrammarWriter
from ..text.model_text import ModelText
from .adapters import Adapters
from .admission import Admission, Ticket
from .choice import Choice, Echo
from .lanes import Lanes
from .preparation import Preparer
from .reply import Reply
from .request import Request


class UnknownModelError(LookupError):
    """A request names neither the model nor one of its adapters."""


@dataclass(frozen=True)
class Admitted:
    """A request that has passed its checks and has its place in the queue. It holds none of the request's text."""

    arrived: float
    jobs: list[Job]
    choices: list[Choice]
    n: int
    length_penalty: float | None
    grammar: GrammarSource | None
    kept_bytes: int  # of an echo and of tools, which reading the reply needs
    ticket: Ticket
    scope: ExitStack  # holds the ticket and the adapter; close it if `generate` is never entered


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

    async def admit(self, request: Request) -> Admitted:
        """Raises whatever is wrong with the request, but for its grammar. The request can be dropped afterwards."""
        arrived = time.monotonic()
        self.check_model(request.model)  # an adapter may have been unloaded since the route looked
        with ExitStack() as scope:
            adapter = scope.enter_context(self.adapters.using(request.model))
            sequences = request.n * len(request.inputs)
            ticket = scope.enter_context(self._admission.place(request.priority, request.caller, sequences))
            jobs, choices, grammar, kept = await self._lanes.run(request.size, lambda: self._prepare(request, adapter))
            return Admitted(
                arrived, jobs, choices, request.n, request.length_penalty, grammar, kept, ticket, scope.pop_all()
            )

    @asynccontextmanager
    async def generate(self, admitted: Admitted) -> AsyncIterator[Reply]:
        """Leaving the scope aborts what is unfinished."""
        async with AsyncExitStack() as scope:
            scope.enter_context(admitted.scope)
            jobs = admitted.jobs
            if admitted.grammar is not None:
                grammar = await scope.enter_async_context(self._grammars.compiled(admitted.grammar))
                jobs = [replace(job, grammar=grammar) for job in jobs]

            def seated() -> None:
                self._admission.seated(admitted.ticket)
                self._metrics.seated(time.monotonic() - admitted.arrived)

            admitted.ticket.stream = stream = scope.enter_context(self._submit(admitted, jobs))
            stream.on_seated = seated
            reply = Reply(stream, admitted.choices, admitted.n, self._metrics, admitted.arrived)
            try:
                yield reply
            finally:
                admitted.ticket.stream = None  # they refer to each other
                self._metrics.aborted(len(jobs) - len(reply.finish_reasons))

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name and name not in self.adapters.by_name:
            raise UnknownModelError(f"the model {name[:200]!r} does not exist; this server has {self.model_name!r}")

    async def tokenize(self, request: Request) -> list[Sequence[int]]:
        """The prompts that `generate` would run, even where they do not fit the context."""
        return await self._lanes.run(request.size, lambda: self._preparer.tokenize(request))

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return await self._lanes.run(4 * len(tokens), lambda: self._preparer.detokenize(tokens))

    async def close(self) -> None:
        self._lanes.stop()
        await self._grammars.close()

    def _submit(self, admitted: Admitted, jobs: list[Job]) -> AbstractContextManager[Stream]:
        if admitted.length_penalty is None:
            return self.engine.submit(jobs)
        return search_beams(self.engine, jobs[:: admitted.n], admitted.n, admitted.length_penalty)

    def _prepare(self, request: Request, adapter: Adapter) -> tuple[list[Job], list[Choice], GrammarSource | None, int]:
        prompts = self._preparer.prepare(request)
        tools = [tool.for_parser() for tool in request.tool_use.tools]
        kept_bytes = sum(100 + len(key) for tool in tools for key in (tool.parameters or {})["properties"])
        jobs, choices = [], []
        for prepared in prompts:
            echo = Echo.of(prepared.prompt, self.text) if request.echo else None
            kept_bytes += sys.getsizeof(echo.text) if echo else 0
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
                choices.append(Choice(request, prepared, self.text, tools, echo))
        grammar = None
        if request.has_grammar:
            writer, call_format = GrammarWriter(self._grammars.special_id), self.text.chat.call_format
            grammar = writer.write(request.output_format, request.tool_use, call_format, prompts[0].reasoning)
        return jobs, choices, grammar, kept_bytes
