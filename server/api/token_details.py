"""vLLM's additions to a reply: `token_ids`, `prompt_token_ids` and `prompt_logprobs`."""

from itertools import chain
from typing import Any

from ...sampling import TokenLogprobs
from ..service import Delta
from ..service.fields.completion import CompletionBody
from ..service.fields.generation import GenerationBody
from ..text.tokenizer import Tokenizer
from .replies import LazyArray, lazy_ids


class TokenDetails:
    """A completion has its prompt's details in each choice. A chat has only one prompt, and has them in the reply."""

    def __init__(self, tokenizer: Tokenizer, body: GenerationBody) -> None:
        self._tokenizer = tokenizer
        self._alternatives = body.prompt_logprobs
        self._is_in_choice = isinstance(body, CompletionBody)
        self._ids = list if body.stream else lazy_ids  # an event is encoded at once

    def for_reply(self, delta: Delta) -> dict[str, Any]:
        return {} if self._is_in_choice or delta.index else self._of_prompt(delta)

    def for_choice(self, delta: Delta) -> dict[str, Any]:
        of_prompt = self._of_prompt(delta) if self._is_in_choice else {}
        return of_prompt if delta.token_ids is None else {**of_prompt, "token_ids": self._ids(delta.token_ids)}

    def _of_prompt(self, delta: Delta) -> dict[str, Any]:
        details: dict[str, Any] = {}
        if delta.prompt_token_ids is not None:
            details["prompt_token_ids"] = self._ids(delta.prompt_token_ids)
        if (scored := delta.prompt_logprobs) is not None:
            pairs = zip(scored.tokens, chain([None], scored.logprobs), strict=True)
            details["prompt_logprobs"] = LazyArray(lambda pair: self._entry(*pair), pairs)
        return details

    def _entry(self, token: int, scores: TokenLogprobs | None) -> dict[int, Any] | None:
        """The prompt's token, and then the best ones. Only those have a known rank."""
        if scores is None:
            return None
        ranks = {id_: rank for rank, (id_, _) in enumerate(scores.top, 1)}
        return {
            id_: {
                "logprob": logprob,
                "rank": ranks.get(id_),
                "decoded_token": self._tokenizer.bytes_of(id_).decode(errors="replace"),
            }
            for id_, logprob in ((token, scores.logprob), *scores.top[: self._alternatives])
        }
