"""What OpenAI's two completion routes share."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, ClassVar

import msgspec
from aiohttp import web

from ...sampling import InvalidParameterError
from ..service import Admitted, Delta, Request, Service, Usage
from ..service.request import Input
from ..text.grammars import OutputFormat
from . import sse
from .bodies import translate
from .field_types import Choices, GrammarText, LogitBias, Name, Object, Pattern, Stop, StopIds, Stops
from .formats import ResponseFormat, StructuredOutputs, only_one
from .replies import LazyArray, long_json_response
from .state import Answer, admit, generate

_PASSED_TO_SAMPLER = (
    "max_tokens",
    "min_tokens",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "frequency_penalty",
    "presence_penalty",
    "ignore_eos",
    "seed",
    "temp_scaled_logprobs",
    "top_p_normalized_logprobs",
)

ChoiceWriter = Callable[[Delta], dict[str, Any]]


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(msgspec.Struct, kw_only=True):
    """Every optional field takes null, which means the same as leaving it out."""

    model: Name | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    n: int | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: LogitBias | None = None
    seed: int | None = None
    stop: Stop | Stops | None = None
    stop_token_ids: StopIds | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    temp_scaled_logprobs: bool | None = None
    top_p_normalized_logprobs: bool | None = None
    use_beam_search: bool | None = None
    length_penalty: float | None = None
    priority: int | None = None
    user: Name | None = None
    cache_salt: Name | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Object | GrammarText | None = None
    guided_regex: Pattern | None = None
    guided_choice: Choices | None = None

    # Known from other servers and not offered here. Each is refused unless it is null, empty or as listed.
    not_offered: ClassVar[dict[str, tuple[Any, ...]]] = {
        "allowed_token_ids": (),
        "bad_words": (),
        "best_of": (1,),
        "guided_grammar": (),
        "guided_whitespace_pattern": (False,),
        "logits_processors": (False,),
        "prompt_logprobs": (),
        "return_token_ids": (False,),
        "return_tokens_as_token_ids": (False,),
        "structural_tag": (False,),
        "truncate_prompt_tokens": (),
    }

    def to_request(self) -> Request:
        raise NotImplementedError

    def request(self, inputs: Sequence[Input], input_field: str, sampling: dict[str, Any], **options: Any) -> Request:
        given = {name: getattr(self, name) for name in _PASSED_TO_SAMPLER}
        given |= {"logit_bias": self._biases(), "stop_token_ids": frozenset(self.stop_token_ids or ()), **sampling}
        length_penalty = 1.0 if self.length_penalty is None else self.length_penalty
        if length_penalty != 1 and not self.use_beam_search:
            raise InvalidParameterError("length_penalty", "length_penalty needs use_beam_search")
        return Request(
            model=self.model,
            length_penalty=length_penalty if self.use_beam_search else None,
            inputs=inputs,
            input_field=input_field,
            sampling={name: value for name, value in given.items() if value is not None},
            n=1 if self.n is None else self.n,
            stops=[self.stop] if isinstance(self.stop, str) and self.stop else self.stop or (),
            include_stop=bool(self.include_stop_str_in_output),
            skip_special_tokens=self.skip_special_tokens is not False,
            priority=self.priority or 0,
            caller=self.user or "",
            cache_salt=self.cache_salt or "",
            output_format=self._output_format(),
            **options,
        )

    def _output_format(self) -> OutputFormat | None:
        asked = self.response_format.to_format("response_format") if self.response_format else None
        return only_one(
            [
                *([asked] if asked else []),
                *(self.structured_outputs or StructuredOutputs()).to_formats("structured_outputs"),
                *StructuredOutputs(json=self.guided_json).to_formats("guided_json"),
                *StructuredOutputs(regex=self.guided_regex).to_formats("guided_regex"),
                *StructuredOutputs(choice=self.guided_choice).to_formats("guided_choice"),
            ]
        )

    def _biases(self) -> dict[int, float]:
        try:
            return {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise InvalidParameterError("logit_bias", "logit_bias keys must be token ids") from None


def envelope(service: Service, model: str | None, id_prefix: str, kind: str) -> dict[str, Any]:
    return {
        "id": f"{id_prefix}-{secrets.token_hex(16)}",
        "object": kind,
        "created": int(time.time()),
        "model": model or service.model_name,
        "system_fingerprint": f"slotserve-{service.backend_name}",
    }


async def answer(
    http: web.Request, service: Service, body: GenerationBody, head: dict[str, Any], write: ChoiceWriter
) -> Answer:
    admitted = await admit(http, service, await translate(http, body.to_request))
    if body.stream:
        return sse.respond(http, _chunks(service, admitted, body.stream_options or StreamOptions(), head, write))
    return _whole(http, service, admitted, head, write)


async def _whole(
    http: web.Request, service: Service, admitted: Admitted, head: dict[str, Any], write: ChoiceWriter
) -> web.StreamResponse:
    async with generate(service, admitted) as reply:
        choices = LazyArray(lambda choice: _with_score(write(choice), choice), await reply.whole(), at_once=1)
    return await long_json_response(http, {**head, "choices": choices, "usage": _usage(reply.usage)})


async def _chunks(
    service: Service, admitted: Admitted, options: StreamOptions, head: dict[str, Any], write: ChoiceWriter
) -> AsyncGenerator[bytes, None]:
    chunk = {**head, "usage": None} if options.include_usage else {**head}
    async with generate(service, admitted) as reply:
        async for deltas in reply:
            if options.include_usage and options.continuous_usage_stats:
                chunk["usage"] = _usage(reply.usage)
            events = []
            for delta in deltas:
                if (delta.text if delta.parsed is None else delta.parsed) or delta.scored or delta.finish_reason:
                    chunk["choices"] = [_with_score(write(delta), delta)]
                    events.append(sse.event(chunk))
            yield b"".join(events)
    totals = sse.event({**head, "choices": [], "usage": _usage(reply.usage)}) if options.include_usage else b""
    yield totals + sse.DONE


def _with_score(choice: dict[str, Any], delta: Delta) -> dict[str, Any]:
    return choice if delta.cumulative_logprob is None else {**choice, "cumulative_logprob": delta.cumulative_logprob}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }


def token_label(data: bytes) -> str:
    """OpenAI's spelling for a token that is only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
