"""The fields of a request to continue a text."""

from typing import Any, ClassVar

from ....sampling import InvalidParameterError
from ...text.infill import Infill
from ..request import Input, Request
from .generation import GenerationBody
from .types import Prompts, Text


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Prompts
    suffix: Text | None = None
    echo: bool | None = None
    logprobs: int | None = None
    add_special_tokens: bool | None = None

    takes_token_ids: ClassVar[bool] = True

    @property
    def field_names(self) -> dict[str, str]:
        return {"top_logprobs": "logprobs"} | ({"prompt_logprobs": "echo"} if self.prompt_logprobs is None else {})

    def to_request(self) -> Request:
        prompts = prompts_in(self.prompt, "prompt")
        return self.request(
            [self._infill(prompt, self.suffix) for prompt in prompts] if self.suffix else prompts,
            "prompt",
            {"logprobs": self.logprobs, "prompt_logprobs": bool(self.echo) and self.logprobs is not None},
            default_max_tokens=16,
            echo=bool(self.echo),
            add_special_tokens=self.add_special_tokens is not False,
        )

    def _infill(self, prompt: Input, suffix: str) -> Infill:
        if not isinstance(prompt, str) or self.echo or self.truncate_prompt_tokens is not None:
            raise InvalidParameterError("suffix", "suffix cannot go with token ids, echo or truncate_prompt_tokens")
        return Infill(prompt, suffix)


def prompts_in(prompt: str | list[Any], field: str) -> list[Input]:
    kinds = set(map(type, prompt)) if isinstance(prompt, list) else {int}
    if len(kinds) > 1:
        raise InvalidParameterError(field, f"{field} must be a string, token ids, or a list of either, and not a mix")
    return [prompt] if kinds == {int} else list(prompt)
