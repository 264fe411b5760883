"""Runs one of our requests, leg by leg."""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np

from ...sampling import NumpyArrays, TokenLogprobs
from ...sampling.logprobs import LOWEST_LOGPROB
from .grammar import GrammarGuard
from .legs import LegPlan
from .request import Request
from .route import Abilities, Chunk, ContextFullError, RequestFailedError, Route, UnsupportedRequestError


class Generation:
    def __init__(self, route: Route, abilities: Abilities, request: Request) -> None:
        self._route = route
        self._request = request
        self._plan = LegPlan(route, abilities, request)
        self._output = list(request.output)
        self._legs = len(request.output)  # past any number that an earlier worker's legs had, and so their seeds
        self._guard: GrammarGuard | None = None

    async def chunks(self) -> AsyncGenerator[Chunk, None]:
        """Ends with a stop id, at `max_tokens`, or sooner where the vendor's context is full."""
        if obstacle := self._plan.obstacle():
            raise UnsupportedRequestError(f"the trtllm backend does not support {obstacle}")
        try:
            while len(self._output) < self._request.max_tokens:
                leg = self._next_leg()
                async with aclosing(self._route.run(leg, logits=self._plan.needs_logits)) as chunks:
                    async for chunk in chunks:
                        if tokens := self._take(chunk.tokens):
                            yield Chunk(tokens, self._logprobs(chunk, tokens))
                            if tokens[-1] in self._request.stop_ids:
                                return
                        if self._must_redraw:
                            break
                if len(self._output) < len(leg.output) + leg.max_tokens and not self._must_redraw:
                    return
        except ContextFullError:
            if len(self._output) == len(self._request.output):
                raise

    @property
    def _must_redraw(self) -> bool:
        return self._guard is not None and self._guard.must_redraw

    def _next_leg(self) -> Request:
        leg = self._plan.leg(self._legs, self._output)
        self._legs += 1
        if leg.grammar is None or not self._output:
            return leg
        if self._guard is None:
            assert leg.grammar.compiled is not None
            self._guard = GrammarGuard(leg.grammar.compiled, leg.stop_ids, self._output)
        return self._guard.restrict(leg, self._route.limits.vocab_size)

    def _take(self, tokens: Sequence[int]) -> Sequence[int]:
        """Add the tokens to the output, up to a stop id and as far as the grammar allows. Gives those added."""
        stops = (index + 1 for index, token in enumerate(tokens) if token in self._request.stop_ids)
        tokens = tokens[: next(stops, None)]
        if self._guard is not None:
            tokens = self._guard.accept(tokens)
        self._output += tokens
        return tokens

    def _logprobs(self, chunk: Chunk, tokens: Sequence[int]) -> Sequence[TokenLogprobs]:
        if (count := self._request.logprobs) is None:
            return ()
        entries = chunk.logprobs
        if chunk.logits is not None:
            entries = _from_logits(chunk.logits, tokens, count, self._route.limits.vocab_size)
        if len(entries) < len(tokens):
            raise RequestFailedError(f"TensorRT-LLM gave logprobs for {len(entries)} of {len(tokens)} tokens")
        return entries[: len(tokens)]


def _from_logits(logits: Any, tokens: Sequence[int], count: int, vocab_size: int) -> list[TokenLogprobs]:
    arrays = NumpyArrays()
    rows = logits.reshape(-1, logits.shape[-1])[: len(tokens), :vocab_size]  # an engine pads the vocabulary
    table = np.fmax(arrays.log_softmax(rows.float().cpu().numpy()), LOWEST_LOGPROB)
    values, ids = arrays.top(table, max(count, 1))
    return [
        TokenLogprobs(row.item(token), tuple(zip(top_ids[:count].tolist(), top[:count].tolist(), strict=True)))
        for row, token, top_ids, top in zip(table, tokens, ids, values, strict=False)
    ]
