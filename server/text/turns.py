"""The same conversation in the plainest turns, for templates that are strict about their order."""

from itertools import groupby, zip_longest
from typing import Any

Message = dict[str, Any]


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
