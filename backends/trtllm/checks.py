"""Finds out at load which parameters the runtime honours, since it drops the others without a word.

Which ones depends on the release, the sampler and speculation. Each check uses biases that dwarf any model's logits,
so the right answer is known without knowing the model.
"""

import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...sampling import Grammar, TokenLogprobs
from ..errors import StartupError
from ..interface import Capability, Limits, LoadConfig
from .generation import Abilities, generate
from .request import Request, Sampling
from .route import RequestFailedError, Route

logger = logging.getLogger(__name__)

_A, _B = 10, 11
_PROMPT = [_A, 20, 21]
_DRAWS = 10
_HOT = Sampling(temperature=1e4, top_k=0)


@dataclass(frozen=True)
class _Trials:
    route: Route
    model: Path

    async def reply(self, count: int, *, own: bool = False, **values: Any) -> tuple[list[int], list[TokenLogprobs]]:
        request = Request(**{"prompt": _PROMPT, "max_tokens": count, **values})
        chunks = [chunk async for chunk in generate(self.route, Abilities(own_logprobs=own), request)]
        if not chunks:
            raise RequestFailedError("TensorRT-LLM gave no tokens")
        return [token for chunk in chunks for token in chunk.tokens], [e for chunk in chunks for e in chunk.logprobs]

    async def tokens(self, count: int, **values: Any) -> list[int]:
        return (await self.reply(count, **values))[0]

    async def sampling(self) -> bool:
        # Some kinds of speculation sample the first token only.
        first, *rest = await self.tokens(5, sampling=_HOT)
        return rest != await self.tokens(4, prompt=[*_PROMPT, first])

    async def bias(self) -> bool:
        return await self.tokens(3, bias={_B: 2000}) == [_B] * 3

    async def penalties(self) -> bool:
        """`_A` is in the prompt, which only the repetition penalty may count."""
        cases = {
            Sampling(presence_penalty=1200): [_A, _B, _A],
            Sampling(frequency_penalty=1200): [_A, _B, _A],
            Sampling(repetition_penalty=4): [_B, _A, _A],
        }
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
        _, (greedy,) = await self.reply(1, own=True, logprobs=2)
        _, (hot, *_) = await self.reply(3, own=True, logprobs=2, sampling=_HOT)
        return len(greedy.top) == len(hot.top) == 2 and abs(greedy.top[0][1] - hot.top[0][1]) < 0.25

    async def grammar(self) -> bool:
        from tokenizers import Tokenizer

        tokens = await self.tokens(4, grammar=Grammar("lark", 'start: "qzxj"'))
        return bool(Tokenizer.from_file(str(self.model / "tokenizer.json")).decode(tokens).strip().startswith("qzxj"))

    async def cache_salt(self) -> bool:
        return bool(await self.tokens(1, cache_salt="check"))


async def _passes(check: Callable[[], Awaitable[bool]]) -> bool:
    try:
        return await check()
    except RequestFailedError as error:
        logger.info("the check of %s failed: %s", check.__name__, error)
        return False


async def check_runtime(route: Route, config: LoadConfig) -> tuple[Limits, Abilities]:
    trials, offered = _Trials(route, config.model), route.limits.capabilities
    for adapter, name in enumerate(["the model", *(f"adapter {name}" for name in config.adapters)]):
        try:
            await trials.tokens(1, adapter=adapter)
        except RequestFailedError as error:
            raise StartupError(f"{name} fails its first request: {error}") from None

    logprobs = Capability.LOGPROBS in offered
    abilities = Abilities(
        sampling=await _passes(trials.sampling),
        bias=await _passes(trials.bias),
        own_logprobs=logprobs and route.has_own_logprobs and await _passes(trials.own_logprobs),
        raw_logits=logprobs and await _passes(trials.raw_logits),
    )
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
    dropped = {capability for capability in offered if not honoured.get(capability, True)}
    if names := sorted(capability.value for capability in dropped) + ([] if abilities.sampling else ["temperature"]):
        logger.warning("this TensorRT-LLM does not honour, and so requests may not use: %s", "; ".join(names))
    return replace(route.limits, capabilities=offered - dropped), abilities
