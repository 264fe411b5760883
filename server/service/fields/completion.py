"""The fields of a request to continue a text."""

from typing import Any, ClassVar

from ....sampling import InvalidParameterError
from ..request import Input, Request
from .generation import GenerationBody
from .types import Prompts


class CompletionBody(GenerationBody, kw_only=True):
    prompt: Prompts
    echo: bool | None = None
    logprobs: int | None = None
    add_special_tokens: bool | None = None

    not_offered: ClassVar[dict[str, tuple[Any, ...]]] = {**GenerationBody.not_offered, "suffix": ()}
    field_names: ClassVar[dict[str, str]] = {"prompt_logprobs": "echo", "top_logprobs": "logprobs"}
    takes_token_ids: ClassVar[bool] = True

    def to_request(self) -> Request:
        return self.request(
            prompts_in(self.prompt, "prompt"),
            "prompt",
            {"logprobs": self.logprobs, "prompt_logprobs": bool(self.echo) and self.logprobs is not None},
            default_max_tokens=16,
            echo=bool(self.echo),
            add_special_tokens=self.add_special_tokens is not False,
        )


def prompts_in(prompt: str | list[Any], field: str) -> list[Input]:
    kinds = set(map(type, prompt)) if isinstance(prompt, list) else {int}
    if len(kinds) > 1:
        raise InvalidParameterError(field, f"{field} must be a string, token ids, or a list of either, and not a mix")
    return [prompt] if kinds == {int} else list(prompt)
