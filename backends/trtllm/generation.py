"""One of our requests as a series of the vendor's, called legs.

Most requests are one leg. The vendor's `min_tokens` holds back one end id and no stop id, so here the first leg bars
them all with a bias and the second goes on from its output. Its own logprobs are taken after bias and penalties, so
such requests compute theirs from the raw logits, which a route may return only for short legs.
"""

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ...sampling import NumpyArrays, TokenLogprobs
from ...sampling.logprobs import LOWEST_LOGPROB
from .request import SEEDS, Request
from .route import Chunk, RequestFailedError, Route, UnsupportedRequestError

_BARRED = -1e10
_SEED_STRIDE = 0x9E3779B97F4A7C15  # with one seed, every leg would draw the same random numbers


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What the runtime was seen to do at load."""

    sampling: bool = True
    bias: bool = True
    own_logprobs: bool = False  # untouched by temperature, and with the drawn token's among them
    raw_logits: bool = True


async def generate(route: Route, abilities: Abilities, request: Request) -> AsyncGenerator[Chunk, None]:
    """Ends with a stop id, at `max_tokens`, or sooner where the vendor's context is full."""
    edited = bool(request.bias or request.sampling.penalised or request.grammar or _holds_back(request))
    logits = request.logprobs is not None and (edited or not abilities.own_logprobs)
    if problem := _unsupported(route, abilities, request, logits):
        raise UnsupportedRequestError(f"the trtllm backend does not support {problem}")
    longest = (route.logits_per_leg if logits else None) or route.limits.max_output_len
    output: list[int] = []
    while len(output) < request.max_tokens:
        leg = _next_leg(request, output, longest)
        async with aclosing(route.run(leg, logits=logits)) as chunks:
            async for chunk in chunks:
                tokens = _through_stop(chunk.tokens, request.stop_ids)
                output += tokens
                yield Chunk(tokens, _logprobs(chunk, tokens, request.logprobs, route.limits.vocab_size))
                if tokens[-1] in request.stop_ids:
                    return
        if len(output) < len(leg.output) + leg.max_tokens:
            return


def _holds_back(request: Request) -> bool:
    return bool(request.min_tokens and request.stop_ids)


def _unsupported(route: Route, abilities: Abilities, request: Request, logits: bool) -> str | None:
    """What `Limits.capabilities` cannot express, and the vendor would drop."""
    if not (request.sampling.greedy or abilities.sampling):
        return "sampling with this model; set temperature to 0"
    if route.max_top_k is not None and request.sampling.top_k > route.max_top_k:
        return f"a top_k above {route.max_top_k} with this sampler; lower it, or set it to 0"
    if request.grammar and (logits or request.min_tokens or request.ignore_eos):
        return "structured output together with logprobs, min_tokens or ignore_eos"
    if logits and not abilities.raw_logits:
        return "logprobs together with logit_bias, penalties or min_tokens on this runtime"
    if _holds_back(request):
        if not abilities.bias:
            return "min_tokens on this runtime"
        longest = route.limits.max_prompt_len or route.limits.max_model_len
        if request.min_tokens < request.max_tokens and len(request.prompt) + request.min_tokens > longest:
            return f"a prompt and min_tokens that together exceed the engine's input limit of {longest} tokens"
    return None


def _next_leg(request: Request, output: list[int], longest: int | None) -> Request:
    end, bias = request.max_tokens, request.bias
    if _holds_back(request) and len(output) < request.min_tokens:
        end, bias = request.min_tokens, {**bias, **dict.fromkeys(request.stop_ids, _BARRED)}
    return replace(
        request,
        output=list(output),
        max_tokens=min(end - len(output), longest or end),
        bias=bias,
        sampling=replace(request.sampling, seed=(request.sampling.seed + len(output) * _SEED_STRIDE) % SEEDS),
    )


def _through_stop(tokens: Sequence[int], stop_ids: frozenset[int]) -> Sequence[int]:
    return tokens[: next((index + 1 for index, token in enumerate(tokens) if token in stop_ids), None)]


def _logprobs(chunk: Chunk, tokens: Sequence[int], count: int | None, vocab_size: int) -> Sequence[TokenLogprobs]:
    if count is None:
        return ()
    entries = chunk.logprobs if chunk.logits is None else _from_logits(chunk.logits, tokens, count, vocab_size)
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
