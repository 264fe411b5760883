"""Finds out at load which parameters the runtime honours, since it drops the others without a word.

Which ones depends on the release, the sampler and speculation. Each check uses biases that dwarf any model's logits,
so the right answer is known without knowing the model.
"""

import logging
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...sampling import Grammar, TokenLogprobs
from ..errors import BackendError, StartupError
from ..interface import Capability, Limits, LoadConfig
from .generation import Generation
from .request import Request, Sampling
from .route import Abilities, ContextFullError, RequestFailedError, Route

logger = logging.getLogger(__name__)

_A = 10
_B = 11
_PROMPT = [_A, 20, 21]
_DRAWS = 10
_HOT = Sampling(temperature=1e4, top_k=0)
_WARM = Sampling(temperature=4, top_k=0)  # as good as greedy, between biases that are hundreds apart
_PROBE_ATTEMPTS = 3  # an error in a step fails every request in it, and so perhaps a probe


@dataclass(frozen=True)
class _Trials:
    route: Route
    model: Path
    abilities: Abilities = field(default_factory=Abilities)

    async def reply(self, count: int, **values: Any) -> tuple[list[int], list[TokenLogprobs]]:
        request = Request(**{"prompt": _PROMPT, "max_tokens": count, **values})
        chunks = [chunk async for chunk in Generation(self.route, self.abilities, request).chunks()]
        if not chunks:
            raise RequestFailedError("TensorRT-LLM gave no tokens")
        tokens = [token for chunk in chunks for token in chunk.tokens]
        return tokens, [entry for chunk in chunks for entry in chunk.logprobs]

    async def tokens(self, count: int, **values: Any) -> list[int]:
        return (await self.reply(count, **values))[0]

    async def abort_after_chunked_prompt(self) -> None:
        """Abort a request as it runs, which is how nearly every reply ends. Its prompt is chunked, if any can be."""
        length = len(_PROMPT)
        if self.route.prefill_tokens and self.route.prefill_tokens + _DRAWS < self.route.limits.max_model_len:
            length = self.route.prefill_tokens + 1
        request = Request(prompt=[_A] * length, max_tokens=self.route.limits.max_output_len or _DRAWS)
        with suppress(ContextFullError):
            async with aclosing(self.route.run(request, logits=False)) as chunks:
                await anext(chunks, None)

    async def sampling(self) -> bool:
        # Some kinds of speculation sample the first token only.
        first, *rest = await self.tokens(5, sampling=_HOT)
        return rest != await self.tokens(4, prompt=[*_PROMPT, first])

    async def bias(self) -> bool:
        return await self.tokens(3, bias={_B: 2000}) == [_B] * 3

    async def late_penalties(self) -> bool:
        """Whether penalties come after the temperature. Only then does this one outweigh the gap in bias."""
        sampling = replace(_WARM, presence_penalty=300)
        return await self.tokens(2, sampling=sampling, bias={_A: 2000, _B: 1500}) == [_A, _B]

    async def penalties(self) -> bool:
        # `_A` is in the prompt, which only the repetition penalty may count.
        cases = {
            Sampling(presence_penalty=1200): [_A, _B, _A],
            Sampling(frequency_penalty=1200): [_A, _B, _A],
            Sampling(repetition_penalty=4): [_B, _A, _A],
        }
        if self.abilities.sampling:
            cases[replace(_WARM, frequency_penalty=350)] = [_A, _A, _B]
        return [await self.tokens(3, sampling=case, bias={_A: 2000, _B: 1500}) for case in cases] == [*cases.values()]

    async def min_p(self) -> bool:
        # Every other token is about a third as likely.
        sampling = Sampling(temperature=2000, top_k=0, min_p=0.8)
        return await self.tokens(4, sampling=sampling, bias={_B: 2000}) == [_B] * 4

    async def seed(self) -> bool:
        # Eight tokens, about equally likely and too far apart for rounding to reorder them.
        bias = {_A + index: 1000 + 200 * index for index in range(8)}
        first, again, other = [
            await self.tokens(_DRAWS, sampling=replace(_HOT, top_k=8, seed=seed), bias=bias) for seed in (1, 1, 2)
        ]
        return first == again != other

    async def raw_logits(self) -> bool:
        _, greedy = await self.reply(3, logprobs=1)
        unlikely = _B if greedy[0].top[0][0] == _A else _A  # not the best, so its logprob is at most log(1/2)
        _, (forced,) = await self.reply(1, logprobs=0, bias={unlikely: 2000})
        return all(entry.logprob == entry.top[0][1] for entry in greedy) and forced.logprob < -0.5

    async def own_logprobs(self) -> bool:
        trusting = replace(self, abilities=Abilities(own_logprobs=True))
        _, (greedy,) = await trusting.reply(1, logprobs=2)
        _, (hot, *_) = await trusting.reply(3, logprobs=2, sampling=_HOT)
        return len(greedy.top) == len(hot.top) == 2 and abs(greedy.top[0][1] - hot.top[0][1]) < 0.25

    async def grammar(self) -> bool:
        from tokenizers import Tokenizer

        tokens = await self.tokens(4, grammar=Grammar("lark", 'start: "qzxj"'), stop_ids=frozenset({_A, _B}))
        return bool(Tokenizer.from_file(str(self.model / "tokenizer.json")).decode(tokens).strip().startswith("qzxj"))

    async def cache_salt(self) -> bool:
        return bool(await self.tokens(1, cache_salt="check"))


