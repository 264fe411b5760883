"""Rewrites a conversation so that the model learns of tools, calls and results, whatever its template can show."""

import hashlib
import json
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

from ....sampling import InvalidParameterError
from ..template import ChatTemplate
from .formats import GLM, HERMES, CallFormat, Tool, format_of

Message = dict[str, Any]

_BRIEFING = """You can call these functions, each described in JSON:
<tools>
{tools}
</tools>

To call one, reply in this form, once for each call:
{example}"""


class ToolPrompter:
    """Learns from trial renderings what a template can show, and writes the rest into the messages as text."""

    def __init__(self, template: ChatTemplate) -> None:
        call = {"id": "a" * 9, "type": "function", "function": {"name": "probe", "arguments": {"key": "seen-call"}}}
        question = {"role": "user", "content": "Hi"}
        exchange: list[Message] = [
            question,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "seen-result"},
        ]
        tools = [Tool("probe", "seen-tool").for_template()]
        self._shows_tools = _shows(template, [question], tools, "seen-tool")
        self._shows_calls = _shows(template, exchange, tools, "seen-call", "seen-result")
        self._shows_system = _shows(template, [{"role": "system", "content": "seen"}, question], None, "seen")
        native = format_of(template.sources.get("tool_use") or template.sources.get("default", ""))
        self._shows_tools &= native is not None  # calls in a format of its own could not be read
        self.format: CallFormat = native if native and self._shows_tools else HERMES

    def variables(self, messages: list[Message], tools: Sequence[Tool]) -> dict[str, Any]:
        """The template's `messages` and `tools`."""
        if self.format.short_ids:
            messages = [_with_short_ids(message) for message in messages]
        if self.format is GLM:
            messages = [turn for message in messages for turn in _as_glm_turns(message)]
        elif not (self._shows_calls and self._shows_tools):
            messages = self._spelled_out(messages)
        listed = [tool.for_template() for tool in tools]
        if listed and not self._shows_tools:
            return {"messages": self._briefed(messages, listed), "tools": None}
        return {"messages": messages, "tools": listed or None}

    def _spelled_out(self, messages: list[Message]) -> list[Message]:
        """The messages with calls written into the assistant's text, and results into a user turn."""
        turns: list[tuple[Message, list[str]]] = []  # each with the lines of its content
        for index, message in enumerate(messages):
            follows_result = index > 0 and messages[index - 1]["role"] == "tool"
            if message["role"] == "tool":
                if not follows_result:
                    turns.append(({"role": "user"}, []))
                turns[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
            elif calls := message.get("tool_calls"):
                written = [
                    self.format.write(call["function"]["name"], _json(call["function"]["arguments"])) for call in calls
                ]
                turns.append(({"role": "assistant"}, list(filter(None, [message["content"], *written]))))
            elif message["role"] == "user" and follows_result:
                turns[-1][1].append(message["content"])  # many templates insist that roles alternate
            else:
                turns.append((message, [message["content"]]))
        return [{**turn, "content": "\n".join(lines)} for turn, lines in turns]

    def _briefed(self, messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
        """The messages with a description of the tools in the system turn, or else in the first other one."""
        briefing = _BRIEFING.format(
            tools="\n".join(_json(tool["function"]) for tool in tools),
            example=self.format.write("function_name", '{"parameter": "value"}'),
        )
        first = messages[0]
        if first["role"] == "developer" or (first["role"] == "system" and self._shows_system):
            return [{**first, "content": f"{first['content']}\n\n{briefing}"}, *messages[1:]]
        if self._shows_system:
            return [{"role": "system", "content": briefing}, *messages]
        system = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
        first, *rest = messages[len(system) :] or [{"role": "user", "content": ""}]
        return [{**first, "content": "\n\n".join([*system, briefing, first["content"]])}, *rest]


def _shows(template: ChatTemplate, messages: list[Message], tools: list[dict[str, Any]] | None, *signs: str) -> bool:
    try:
        rendered = template.render({"messages": messages, "tools": tools, "add_generation_prompt": True})
    except InvalidParameterError:
        return False
    return all(sign in rendered for sign in signs)


def _with_short_ids(message: Message) -> Message:
    def short(id_: str) -> str:
        return id_ if len(id_) == 9 and id_.isalnum() else hashlib.sha256(id_.encode()).hexdigest()[:9]

    if "tool_call_id" in message:
        return {**message, "tool_call_id": short(message["tool_call_id"])}
    if "tool_calls" in message:
        return {**message, "tool_calls": [{**call, "id": short(call["id"])} for call in message["tool_calls"]]}
    return message


def _as_glm_turns(message: Message) -> list[Message]:
    if message["role"] == "tool":
        return [{"role": "observation", "content": message["content"]}]
    calls = [
        {"role": "assistant", "metadata": call["function"]["name"], "content": _json(call["function"]["arguments"])}
        for call in message.get("tool_calls", ())
    ]
    return calls if calls and not message["content"] else [message, *calls]


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
