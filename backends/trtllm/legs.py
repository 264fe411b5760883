"""Plans the vendor's requests, called legs, that make up one of ours. Each goes on from the output so far.

A leg ends early for three reasons:

- The vendor admits a request only once the cache has room for all the tokens that it may give.
- Its `min_tokens` holds back one end id and no stop id. So the legs up to that length bar them all with a bias.
- Where a leg returns logits, the vendor may set aside a row of them for each token that it may give.
"""

from dataclasses import dataclass, replace

from .request import BARRED, SEEDS, Request
from .route import Abilities, Route

_SEED_STRIDE = 0x9E3779B97F4A7C15  # with one seed, every leg would draw the same random numbers


@dataclass(frozen=True)
class LegPlan:
    route: Route
    abilities: Abilities
    request: Request

    @property
    def needs_logits(self) -> bool:
        """Whether logprobs must come from the raw logits. The vendor takes its own after bias and penalties."""
        request = self.request
        edited = bool(request.bias or request.sampling.penalised or request.grammar or request.holds_back_stops)
        return request.logprobs is not None and (edited or not self.abilities.own_logprobs)

    def obstacle(self) -> str | None:
        """What the request asks that the vendor would drop, and that `Limits.capabilities` cannot express."""
        request = self.request
        abilities = self.abilities
        max_top_k = self.route.max_top_k
        if not (request.sampling.greedy or abilities.sampling):
            return "sampling with this model; set temperature to 0"
        if max_top_k is not None and request.sampling.top_k > max_top_k:
            return f"a top_k above {max_top_k} with this sampler; lower it, or set it to 0"
        if request.grammar and (self.needs_logits or request.min_tokens or request.ignore_eos):
            return "structured output together with logprobs, min_tokens or ignore_eos"
        if request.grammar and request.output and not (request.grammar.compiled and abilities.bias):
            return "going on with another worker's structured output on this runtime"
        if self.needs_logits and not abilities.raw_logits:
            return "logprobs together with logit_bias, penalties or min_tokens on this runtime"
        if request.holds_back_stops:
            if not abilities.bias:
                return "min_tokens on this runtime"
            longest = self._longest_prompt
            if request.min_tokens < request.max_tokens and len(request.prompt) + request.min_tokens > longest:
                return f"a prompt and min_tokens that together exceed the engine's input limit of {longest} tokens"
        return None

    def leg(self, number: int, output: list[int]) -> Request:
        """The leg that follows `number` earlier ones, which gave `output`."""
        request = self.request
        length = self._length(len(output))
        bias = request.bias
        if request.holds_back_stops and len(output) < request.min_tokens:
            length = min(length, request.min_tokens - len(output))
            bias = {**bias, **dict.fromkeys(request.stop_ids, BARRED)}
        sampling = replace(request.sampling, seed=(request.sampling.seed + number * _SEED_STRIDE) % SEEDS)
        if self.abilities.penalises_after_temperature:
            sampling = sampling.with_penalties_over_temperature()
        return replace(request, output=list(output), max_tokens=length, bias=bias, sampling=sampling)

    @property
    def _longest_prompt(self) -> int:
        return self.route.limits.max_prompt_len or self.route.limits.max_model_len

    def _length(self, generated: int) -> int:
        request = self.request
        route = self.route
        remaining = request.max_tokens - generated
        if fixed := (self.needs_logits and route.logits_per_leg) or route.limits.max_output_len:
            return min(remaining, fixed)
        if request.grammar and not (request.grammar.compiled and self.abilities.bias):
            return remaining  # `GrammarGuard` needs both
        context = len(request.prompt) + generated
        # Legs grow with the context, so that reading it again costs little even without the prefix cache.
        length = max(route.leg_tokens, context // 2)
        room = self._longest_prompt - context  # the next leg's prompt must fit
        return remaining if remaining <= length or room <= 0 else min(length, room)
