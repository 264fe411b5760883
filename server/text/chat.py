"""From a conversation to the prompt that the model was trained to see."""

import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...sampling import InvalidParameterError
from .fitting import TRANSCRIPT, Shape, Variables, lossless_shape, shapes
from .image_marks import Template, showing_images
from .json_reader import JsonError, JsonReader
from .markers import MarkerGuard
from .reasoning import CHANNELS, REASONING_PARSERS, Reasoning, reasoning_format_of
from .reply_parser import ReplyFormat
from .template import MAX_RENDERED, ChatTemplate
from .tokenizer import Prompt, Tokenizer
from .tools.formats import HARMONY, Tool, format_of
from .tools.prompting import ToolPrompter, sample_of
from .turns import Message, plain_turns, without_system_turn

_RESERVED = ("messages", "tools", "add_generation_prompt", "raise_exception", "strftime_now")


@dataclass(frozen=True, kw_only=True)
class Conversation:
    messages: list[dict[str, Any]]  # each with a role, and content as one string
    tools: Sequence[Tool] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)


class ChatEncoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        *,
        allow_markers: bool = False,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        self._template = template
        self._allow_markers = allow_markers
        self._tokenizer = tokenizer
        self._source = "".join(template.sources.values())
        sample = sample_of(template)
        calls = format_of(sample, tool_call_parser)
        reasoning = REASONING_PARSERS[reasoning_parser] if reasoning_parser else reasoning_format_of(sample)
        if calls is HARMONY or reasoning is CHANNELS:  # one format for both
            calls, reasoning = HARMONY, CHANNELS
        has_opener = bool(calls and tokenizer.added_ids([calls.opener]))
        self._tools = ToolPrompter(template, calls, is_certain=has_opener or tool_call_parser is not None)
        # In Harmony a turn of text alone is a final answer, and the reasoning before it is dropped.
        self._shapes = shapes(may_split_calls=calls is not HARMONY)

        # A model that was never taught the format of its calls may spell the markers out.
        thinking = reasoning.markers if reasoning else frozenset()
        markers = tokenizer.added_ids(thinking | (self._tools.format.markers if self._tools.is_native else set()))
        tokenizer.add_markers(set(markers.values()))
        self._guard = MarkerGuard(tokenizer, self._source)
        self._vouched = [] if allow_markers else list(markers.values())
        # These reach a client as text and come back in an assistant's turn, where templates look for `</think>`.
        self._replayed = [text for id_, text in markers.items() if id_ not in tokenizer.special]
        # llguidance lets the letters of any other token stand for it.
        tokens = {text for id_, text in markers.items() if id_ in tokenizer.special or text.startswith("<")}
        self.reply_format = ReplyFormat(self._tools.format, reasoning, tokens)
        self.reasoning_markers = tokenizer.added_ids(thinking)
        self.call_markers = tokenizer.added_ids(self._tools.format.markers)

    @property
    def reasoning_end_ids(self) -> list[int]:
        """The tokens that end the model's reasoning, after which its answer or its calls follow."""
        form = self.reply_format.reasoning
        return self._tokenizer.encode(form.end).ids if form else []

    def render(self, conversation: Conversation, max_length: int = MAX_RENDERED, image_placeholder: str = "") -> str:
        """The prompt's text, in which users' markers are still disguised, and any images are still marks."""
        for name in (*_RESERVED, *self._template.special_tokens):
            if name in conversation.variables:
                raise InvalidParameterError("chat_template_kwargs", f"chat_template_kwargs cannot set {name!r}")
        arguments = JsonReader()
        messages = [self._adapt(message, arguments) for message in conversation.messages]
        # To continue the last message, mark where its text ends, and cut off what the template puts after that.
        ending = secrets.token_hex(8) if conversation.continue_final_message else ""
        messages[-1]["content"] += ending
        template: Template = partial(self._template.render, max_length=min(max_length, MAX_RENDERED))
        if image_placeholder:
            template = showing_images(template, image_placeholder)
        rendered = self._render_whole(template, conversation, messages)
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
        form = self.reply_format.reasoning
        return form.after(prompt.text or "") if form else Reasoning.NONE

    def _render_whole(
        self, template: Callable[[Variables], str], conversation: Conversation, messages: list[Message]
    ) -> str:
        """Run the template on the form of the turns and tools that changes least, of those that lose no text."""

        def run(shape: Shape, tools: Sequence[Tool] = conversation.tools, *, as_text: bool = False) -> str:
            variables = self._variables(conversation, as_text, messages, tools, shape)
            return template(variables) if self._allow_markers else self._guard.render(template, variables)

        def find(candidates: Sequence[Shape], *, as_text: bool = False) -> Shape | None:
            variables_of = partial(self._variables, conversation, as_text)
            return lossless_shape(messages, conversation.tools, candidates, variables_of, template)

        if not conversation.tools and [message["role"] for message in messages] == ["user"]:
            return run(Shape())
        for tools, as_text in self._tools.offers(conversation.tools):
            with suppress(InvalidParameterError):  # the trial does not show whether it takes these tools' schemas
                if shape := find(self._shapes, as_text=as_text):
                    return run(shape, tools, as_text=as_text)
        # What the template refuses stays refused. What it would drop silently goes into a transcript.
        try:
            rendered = run(Shape())
        except InvalidParameterError:
            rendered = run(Shape((plain_turns,)))
        return run(TRANSCRIPT) if not conversation.continue_final_message and find([TRANSCRIPT]) else rendered

    def _variables(
        self, conversation: Conversation, as_text: bool, messages: list[Message], tools: Sequence[Tool], shape: Shape
    ) -> Variables:
        """What the template gets: the messages in this shape, the tools, and the conversation's own variables."""
        switch = conversation.variables.get("enable_thinking")
        own = partial(self._guard.vouch, markers=self._vouched)
        variables = {
            **({} if switch is None or "enable_thinking" in self._source else {"thinking": switch}),  # DeepSeek's name
            **conversation.variables,
            **self._tools.variables(shape.applied_to(messages), tools, own, as_text=as_text),
            "add_generation_prompt": conversation.add_generation_prompt,
        }
        if shape.folds_system:
            variables["messages"] = without_system_turn(variables["messages"])
        return variables

    def _adapt(self, message: dict[str, Any], arguments: JsonReader) -> dict[str, Any]:
        adapted = dict(message)
        if message["role"] == "developer" and "developer" not in self._source:
            adapted["role"] = "system"
        if message["role"] == "assistant" and not self._allow_markers:
            adapted["content"] = self._guard.vouch(message["content"], self._replayed)
        if (form := self.reply_format.reasoning) and "reasoning_content" in message:
            adapted[form.field] = message["reasoning_content"]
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
