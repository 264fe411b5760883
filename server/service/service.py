"""Admit, prepare, submit, reply."""

import time
from collections.abc import AsyncIterator
from contextlib import AbstractContextManager, asynccontextmanager

from ...backends.worker import Worker
from ..engine import Engine, Job, Stream
from ..engine.beams import search_beams
from ..engine.job import Adapter
from ..metrics import RequestMetrics
from ..text.model_text import ModelText
from ..text.tokenizer import Prompt
from .adapters import Adapters
from .admission import Admission
from .choice import Choice
from .preparation import Preparer
from .reply import Reply
from .request import Request

# llguidance recurses through a schema, and an overflow kills the process. Only the pages that it uses are resident.
_GRAMMAR_STACK_BYTES = 512 * 2**20


class Service:
    def __init__(
        self,
        *,
        model_name: str,
        backend_name: str,
        text: ModelText,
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
        # Three lanes, so that ordinary requests never wait behind a huge prompt or a slow grammar.
        self._quick, self._slow = Worker("slotserve-text"), Worker("slotserve-long-text", threads=2)
        self._grammars = Worker("slotserve-grammar", threads=2, stack_bytes=_GRAMMAR_STACK_BYTES)

    @asynccontextmanager
    async def generate(self, request: Request, *, heavy: bool = False) -> AsyncIterator[Reply]:
        """Whatever is wrong with the request is raised on entry. Leaving the scope aborts what is unfinished."""
        arrived = time.monotonic()
        with (
            self.adapters.using(request.model) as adapter,
            self._admission.place(request.priority, request.caller, request.n * len(request.inputs)) as ticket,
        ):
            lane = self._grammars if request.has_grammar else self._slow if heavy else self._quick
            jobs, choices = await lane.run(lambda: self._jobs_and_choices(request, adapter))

            def seated() -> None:
                self._admission.seated(ticket)
                self._metrics.seated(time.monotonic() - arrived)

            with self._submit(request, jobs) as stream:
                ticket.stream, stream.on_seated = stream, seated
                reply = Reply(stream, choices, request.n, self._metrics, arrived)
                try:
                    yield reply
                finally:
                    self._metrics.aborted(len(jobs) - len(reply.finish_reasons))

    async def tokenize(self, request: Request, *, heavy: bool = False) -> list[Prompt]:
        """The prompts that `generate` would run, even where they do not fit the context."""
        lane = self._slow if heavy else self._quick
        return await lane.run(lambda: [self._preparer.encode(request, one) for one in request.inputs])

    def close(self) -> None:
        for lane in (self._quick, self._slow, self._grammars):
            lane.stop()

    def _submit(self, request: Request, jobs: list[Job]) -> AbstractContextManager[Stream]:
        if request.length_penalty is None:
            return self.engine.submit(jobs)
        return search_beams(self.engine, jobs[:: request.n], request.n, request.length_penalty)

    def _jobs_and_choices(self, request: Request, adapter: Adapter) -> tuple[list[Job], list[Choice]]:
        jobs, choices = [], []
        for prepared in self._preparer.prepare(request):
            for choice in range(request.n):
                jobs.append(
                    Job(
                        prepared.prompt.tokens,
                        prepared.params,
                        choice=choice,
                        priority=request.priority,
                        caller=request.caller,
                        cache_salt=request.cache_salt,
                        grammar=prepared.grammar,
                        adapter=adapter,
                        shared_tokens=len(prepared.prompt.tokens) - 1 if request.n > 1 else 0,
                    )
                )
                choices.append(Choice(request, prepared, self.text))
        return jobs, choices
