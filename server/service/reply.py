"""Reads a request's outputs from the engine, as deltas or whole."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ..engine import Output, Stream
from ..engine.packed import Packed
from ..metrics import RequestMetrics
from .choice import PORTION, Choice
from .request import Delta, ScoredToken, Usage, joined

_FOLDED_AT_ONCE = 64


class Reply:
    """Iterate it for lists of deltas, or await `whole`.

    A list has at most one delta for each choice, and is a bounded amount of work, however much has gone unread.
    """

    def __init__(self, stream: Stream, choices: list[Choice], n: int, metrics: RequestMetrics, arrived: float) -> None:
        self._stream = stream
        self._choices = choices
        self._n = n
        self._metrics = metrics
        self._arrived = arrived
        self._last_output = [0.0] * len(choices)
        self._cached_tokens = 0
        self._unread: deque[Output] = deque()
        self.finish_reasons: list[str] = []

    @property
    def usage(self) -> Usage:
        prompt_tokens = sum(choice.prompt_length for choice in self._choices[:: self._n])
        completion_tokens = sum(choice.token_count for choice in self._choices)
        reasoning_tokens = sum(choice.reasoning_tokens for choice in self._choices)
        return Usage(prompt_tokens, self._cached_tokens, completion_tokens, reasoning_tokens)

    def __aiter__(self) -> "Reply":
        return self

    async def __anext__(self) -> list[Delta]:
        if self._unread:
            await asyncio.sleep(0)  # the rest of the server gets its turn
        else:
            self._receive(await anext(self._stream))
        deltas: list[Delta] = []
        work = 0
        while self._unread and work < PORTION:
            output = self._unread[0]
            choice = self._choices[output.index]
            delta, is_used_up = choice.read(output)
            deltas.append(delta)
            work += 1 + len(delta.text) // 4 + len(delta.scored) * choice.entries_per_token
            if delta.finish_reason:
                self._finish(output.index, delta.finish_reason)
            if not is_used_up:
                break
            self._unread.popleft()
        return deltas

    async def whole(self) -> Iterator[Delta]:
        """Each choice as one delta. A choice's text is put together only when the iterator reaches it."""
        choices = [_WholeChoice() for _ in self._choices]
        async for deltas in self:
            for delta in deltas:
                choices[delta.index].add(delta)
        return (choice.joined() for choice in choices)

    def _receive(self, outputs: Iterable[Output]) -> None:
        """Queue outputs for reading, and record their timing. Each prompt's cached tokens count once."""
        now = time.monotonic()
        for output in outputs:
            index = output.index
            if last := self._last_output[index]:
                self._metrics.more_tokens(len(output.tokens), now - last)
            else:
                prompt_length = self._choices[index].prompt_length
                self._metrics.first_tokens(len(output.tokens), now - self._arrived, prompt_length, output.cached_tokens)
                if index % self._n == 0:
                    self._cached_tokens += output.cached_tokens
            self._last_output[index] = now
            self._unread.append(output)

    def _finish(self, index: int, reason: str) -> None:
        self._stream.abort(index)  # the engine knows nothing of stop strings
        self.finish_reasons.append(reason)
        self._metrics.finished(reason, time.monotonic() - self._arrived, self._choices[index].token_count)


class _WholeChoice:
    """Gathers a choice's deltas, and folds them as they come, since a delta is far larger than its text."""

    def __init__(self) -> None:
        self._scores: Packed[ScoredToken] = Packed()
        self._deltas: list[Delta] = []
        self._folded = 1  # the first stays apart, as it may be an echo that all choices share

    def add(self, delta: Delta) -> None:
        self._scores.extend(delta.scored)
        delta.scored = ()
        self._deltas.append(delta)
        if len(self._deltas) == self._folded + _FOLDED_AT_ONCE:
            self._deltas[self._folded :] = [joined(self._deltas[self._folded :])]
            self._folded += 1

    def joined(self) -> Delta:
        return replace(joined(self._deltas), scored=self._scores)
