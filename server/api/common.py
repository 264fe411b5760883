"""What OpenAI's two completion routes share."""

from collections.abc import Callable, Iterable, Sequence
from itertools import chain
from typing import Any

from aiohttp import web

from ..service import Admitted, Delta, Model, Usage
from ..service.fields.generation import GenerationBody, StreamOptions
from . import sse, streaming
from .bodies import translate
from .journal import Origin, open_journal
from .replies import LazyArray, long_json_response
from .state import Answer, admit, generate
from .token_details import TokenDetails

ChoiceWriter = Callable[[Delta], Sequence[dict[str, Any]]]  # in a stream, one for each chunk; otherwise just one


def _envelope(model: Model, requested_name: str | None, id_prefix: str, kind: str, origin: Origin) -> dict[str, Any]:
    """The fields that a reply, and each of its chunks, begins with."""
    return {
        "id": f"{id_prefix}-{next(origin.ids('reply'))}",
        "object": kind,
        "created": origin.created,
        "model": requested_name or model.name,
        "system_fingerprint": f"slotserve-{model.backend_name}",
    }


async def answer(
    http: web.Request, model: Model, body: GenerationBody, id_prefix: str, kind: str, write: ChoiceWriter
) -> Answer:
    journal = await open_journal(http, body.stream)
    head = _envelope(model, body.model, id_prefix, kind, journal.origin)
    details = TokenDetails(model.text.tokenizer, body)
    admitting = admit(http, model, journal.applied(await translate(http, body.to_request)))
    if body.stream:
        chunks = _Chunks(body.stream_options or StreamOptions(), head, write, details)
        return await streaming.respond(http, model, admitting, chunks, journal)
    return _whole(http, model, await admitting, head, write, details)


async def _whole(
    http: web.Request,
    model: Model,
    admitted: Admitted,
    head: dict[str, Any],
    write: ChoiceWriter,
    details: TokenDetails,
) -> web.StreamResponse:
    async with generate(model, admitted) as reply:
        wholes = await reply.whole()
    first = next(wholes)
    choices = LazyArray(lambda choice: _written(write, details, choice)[0], chain([first], wholes), at_once=1)
    whole = {**head, "choices": choices, "usage": _usage(reply.usage), **details.for_reply(first)}
    return await long_json_response(http, whole)


class _Chunks(streaming.EventWriter):
    def __init__(
        self, options: StreamOptions, head: dict[str, Any], write: ChoiceWriter, details: TokenDetails
    ) -> None:
        self._options = options
        self._head = head
        self._write = write
        self._details = details

    def events(self, deltas: Sequence[Delta], usage: Usage) -> Iterable[bytes]:
        head = self._head
        if self._options.include_usage:
            head = {**head, "usage": _usage(usage) if self._options.continuous_usage_stats else None}
        chunks = []
        for delta in deltas:
            once = self._details.for_reply(delta)
            for choice in () if delta.is_empty else _written(self._write, self._details, delta):
                chunks.append({**head, "choices": [choice], **once})
                once = {}
        return map(sse.event, chunks)

    def last_events(self, usage: Usage) -> Iterable[bytes]:
        if self._options.include_usage:
            return [sse.event({**self._head, "choices": [], "usage": _usage(usage)}), sse.DONE]
        return [sse.DONE]


def _written(write: ChoiceWriter, details: TokenDetails, delta: Delta) -> Sequence[dict[str, Any]]:
    """What the route writes for a delta, with the additions that both routes share in its last part."""
    choices = write(delta)
    choices[-1].update(details.for_choice(delta))
    if delta.cumulative_logprob is not None and delta.finish_reason is not None:
        choices[-1]["cumulative_logprob"] = delta.cumulative_logprob
    return choices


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
