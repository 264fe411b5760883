"""Template, tokenize, check, submit, detokenize."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager

from ...sampling import InvalidParameterError, SamplingParams
from ..engine import Engine, Job, Stream
from ..text.chat import Conversation
from ..text.model_text import ModelText
from ..text.tokenizer import Prompt
from .checks import check_capabilities, checked_params
from .choice import Choice
from .request import Delta, Input, Request, Usage, joined


class Reply:
    """Iterate it for lists of deltas, or await `whole`."""

    def __init__(self, stream: Stream, choices: list[Choice], n: int, prompt_tokens: int) -> None:
        self._stream, self._choices, self._n = stream, choices, n
        self._prompt_tokens = prompt_tokens
        self._cached_tokens = 0

    @property
    def usage(self) -> Usage:
        return Usage(self._prompt_tokens, self._cached_tokens, sum(choice.token_count for choice in self._choices))

    def __aiter__(self) -> "Reply":
        return self

    async def __anext__(self) -> list[Delta]:
        deltas = []
        for output in await anext(self._stream):
            deltas.append(delta := self._choices[output.index].read(output))
            if delta.finish_reason:
                self._stream.abort(output.index)  # the engine knows nothing of stop strings
                self._cached_tokens += 0 if output.index % self._n else output.cached_tokens
        return deltas

    async def whole(self) -> list[Delta]:
        by_choice: list[list[Delta]] = [[] for _ in self._choices]
        async for deltas in self:
            for delta in deltas:
                by_choice[delta.index].append(delta)
        return [joined(deltas) for deltas in by_choice]


class Service:
    def __init__(self, *, model_name: str, backend_name: str, text: ModelText, engine: Engine) -> None:
        self.model_name, self.backend_name, self.text, self.engine = model_name, backend_name, text, engine
        self.created = int(time.time())
        self._threads = ThreadPoolExecutor(2, "slotserve-text")

    @asynccontextmanager
    async def generate(self, request: Request) -> AsyncIterator[Reply]:
        """Whatever is wrong with the request is raised on entry. Leaving the scope aborts what is unfinished."""
        prepared = await asyncio.get_running_loop().run_in_executor(self._threads, self._prepare, request)
        jobs, choices = [], []
        for prompt, params in prepared:
            for choice in range(request.n):
                jobs.append(Job(prompt.tokens, params, choice, request.priority, request.caller, request.cache_salt))
                choices.append(Choice(request, prompt, params, self.text.tokenizer, self.text.defaults.end_ids))
        with self.engine.submit(jobs) as stream:
            yield Reply(stream, choices, request.n, sum(len(prompt.tokens) for prompt, _ in prepared))

    def _prepare(self, request: Request) -> list[tuple[Prompt, SamplingParams]]:
        prepared = []
        for source in request.inputs:
            prompt = self._encode(request, source)
            params = checked_params(request, prompt, self.text.defaults, self.engine.limits)
            check_capabilities(params, self.engine.limits, self.backend_name)
            prepared.append((prompt, params))
        return prepared

    def _encode(self, request: Request, source: Input) -> Prompt:
        if isinstance(source, Conversation):
            return self.text.chat.encode(self._within_reach(request, self.text.chat.render(source)))
        if isinstance(source, str):
            text = self._within_reach(request, source)
            return self.text.tokenizer.prompt(text, add_special_tokens=request.add_special_tokens)
        return Prompt(source)

    def _within_reach(self, request: Request, text: str) -> str:
        """Refuses, without tokenizing it, a text that no tokenization could fit in the context."""
        context = self.engine.limits.max_model_len
        if len(text) > context * self.text.longest_token:
            raise InvalidParameterError(
                request.input_field,
                f"the prompt has {len(text)} characters, and this model's maximum context length is {context} tokens",
            )
        return text
