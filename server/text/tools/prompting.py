"""Rewrites a conversation so that the model learns of tools, calls and results, whatever its template can show."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from ....sampling import InvalidParameterError
from ..template import ChatTemplate
from ..turns import one_call_a_turn, text_before_calls
from .formats import GEMMA, GLM, HARMONY, HERMES, CallFormat, Tool
from .syntax import Own, as_json

Message = dict[str, Any]

_BRIEFING = """You can call these functions, each described in JSON:
<tools>
{tools}
</tools>

To call one, reply in this form, once for each call:
{example}"""
_HELPFUL = "You are a helpful assistant with some tools."
_QUESTION = {"role": "user", "content": "Hi"}
_TOOLS = [Tool("probe", "seen-tool").for_template()]


class ToolPrompter:
    """Learns from trial renderings what a template can show, and writes the rest into the messages as text.

    A template's format counts only if it also lists the tools, or the model `is_certain` to know the format.
    """

    def __init__(self, template: ChatTemplate, native: CallFormat | None, *, is_certain: bool) -> None:
        system = {"role": "system", "content": "seen-system"}
        rendered = _rendered(template, _exchange("a"), _TOOLS)
        # Calls in a format that is not known could not be read.
        self._shows_tools = native is not None and "seen-tool" in _rendered(template, [_QUESTION], _TOOLS)
        self._shows_system = "seen-system" in _rendered(template, [system, _QUESTION], None)
        in_system = _rendered(template, [{**system, "tools": "seen-tool"}, _QUESTION], None)
        self._tools_in_system = native is not None and not self._shows_tools and "seen-tool" in in_system
        if not (self._shows_tools or self._tools_in_system or (is_certain and native not in (HERMES, None))):
            native = None
        self.is_native = native is not None
        self.format = native or HERMES
        self._shows_results = self.is_native and "seen-result-a" in rendered
        self._shows_calls = self._shows_results and "seen-call-a" in rendered
        self._shows_one_call = self._shows_calls and "seen-call-b" not in _rendered(template, _exchange("ab"), _TOOLS)
        if self.is_native and not self._shows_calls:
            result = _rendered(template, [_QUESTION, {"role": "assistant", "content": "-"}, _exchange("a")[-1]], None)
            self._shows_results = self.format is not HERMES and "seen-result-a" in result

    def offers(self, tools: Sequence[Tool]) -> Iterator[tuple[Sequence[Tool], bool]]:
        """The tools to give the template, and whether to describe them as text. Each is for when the last fails."""
        yield tools, False
        if tools and (self._shows_tools or self._tools_in_system):
            if (filled := list(map(_with_properties, tools))) != list(tools):
                yield filled, False
            yield tools, True

    def variables(self, messages: list[Message], tools: Sequence[Tool], own: Own, *, as_text: bool) -> dict[str, Any]:
        """The template's `messages` and `tools`. Markup that is written here passes through `own`."""
        if self.format.ids != "any":
            messages = _with_ids(messages, is_short=self.format.ids == "short")
        messages = [turn for message in messages for turn in self._as_turns(message)]
        if self._shows_one_call:
            messages = one_call_a_turn(messages)
        if not self._shows_calls and self.format is not GLM:
            messages = self._spelled_out(messages, own)
        listed = [tool.for_template() for tool in tools]
        if listed and self._tools_in_system and not as_text:
            has_system = messages[0]["role"] == "system"
            system = messages[0] if has_system else {"role": "system", "content": _HELPFUL}
            system = {**system, "tools": as_json([tool["function"] for tool in listed])}
            return {"messages": [system, *messages[has_system:]], "tools": None}
        if listed and (as_text or not self._shows_tools):
            return {"messages": self._briefed(messages, listed, own), "tools": None}
        return {"messages": messages, "tools": listed or None}

    def _as_turns(self, message: Message) -> list[Message]:
        """A message as the family's templates need it."""
        if self.format is GLM:
            return _as_glm_turns(message)
        if not (calls := message.get("tool_calls")):
            return [message]
        message = {**message, "tool_calls": [_with_object(call) for call in calls]}
        if self.format is HARMONY and "thinking" in message:  # it refuses a call with both, and writes them alike
            return [{**message, "content": "", "thinking": f"{message['thinking']}\n{message['content']}".strip()}]
        if self.format is GEMMA:  # it would put the text after the results, and end the turn
            return text_before_calls([message])
        return [message]

    def _spelled_out(self, messages: list[Message], own: Own) -> list[Message]:
        """The messages with calls written into the assistant's text, and results into a user turn if need be."""
        turns: list[tuple[Message, list[str]]] = []  # each with the lines of its content
        for index, message in enumerate(messages):
            follows_result = index > 0 and messages[index - 1]["role"] == "tool" and not self._shows_results
            if message["role"] == "tool" and self._tools_in_system:  # there the role's marker opens the list of tools
                turns.append(({"role": "tool_response"}, [message["content"]]))
            elif message["role"] == "tool" and not self._shows_results:
                if not follows_result:
                    turns.append(({"role": "user"}, []))
                turns[-1][1].append(f"<tool_response>\n{message['content']}\n</tool_response>")
            elif calls := message.get("tool_calls"):
                written = self.format.write(
                    [(call["function"]["name"], call["function"]["arguments"]) for call in calls], own
                )
                turns.append(({"role": "assistant"}, list(filter(None, [message["content"], written]))))
            elif message["role"] == "user" and follows_result:
                turns[-1][1].append(message["content"])  # many templates insist that roles alternate
            else:
                turns.append((message, [message["content"]]))
        return [{**turn, "content": "\n".join(lines)} for turn, lines in turns]

    def _briefed(self, messages: list[Message], tools: list[dict[str, Any]], own: Own) -> list[Message]:
        """The messages with a description of the tools in the system turn, or else in the first other one."""
        briefing = _BRIEFING.format(
            tools="\n".join(as_json(tool["function"]) for tool in tools),
            example=self.format.write([("function_name", {"parameter": "value"})], own),
        )
        first = messages[0]
        if first["role"] == "developer" or (first["role"] == "system" and self._shows_system):
            return [{**first, "content": f"{first['content']}\n\n{briefing}"}, *messages[1:]]
        if self._shows_system:
            return [{"role": "system", "content": briefing}, *messages]
        system = [message["content"] for message in takewhile(lambda message: message["role"] == "system", messages)]
        first, *rest = messages[len(system) :] or [{"role": "user", "content": ""}]
        return [{**first, "content": "\n\n".join([*system, briefing, first["content"]])}, *rest]