async def _passes(check: Callable[[], Awaitable[bool]]) -> bool:
    try:
        return await check()
    except RequestFailedError as error:
        logger.info("the check of %s failed: %s", check.__name__, error)
        return False


async def probe(route: Route) -> None:
    """Ask for one token, and raise `BackendError` if that keeps failing.

    The vendor reports a broken GPU as it does a bad request, so only a request that is known to be good can tell.
    """
    for attempt in range(1, _PROBE_ATTEMPTS + 1):
        try:
            async with aclosing(route.run(Request(prompt=_PROMPT, max_tokens=1), logits=False)) as chunks:
                async for _ in chunks:
                    pass
            return
        except RequestFailedError as error:
            if attempt == _PROBE_ATTEMPTS:
                raise BackendError(f"even a request for one token fails ({error})") from None


async def check_runtime(route: Route, config: LoadConfig) -> tuple[Limits, Abilities]:
    """The route's limits without the capabilities that fail their checks, and how to make requests of it."""
    trials = _Trials(route, config.model)
    offered = route.limits.capabilities
    for adapter, name in enumerate(["the model", *(f"adapter {name}" for name in config.adapters)]):
        try:
            await trials.tokens(1, adapter=adapter)
        except RequestFailedError as error:
            raise StartupError(f"{name} fails its first request: {error}") from None
    await trials.abort_after_chunked_prompt()

    sampling = await _passes(trials.sampling)
    bias = await _passes(trials.bias)
    logprobs = Capability.LOGPROBS in offered
    abilities = Abilities(
        sampling=sampling,
        bias=bias,
        penalises_after_temperature=sampling and bias and await _passes(trials.late_penalties),
        own_logprobs=logprobs and route.has_own_logprobs and await _passes(trials.own_logprobs),
        raw_logits=logprobs and await _passes(trials.raw_logits),
    )
    trials = replace(trials, abilities=abilities)
    honoured = {
        Capability.LOGIT_BIAS: abilities.bias,
        Capability.PENALTIES: abilities.bias and await _passes(trials.penalties),
        Capability.MIN_P: abilities.bias and abilities.sampling and await _passes(trials.min_p),
        Capability.SEED: abilities.bias and abilities.sampling and await _passes(trials.seed),
        Capability.LOGPROBS: abilities.own_logprobs or abilities.raw_logits,
        Capability.TOP_LOGPROBS: abilities.own_logprobs or abilities.raw_logits,
        Capability.GRAMMAR: Capability.GRAMMAR in offered and await _passes(trials.grammar),
        Capability.CACHE_SALT: await _passes(trials.cache_salt),
    }
    await probe(route)  # a runtime that died on the way would only seem to honour little
    dropped = {capability for capability in offered if not honoured.get(capability, True)}
    if names := sorted(capability.value for capability in dropped) + ([] if abilities.sampling else ["temperature"]):
        logger.warning("this TensorRT-LLM does not honour, and so requests may not use: %s", "; ".join(names))
    return replace(route.limits, capabilities=offered - dropped), abilities
