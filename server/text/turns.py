"""The same conversation in other turns, for templates that refuse or drop some."""

import json
from itertools import groupby, takewhile, zip_longest
from typing import Any

Message = dict[str, Any]

_INSTRUCTING = ("system", "developer")


def one_system_turn(messages: list[Message]) -> list[Message]:
    """The opening instructions as one turn. Later ones become user turns in place, which keeps the cached prefix."""
    opening = list(takewhile(lambda turn: turn["role"] in _INSTRUCTING, messages))
    rest = [{**turn, "role": "user"} if turn["role"] in _INSTRUCTING else turn for turn in messages[len(opening) :]]
    return [{**_merged(opening), "role": "system"}, *rest] if opening else rest


def without_system_turn(messages: list[Message]) -> list[Message]:
    """The messages with a first system turn as the start of the first user turn."""
    if messages[0]["role"] != "system":
        return messages
    joined = 2 if messages[1:] and messages[1]["role"] == "user" else 1
    return [{"role": "user", "content": _merged(messages[:joined])["content"]}, *messages[joined:]]


def text_before_calls(messages: list[Message]) -> list[Message]:
    """The messages with any text beside calls in a turn of its own."""
    turns: list[Message] = []
    for turn in messages:
        if turn["content"] and turn.get("tool_calls"):
            said = {key: value for key, value in turn.items() if key != "tool_calls"}
            turns += [said, {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}]
        else:
            turns.append(turn)
    return turns


def text_in_results(messages: list[Message]) -> list[Message]:
    """The messages with any text beside calls quoted in the turn that follows them."""
    turns = list(messages)
    for at, turn in enumerate(messages[:-1]):
        if turn["content"] and turn.get("tool_calls") and not (following := turns[at + 1]).get("tool_calls"):
            quote = f"[With this call, the assistant said: {turn['content']}]"
            turns[at : at + 2] = {**turn, "content": ""}, {**following, "content": f"{quote}\n\n{following['content']}"}
    return turns


def one_user_turn(messages: list[Message]) -> list[Message]:
    """The whole conversation as a transcript."""
    lines = []
    for turn in messages:
        lines.append(f"{turn['role']}: {turn['content']}")
        lines += [f"call: {json.dumps(call['function'], ensure_ascii=False)}" for call in turn.get("tool_calls", ())]
    return [{"role": "user", "content": "\n\n".join(lines)}]


def plain_turns(messages: list[Message]) -> list[Message]:
    """The messages with no role twice in a row, no user turn straight after a result, and one call a turn.

    An assistant's turn that holds nothing, as when a reply was cut off while it reasoned, is left out.
    """
    turns: list[Message] = []
    spoken = (turn for turn in messages if turn["role"] != "assistant" or turn["content"] or turn.get("tool_calls"))
    for role, group in groupby(spoken, key=lambda message: message["role"]):
        run = list(group)
        if role == "tool":
            turns += run
        elif role == "user" and turns and turns[-1]["role"] == "tool":
            turns[-1] = _merged([turns[-1], *run])
        else:
            turns.append(_merged(run))
    return one_call_a_turn(turns)


def _merged(run: list[Message]) -> Message:
    merged = {**run[0], "content": "\n\n".join(message["content"] for message in run if message["content"])}
    calls = [call for message in run for call in message.get("tool_calls", ())]
    return {**merged, "tool_calls": calls} if calls else merged


def one_call_a_turn(turns: list[Message]) -> list[Message]:
    """Split a turn with several calls, so that each call is followed by its own result."""
    split: list[Message] = []
    for are_results, group in groupby(turns, key=lambda turn: turn["role"] == "tool"):
        run = list(group)
        if are_results and split and len(calls := split[-1].get("tool_calls", ())) > 1:
            calling = [{**split.pop(), "tool_calls": calls[:1]}]
            calling += [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls[1:]]
            places = {call["id"]: place for place, call in enumerate(calls)}
            run.sort(key=lambda result: places.get(result.get("tool_call_id"), len(calls)))
            run = [turn for pair in zip_longest(calling, run) for turn in pair if turn]
        split += run
    return split
