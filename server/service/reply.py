import time

from ..engine import Stream
from ..metrics import RequestMetrics
from .choice import Choice
from .request import Delta, Usage, joined


class Reply:
    """Iterate it for lists of deltas, or await `whole`."""

    def __init__(self, stream: Stream, choices: list[Choice], n: int, metrics: RequestMetrics, arrived: float) -> None:
        self._stream, self._choices, self._n = stream, choices, n
        self._metrics, self._arrived = metrics, arrived
        self._last_output = [0.0] * len(choices)
        self._cached_tokens = 0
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
        outputs = await anext(self._stream)
        deltas, now = [], time.monotonic()
        for output in outputs:
            index, choice = output.index, self._choices[output.index]
            deltas.append(delta := choice.read(output))
            if last := self._last_output[index]:
                self._metrics.more_tokens(len(output.tokens), now - last)
            else:
                self._metrics.first_tokens(
                    len(output.tokens), now - self._arrived, choice.prompt_length, output.cached_tokens
                )
                self._cached_tokens += 0 if index % self._n else output.cached_tokens
            self._last_output[index] = now
            if delta.finish_reason:
                self._stream.abort(index)  # the engine knows nothing of stop strings
                self.finish_reasons.append(delta.finish_reason)
                self._metrics.finished(delta.finish_reason, now - self._arrived, choice.token_count)
        return deltas

    async def whole(self) -> list[Delta]:
        by_choice: list[list[Delta]] = [[] for _ in self._choices]
        async for deltas in self:
            for delta in deltas:
                by_choice[delta.index].append(delta)
        return [joined(deltas) for deltas in by_choice]