def sample_of(template: ChatTemplate) -> str:
    """A template's source and a sample of what it writes, since some put their markup together from parts."""
    source = "".join(template.sources.get(name, "") for name in ("tool_use", "default"))
    return source + _rendered(template, _exchange("a", "Text"), _TOOLS)


def _exchange(ids: str, text: str = "") -> list[Message]:
    """A question, a call for each letter, and their results."""
    functions = {id_: {"name": "probe", "arguments": {"key": f"seen-call-{id_}"}} for id_ in ids}
    calls = [{"id": id_ * 9, "type": "function", "function": function} for id_, function in functions.items()]
    results = [{"role": "tool", "tool_call_id": id_ * 9, "content": f"seen-result-{id_}"} for id_ in ids]
    return [_QUESTION, {"role": "assistant", "content": text, "tool_calls": calls}, *results]


def _rendered(template: ChatTemplate, messages: list[Message], tools: list[dict[str, Any]] | None) -> str:
    try:
        return template.render({"messages": messages, "tools": tools, "add_generation_prompt": True})
    except InvalidParameterError:
        return ""


def _with_properties(tool: Tool) -> Tool:
    """A tool whose schema has the members that some templates look into without asking."""
    if not tool.parameters or "properties" in tool.parameters:
        return tool
    return replace(tool, parameters={"type": "object", **tool.parameters, "properties": {}})


def _with_object(call: Message) -> Message:
    """A call whose arguments are an object, which most templates insist on, even if the reply was cut off in them."""
    arguments = call["function"]["arguments"]
    if isinstance(arguments, dict):
        return call
    return {
        **call,
        "function": {**call["function"], "arguments": {"unparsed_arguments": arguments} if arguments else {}},
    }


def _with_ids(messages: list[Message], *, is_short: bool) -> list[Message]:
    """The messages with the ids that the template needs: short ones, or each call's name and number."""
    numbered: dict[str, str] = {}
    numbers = count()

    def short(id_: str) -> str:
        return id_ if len(id_) == 9 and id_.isalnum() else hashlib.sha256(id_.encode()).hexdigest()[:9]

    def of_call(call: Message) -> Message:
        numbered[call["id"]] = f"functions.{call['function']['name']}:{next(numbers)}"
        return {**call, "id": short(call["id"]) if is_short else numbered[call["id"]]}

    def of_message(message: Message) -> Message:
        if (id_ := message.get("tool_call_id")) is not None:
            return {**message, "tool_call_id": short(id_) if is_short else numbered.get(id_, id_)}
        return (
            {**message, "tool_calls": list(map(of_call, message["tool_calls"]))} if "tool_calls" in message else message
        )

    return list(map(of_message, messages))


def _as_glm_turns(message: Message) -> list[Message]:
    if message["role"] == "tool":
        return [{"role": "observation", "content": message["content"]}]
    calls = [
        {"role": "assistant", "metadata": call["function"]["name"], "content": as_json(call["function"]["arguments"])}
        for call in message.get("tool_calls", ())
    ]
    return calls if calls and not message["content"] else [message, *calls]
