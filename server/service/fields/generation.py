"""The fields that a completion and a chat request share."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal

import msgspec

from ....sampling import InvalidParameterError
from ....sampling.params import MAX_LOGPROBS
from ...text.grammars import OutputFormat
from ..request import Input, Request
from .formats import ResponseFormat, StructuredOutputs, only_one
from .types import AllowedIds, BadWords, Choices, GrammarText, LogitBias, Name, Object, Pattern, Stop, StopIds, Stops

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
    allowed_token_ids: AllowedIds | None = None
    bad_words: BadWords | None = None
    thinking_token_budget: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    prompt_logprobs: Annotated[int, msgspec.Meta(ge=0, le=MAX_LOGPROBS)] | None = None
    return_token_ids: bool | None = None
    truncate_prompt_tokens: Annotated[int, msgspec.Meta(ge=-1)] | None = None
    truncation_side: Literal["left", "right"] | None = None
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
    guided_grammar: GrammarText | None = None
    grammar: GrammarText | None = None  # llama.cpp's, as is the next
    json_schema: Object | GrammarText | None = None

    # Known from other servers and not offered here. Each is refused unless it is null, empty or as listed.
    not_offered: ClassVar[dict[str, tuple[Any, ...]]] = {
        "best_of": (1,),
        "guided_whitespace_pattern": (False,),
        "logits_processors": (False,),
        "return_tokens_as_token_ids": (False,),
        "structural_tag": (False,),
    }

    def to_request(self) -> Request:
        raise NotImplementedError

    def request(self, inputs: Sequence[Input], input_field: str, sampling: dict[str, Any], **options: Any) -> Request:
        """Make a `Request` of the shared fields, and of what a subclass adds."""
        given = {name: getattr(self, name) for name in _PASSED_TO_SAMPLER}
        given |= {"logit_bias": self._biases(), "stop_token_ids": frozenset(self.stop_token_ids or ()), **sampling}
        length_penalty = 1.0 if self.length_penalty is None else self.length_penalty
        if length_penalty != 1 and not self.use_beam_search:
            raise InvalidParameterError("length_penalty", "length_penalty needs use_beam_search")
        if self.prompt_logprobs is not None and self.stream:
            raise InvalidParameterError("prompt_logprobs", "prompt_logprobs cannot go with stream")
        if self.truncate_prompt_tokens == 0:
            raise InvalidParameterError("truncate_prompt_tokens", "truncate_prompt_tokens must be -1, or 1 or more")
        if not all(word.strip() for word in self.bad_words or ()):
            raise InvalidParameterError("bad_words", "bad_words must not hold an empty or blank word")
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
            allowed_token_ids=self.allowed_token_ids or (),
            bad_words=self.bad_words or (),
            thinking_budget=None if self.thinking_token_budget == -1 else self.thinking_token_budget,
            prompt_logprobs=self.prompt_logprobs,
            return_token_ids=bool(self.return_token_ids),
            truncate=self.truncate_prompt_tokens,
            keeps_end=self.truncation_side != "right",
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
                *StructuredOutputs(grammar=self.guided_grammar or None).to_formats("guided_grammar"),
                *StructuredOutputs(grammar=self.grammar or None).to_formats("grammar"),
                *StructuredOutputs(json=None if self.json_schema == "" else self.json_schema).to_formats(
                    "json_schema", is_strict=False
                ),
            ]
        )

    def _biases(self) -> dict[int, float]:
        try:
            return {int(token): bias for token, bias in (self.logit_bias or {}).items()}
        except ValueError:
            raise InvalidParameterError("logit_bias", "logit_bias keys must be token ids") from None
