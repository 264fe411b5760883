"""POST /v1/completions"""

from collections.abc import Iterable
from functools import partial
from typing import Any

from aiohttp import web

from ..service import Delta, ScoredToken
from ..service.fields.completion import CompletionBody
from ..text.tokenizer import Tokenizer
from .bodies import read_body
from .common import answer, token_label
from .replies import LazyArray
from .state import Answer, model_for


async def completions(http: web.Request) -> Answer:
    """Continue a text, or several."""
    body = await read_body(http, CompletionBody)
    model = model_for(http, body.model)
    write = partial(_choice, model.text.tokenizer, body.logprobs is not None)
    return await answer(http, model, body, "cmpl", "text_completion", write)


def _choice(tokenizer: Tokenizer, with_logprobs: bool, delta: Delta) -> list[dict[str, Any]]:
    logprobs = _logprobs(tokenizer, delta.scored) if with_logprobs else None
    return [{"index": delta.index, "text": delta.text, "logprobs": logprobs, "finish_reason": delta.finish_reason}]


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
