"""POST /v1/completions"""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar

from aiohttp import web

from ...sampling import InvalidParameterError
from ..service import Delta, Request, ScoredToken
from ..service.request import Input
from ..text.tokenizer import Tokenizer
from .bodies import read_body
from .common import GenerationBody, answer, envelope, token_label
from .field_types import Prompts
from .replies import LazyArray
from .state import Answer, service_for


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


async def completions(http: web.Request) -> Answer:
    """Continue a text, or several."""
    body = await read_body(http, CompletionBody)
    service = service_for(http, body.model)
    write = partial(_choice, service.text.tokenizer, body.logprobs is not None)
    return await answer(http, service, body, envelope(service, body.model, "cmpl", "text_completion"), write)


def prompts_in(prompt: str | list[Any], field: str) -> list[Input]:
    kinds = set(map(type, prompt)) if isinstance(prompt, list) else {int}
    if len(kinds) > 1:
        raise InvalidParameterError(field, f"{field} must be a string, token ids, or a list of either, and not a mix")
    return [prompt] if kinds == {int} else list(prompt)


def _choice(tokenizer: Tokenizer, with_logprobs: bool, delta: Delta) -> dict[str, Any]:
    logprobs = _logprobs(tokenizer, delta.scored) if with_logprobs else None
    return {"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}


def _logprobs(tokenizer: Tokenizer, scored: Iterable[ScoredToken]) -> dict[str, Any]:
    def alternatives(token: ScoredToken) -> dict[str, float] | None:
        if token.logprobs is None:
            return None
        by_label: dict[str, float] = {}
        for id_, logprob in (*token.logprobs.top, (token.id, token.logprobs.logprob)):
            by_label.setdefault(token_label(tokenizer.bytes_of(id_)), logprob)
        return by_label

    return {
        # A marker adds nothing to the text, and goes by its own name.
        "tokens": LazyArray(lambda token: token.text or tokenizer.markers.get(token.id, ""), scored),
        "token_logprobs": LazyArray(lambda token: token.logprobs.logprob if token.logprobs else None, scored),
        "top_logprobs": LazyArray(alternatives, scored),
        "text_offset": LazyArray(lambda token: token.offset, scored),
    }
