"""From a conversation to the prompt that the model was trained to see."""

import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...sampling import InvalidParameterError
from .json_reader import JsonError, JsonReader
from .markers import MarkerGuard
from .reasoning import Reasoning, reasoning_after
from .template import MAX_RENDERED, ChatTemplate
from .tokenizer import Prompt, Tokenizer
from .tools.formats import Tool
from .tools.prompting import ToolPrompter
from .turns import plain_turns

_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[dict[str, Any]]  # each with a role, and content as one string
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


class ChatEncoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, *, allow_markers: bool = False) -> None:
        self._template = template
        self._allow_markers = allow_markers
        self._tokenizer = tokenizer
        self._source = "".join(template.sources.values())
        self._guard = MarkerGuard(tokenizer, self._source)
        self._tools = ToolPrompter(template)
        self.call_format = self._tools.format

    def render(self, conversation: Conversation, max_length: int = MAX_RENDERED) -> str:
        """The prompt's text, in which users' markers are still disguised."""
        for name in (*_RESERVED, *self._template.special_tokens):
            if name in conversation.variables:
                raise InvalidParameterError("chat_template_kwargs", f"chat_template_kwargs cannot set {name!r}")
        arguments = JsonReader()
        messages = [self._adapt(message, arguments) for message in conversation.messages]
        # To continue the last message, mark where its text ends, and cut off what the template puts after that.
        ending = secrets.token_hex(8) if conversation.continue_final_message else ""
        messages[-1]["content"] += ending
        template = partial(self._template.render, max_length=min(max_length, MAX_RENDERED))
        try:
            rendered = self._apply(template, conversation, messages)
        except InvalidParameterError:  # the template may be strict about the order of turns
            rendered = self._apply(template, conversation, plain_turns(messages))
        if not rendered:
            raise InvalidParameterError("messages", "the model's chat template makes an empty prompt of these messages")
        if ending and ending not in rendered:
            raise InvalidParameterError("continue_final_message", "the model's chat template drops the final message")
        return rendered.rpartition(ending)[0] if ending else rendered

    def encode(self, rendered: str, limit: int = sys.maxsize) -> Prompt:
        """Tokenize what `render` gave, stopping soon after `limit` tokens."""
        if self._allow_markers:
            return self._tokenizer.prompt(rendered, add_special_tokens=False, limit=limit)
        return self._guard.encode(rendered, limit)

    def reasoning_after(self, prompt: Prompt) -> Reasoning:
        return reasoning_after(prompt.text or "", self._source)

    def _apply(
        self, template: Callable[[dict[str, Any]], str], conversation: Conversation, messages: list[dict[str, Any]]
    ) -> str:
        """Run the template on the messages, with the conversation's tools and variables."""
        variables = {
            **conversation.variables,
            **self._tools.variables(messages, conversation.tools),
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        return template(variables) if self._allow_markers else self._guard.render(template, variables)

    def _adapt(self, message: dict[str, Any], arguments: JsonReader) -> dict[str, Any]:
        adapted = dict(message)
        if message["role"] == "developer" and "developer" not in self._source:
            adapted["role"] = "system"
        if "tool_calls" in message:
            adapted["tool_calls"] = [_with_parsed_arguments(call, arguments) for call in message["tool_calls"]]
        return adapted


def _with_parsed_arguments(call: dict[str, Any], reader: JsonReader) -> dict[str, Any]:
    """A call with its arguments as an object, as templates expect. Any that cannot be decoded stay as text."""
    function = call["function"]
    if not isinstance(function["arguments"], str):
        return call
    try:
        return {**call, "function": {**function, "arguments": reader.read(function["arguments"].encode())}}
    except JsonError:
        return call
