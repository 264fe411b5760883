"""Brings a reply on any generating route to one form, which leaves out only its ids and how it was cut into events."""

import json
import re

from tests.support.http import CHAT, COMPLETIONS, strict_json

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)

_ID = re.compile(r"\b(chatcmpl-|cmpl-|msg_|resp_|rs_|fc_|ctc_|call_)[0-9a-f]{24,32}\b")
_VARYING = ("created", "created_at", "system_fingerprint")
_GROWING = ("content", "text", "reasoning", "reasoning_content", "arguments", "delta", "thinking", "partial_json")


def events_of(text):
    """The payloads of a stream's events. It must end with a whole one."""
    *events, rest = text.split("\n\n")
    assert not rest, rest
    assert "\n:journal" not in text
    data = [event.partition("data: ")[2] for event in events if not event.startswith(":")]
    return [one if one == "[DONE]" else strict_json(one) for one in data]


async def folded_reply(session, path, body):
    async with session.post(path, json=body) as response:
        text = await response.text()
        assert response.status == 200, text
    return folded(path, events_of(text)) if body.get("stream") else _anonymous(strict_json(text))


def folded(path, events):
    errors = [event for event in events if "error" in event]
    assert not errors, errors
    return _anonymous(_fold_chunks(events) if path in (CHAT, COMPLETIONS) else _fold_named(events))


def _fold_chunks(events):
    *chunks, done = events
    assert done == "[DONE]"
    assert len({(chunk["id"], chunk["created"], chunk["model"]) for chunk in chunks}) == 1
    choices, whole = {}, {}
    for chunk in chunks:
        for choice in chunk.pop("choices"):
            so_far = choices.setdefault(choice["index"], {})
            assert not so_far.get("finish_reason")
            assert "role" not in choice.get("delta", {}) or not so_far
            for call in choice.get("delta", {}).pop("tool_calls", ()):
                _merge(so_far.setdefault(f"call {call['index']}", {}), call)
            _merge(so_far, choice)
        _merge(whole, chunk)
    return {**whole, "choices": [choices[index] for index in sorted(choices)]}


def _fold_named(events):
    assert events[-1]["type"] in ("message_stop", "response.completed", "response.incomplete")
    if "sequence_number" in events[0]:
        assert [event.pop("sequence_number") for event in events] == list(range(len(events)))
    merged = []
    for event in events:
        if event["type"] in ("ping", "response.in_progress"):
            continue
        if event["type"].endswith("delta") and merged and _kind(merged[-1]) == _kind(event):
            _merge(merged[-1], event)
        else:
            merged.append(event)
    if merged[0]["type"] == "message_start":
        del merged[0]["message"]["usage"]["output_tokens"]  # those of the first event
    return merged


def _kind(event):
    return event["type"], event["delta"].get("type") if isinstance(event.get("delta"), dict) else None


def _merge(into, more):
    for key, value in more.items():
        if into.get(key) is None:
            into[key] = value
        elif isinstance(value, dict):
            _merge(into[key], value)
        elif isinstance(value, list) or (key in _GROWING and value is not None):
            into[key] += value
        elif value is not None:
            into[key] = value


def _anonymous(value):
    """Ids become their numbers in order of appearance, so one that changes midway shows."""
    numbers = {}
    text = _ID.sub(lambda match: f"{match[1]}{numbers.setdefault(match[0], len(numbers))}", json.dumps(value))
    return json.loads(text, object_hook=lambda one: {key: one[key] for key in one if key not in _VARYING})
