"""What OpenAI's two completion routes share."""

import secrets
import time
from collections.abc import AsyncGenerator, Callable, Sequence
from itertools import chain
from typing import Any

from aiohttp import web

from ..service import Admitted, Delta, Model, Usage
from ..service.fields.generation import GenerationBody, StreamOptions
from . import sse
from .bodies import translate
from .replies import LazyArray, long_json_response
from .state import Answer, admit, generate
from .token_details import TokenDetails

ChoiceWriter = Callable[[Delta], Sequence[dict[str, Any]]]  # in a stream, one for each chunk; otherwise just one


def envelope(model: Model, requested_name: str | None, id_prefix: str, kind: str) -> dict[str, Any]:
    """The fields that a reply, and each of its chunks, begins with."""
    return {
        "id": f"{id_prefix}-{secrets.token_hex(16)}",
        "object": kind,
        "created": int(time.time()),
        "model": requested_name or model.name,
        "system_fingerprint": f"slotserve-{model.backend_name}",
    }


async def answer(
    http: web.Request, model: Model, body: GenerationBody, head: dict[str, Any], write: ChoiceWriter
) -> Answer:
    details = TokenDetails(model.text.tokenizer, body)
    admitting = admit(http, model, await translate(http, body.to_request))
    if body.stream:
        options = body.stream_options or StreamOptions()
        return await sse.respond(
            http, admitting, lambda admitted: _chunks(model, admitted, options, head, write, details)
        )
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


async def _chunks(
    model: Model,
    admitted: Admitted,
    options: StreamOptions,
    head: dict[str, Any],
    write: ChoiceWriter,
    details: TokenDetails,
) -> AsyncGenerator[bytes, None]:
    chunk = {**head, "usage": None} if options.include_usage else {**head}
    async with generate(model, admitted) as reply:
        async for deltas in reply:
            if options.include_usage and options.continuous_usage_stats:
                chunk["usage"] = _usage(reply.usage)
            events = []
            for delta in deltas:
                once = details.for_reply(delta)
                for choice in () if delta.is_empty else _written(write, details, delta):
                    chunk["choices"] = [choice]
                    events.append(sse.event(chunk | once if once else chunk))
                    once = {}
            yield b"".join(events)
    totals = sse.event({**head, "choices": [], "usage": _usage(reply.usage)}) if options.include_usage else b""
    yield totals + sse.DONE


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
