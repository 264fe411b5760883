"""Holds a request against what the loaded model and backend can do."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ...backends import Capability, Limits
from ...sampling import InvalidParameterError, SamplingParams
from ...sampling.params import check_token_ids
from ..engine.beams import MAX_BEAM_TOKENS
from ..text.defaults import GenerationDefaults
from ..text.tokenizer import Prompt
from .request import Request

MAX_LOGPROB_ENTRIES = 2**21  # each takes some 20 bytes until the reply is sent

# For the capabilities whose value is not simply their field.
_SAMPLING_FIELDS = {
    Capability.PENALTIES: ("repetition_penalty", "frequency_penalty", "presence_penalty"),
    Capability.PROMPT_LOGPROBS: ("prompt_logprobs",),
    Capability.SHAPED_LOGPROBS: ("temp_scaled_logprobs", "top_p_normalized_logprobs"),
}


class ContextLengthError(InvalidParameterError):
    """A request needs more tokens than the model takes. Agents that are told so shorten their history."""

    def __init__(self, param: str, message: str, *, needed: int, limit: int) -> None:
        super().__init__(param, message)
        self.needed = needed
        self.limit = limit


def checked_params(request: Request, prompt: Prompt, defaults: GenerationDefaults, limits: Limits) -> SamplingParams:
    """A prompt's sampling parameters: the request's over the model's defaults, checked against the limits."""
    name = request.input_field
    length = len(prompt.tokens)
    if not length:
        raise InvalidParameterError(name, f"{name} must hold at least one token")
    check_token_ids(name, prompt.tokens, limits.vocab_size)
    if request.is_beam_search and request.n * len(request.inputs) * length > MAX_BEAM_TOKENS:
        raise InvalidParameterError(
            "n", f"a beam search takes up to {MAX_BEAM_TOKENS} prompt tokens over all its beams"
        )
    values: dict[str, Any] = {**({} if request.embed else defaults.sampling), **request.sampling}
    values["max_tokens"] = _max_tokens(request, length, defaults, limits)
    params = SamplingParams(**values)
    if request.prompt_logprobs is not None:
        params = replace(params, logprobs=request.logprobs, prompt_logprobs=True)
    params.check_vocabulary(limits.vocab_size)
    if request.has_grammar and params.stop_token_ids - defaults.end_ids:
        raise InvalidParameterError(
            "stop_token_ids", "with a grammar, which decides where to end, stop_token_ids takes only end tokens"
        )
    return params


def check_logprob_count(request: Request, prompts: Sequence[tuple[Prompt, SamplingParams]]) -> None:
    entries = request.n * sum(
        (params.max_tokens + params.prompt_logprobs * len(prompt.tokens)) * (params.logprobs + 1)
        for prompt, params in prompts
        if params.logprobs is not None
    )
    if entries > MAX_LOGPROB_ENTRIES:
        raise InvalidParameterError(
            "logprobs" if request.prompt_logprobs is None else "prompt_logprobs",
            f"choices x scored tokens x (logprobs + 1) is {entries}, and the limit is {MAX_LOGPROB_ENTRIES}; "
            "ask for fewer choices, tokens or logprobs",
        )


def check_capabilities(request: Request, params: SamplingParams, limits: Limits, backend: str) -> None:
    """Refuse a request that needs something that the backend lacks, naming the field that asks for it."""
    needs = {
        Capability.GRAMMAR: request.has_grammar,
        Capability.CACHE_SALT: request.cache_salt,
        Capability.BEAM_SEARCH: request.is_beam_search,
    }
    needed = Capability.needed_by(params) | {capability for capability, is_needed in needs.items() if is_needed}
    if lacking := needed - limits.capabilities:
        capability = min(lacking, key=lambda one: one.name)
        if Capability.PROMPT_LOGPROBS in lacking and request.prompt_logprobs is not None:
            raise unsupported("prompt_logprobs", "prompt_logprobs", backend)
        raise unsupported(_field_that_needs(capability, request, params), capability.value, backend)


def unsupported(field: str, what: str, backend: str) -> InvalidParameterError:
    return InvalidParameterError(field, f"the {backend} backend does not support {what}")


def too_long(request: Request, length: int, limits: Limits, *, is_partial: bool = False) -> ContextLengthError:
    return ContextLengthError(
        request.input_field,
        f"the prompt has {'at least ' if is_partial else ''}{length} tokens, "
        f"and this model's maximum context length is {limits.max_model_len} "
        f"tokens{'; set truncate_prompt_tokens to -1 to cut it' if request.embed else ', output included'}",
        needed=length,
        limit=limits.max_model_len - (not request.embed),  # a reply takes one at the least
    )


def _field_that_needs(capability: Capability, request: Request, params: SamplingParams) -> str:
    if capability is Capability.GRAMMAR:
        return request.grammar_field
    if capability not in _SAMPLING_FIELDS:
        return str(capability.value)
    plain = SamplingParams()
    used = [name for name in _SAMPLING_FIELDS[capability] if getattr(params, name) != getattr(plain, name)]
    # Blame a field that the caller set, before one that comes from the model's defaults.
    return next((name for name in used if name in request.sampling), used[0])


def _max_tokens(request: Request, length: int, defaults: GenerationDefaults, limits: Limits) -> int:
    """The request's `max_tokens` if it fits, or else a default that does, for a prompt of `length` tokens."""
    asked: int | None = request.sampling.get("max_tokens")
    room = limits.max_model_len - length
    if room < (0 if asked == 0 else 1):
        raise too_long(request, length, limits)
    if limits.max_prompt_len is not None and length > limits.max_prompt_len:
        message = f"the prompt has {length} tokens, and the backend takes {limits.max_prompt_len}"
        raise ContextLengthError(request.input_field, message, needed=length, limit=limits.max_prompt_len)
    if asked is None:
        default = request.default_max_tokens or defaults.max_tokens or room
        if (logprobs := request.logprobs) is not None:
            scored = MAX_LOGPROB_ENTRIES // (request.n * len(request.inputs) * max(logprobs + 1, 1))
            default = min(default, max(scored - length * (request.prompt_logprobs is not None), 1))
        default = max(default, request.sampling.get("min_tokens", 0))
        return int(min(default, room, limits.max_output_len or room))
    if request.clamps_max_tokens:
        return min(asked, room, limits.max_output_len or room)
    if asked > room:
        raise ContextLengthError(
            "max_tokens",
            f"this model's maximum context length is {limits.max_model_len} tokens; the prompt has {length}, "
            f"which leaves {room}, and max_tokens is {asked}",
            needed=length + asked,
            limit=limits.max_model_len,
        )
    if limits.max_output_len is not None and asked > limits.max_output_len:
        raise InvalidParameterError(
            "max_tokens", f"max_tokens is {asked}, and the backend gives {limits.max_output_len}"
        )
    return asked
