"""Reads a request's outputs from the engine, as deltas or whole."""

import asyncio
import time
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ...sampling import TokenLogprobs
from ..engine import Output, Stream
from ..engine.packed import Packed
from ..metrics import RequestMetrics
from .choice import PORTION
from .jobs import Work
from .request import Delta, ScoredToken, Usage, joined
from .resumption import Portion, ResumeError, seed_of

_FOLDED_AT_ONCE = 64
_SENT = TokenLogprobs(0.0)  # stands for a logprob that the client has had


class Reply:
    """Iterate it for lists of deltas, or await `whole`.

    A list has at most one delta for each choice, and is a bounded amount of work, however much has gone unread.
    """

    def __init__(self, stream: Stream, work: Work, metrics: RequestMetrics, arrived: float) -> None:
        self._stream = stream
        self._choices = work.choices
        self._jobs = work.jobs
        self._n = work.n
        self.is_beam_search = work.length_penalty is not None
        self._metrics = metrics
        self._arrived = arrived
        self._last_output = [0.0] * len(work.choices)
        self._prompt_tokens = sum(choice.prompt_length for choice in work.choices[:: work.n])
        self._cached_tokens = 0
        self._unread: deque[Output] = deque()
        self._position = 0  # in the tokens of the first of those
        self._portions: list[Portion] | None = None  # since they were last taken, if they are kept
        self._keeps_logprobs = False
        self.finish_reasons: list[str] = []
        for index in work.finished:
            stream.abort(index)

    @property
    def usage(self) -> Usage:
        usage = Usage(self._prompt_tokens, self._cached_tokens)
        for choice in self._choices:
            usage.completion_tokens += choice.token_count
            usage.reasoning_tokens += choice.reasoning_tokens
        return usage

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
            delta, is_used_up = choice.read(output) if self._portions is None else self._read(output, self._portions)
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

    def keep_portions(self, *, with_logprobs: bool) -> None:
        """From now on, note what each delta is read from, for `replay` on another worker."""
        self._portions = []
        self._keeps_logprobs = with_logprobs

    def take_portions(self) -> list[Portion]:
        portions = self._portions or []
        self._portions = []
        return portions

    def replay(self, portions: Iterable[Portion]) -> list[Delta]:
        """Read again what another worker read. All of that comes before any new output."""
        deltas = []
        for portion in portions:
            choice = self._choices[portion.index]
            if portion.index % self._n == 0:
                self._cached_tokens += portion.cached_tokens
            logprobs = portion.logprobs or [_SENT] * len(portion.tokens)
            output = Output(
                portion.index, tokens=portion.tokens, logprobs=logprobs, finish_reason=portion.finish_reason
            )
            expected = choice.token_count + len(portion.tokens), portion.finish_reason is not None
            if len(logprobs) != len(portion.tokens):
                raise ResumeError("its journal is damaged")
            delta, _ = choice.read(output)
            if (choice.token_count, delta.finish_reason is not None) != expected:
                raise ResumeError("this model ends it at another token")
            if delta.finish_reason:
                self.finish_reasons.append(delta.finish_reason)
            deltas.append(delta)
        return deltas

    def _read(self, output: Output, portions: list[Portion]) -> tuple[Delta, bool]:
        """`Choice.read`, noting the portion that it takes."""
        choice = self._choices[output.index]
        portion = Portion(output.index, [])
        if not choice.has_begun:
            portion.seed = seed_of(self._jobs[output.index])
            portion.cached_tokens = output.cached_tokens
        before = choice.token_count
        delta, is_used_up = choice.read(output)
        end = self._position + choice.token_count - before
        portion.tokens = output.tokens[self._position : end]
        self._position = 0 if is_used_up else end
        if delta.finish_reason:
            portion.finish_reason = output.finish_reason or "stop"
        if self._keeps_logprobs:
            portion.logprobs = [token.logprobs for token in delta.scored if token.logprobs]
        portions.append(portion)
        return delta, is_used_up

    def _receive(self, outputs: Iterable[Output]) -> None:
        """Queue outputs for reading, and record their timing. Each prompt's cached tokens count once."""
        now = time.monotonic()
        for output in outputs:
            index = output.index
            if last := self._last_output[index]:
                self._metrics.more_tokens(len(output.tokens), now - last)
            else:
                prompt_length = self._choices[index].prompt_length
                cached = min(output.cached_tokens, prompt_length)  # a resumed job may find its output cached too
                self._metrics.first_tokens(len(output.tokens), now - self._arrived, prompt_length, cached)
                if index % self._n == 0 and not self._choices[index].has_begun:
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
