"""The grammar of a reply in one model's format: its reasoning, and then its answer or its calls."""

from collections.abc import Collection, Mapping

from ...sampling import InvalidParameterError
from .lark import Lark, either, quoted
from .reasoning import CHANNELS, Reasoning
from .reply_parser import ReplyFormat
from .tools.argument_rules import ArgumentRules
from .tools.formats import ID, NAME, Call
from .tools.schemas import Schema, SchemaError, Signature, Steps

_NEWLINES = r"/\n{0,2}/"


class ReplyRules:
    def __init__(self, lark: Lark, form: ReplyFormat, reasoning: Reasoning) -> None:
        self._lark = lark
        self._calls = form.calls
        self._thinking = None if reasoning is Reasoning.NONE else form.reasoning
        self._is_open = reasoning is Reasoning.OPEN
        self._lead = _NEWLINES if form.calls.lead else ""

    def calls(
        self,
        tools: Mapping[str, Signature],
        schemas: Mapping[str, Schema],
        strict: Collection[str],
        *,
        is_parallel: bool,
    ) -> str:
        """Calls of the tools that have a schema, from after the opener. Gives "" where there are none."""
        lark = self._lark
        form = self._calls
        steps = Steps()
        # Harmony's models put the recipient on either side of the channel.
        shapes = (form.call, *form.other_calls) if self._thinking is CHANNELS else (form.call,)
        options = []
        for name, schema in schemas.items():
            try:
                arguments = ArgumentRules(lark, schema, tools[name], steps, is_strict=name in strict).write(
                    form.call.arguments
                )
            except SchemaError as error:
                raise InvalidParameterError("tools", f"the schema of the tool {name!r} {error}") from None
            options.append(f"{either(*(self._head(call, name) for call in shapes))} {arguments}")
        if not options:
            return ""
        calls = call = lark.rule(f"{either(*options)} {lark.literal(form.call.tail)}")
        if is_parallel and form.separator is not None:
            calls = f"{call} ({lark.literal(form.separator)} {call})*"
        return lark.rule((f'"[" {calls} "]" ' if form.listed else f"{calls} ") + lark.literal(form.closer))

    def reply(self, calls: str, formatted: str | None, names: Collection[str], *, is_required: bool) -> str:
        """A whole reply. Unless a call is required, it may be an answer: `formatted`, or else any text."""
        lark = self._lark
        thinking = self._thinking
        options = [f"{self._lead} {lark.literal(self._calls.opener)} {calls}"] if calls else []
        if thinking and thinking.answer_start and not is_required:
            options += self._wrapped_answers(thinking.answer_start, thinking.answer_end, calls, formatted)
        elif not is_required:
            options = [*options, formatted] if formatted else self._free_text_or(calls, names)
        if thinking is None:
            return either(*options)
        thought = f"{lark.closed_by('ANY', thinking.end.strip())} {'' if thinking is CHANNELS else _NEWLINES}"
        before = thought if self._is_open else f"({self._lead} {lark.literal(thinking.start)} {thought})?"
        return f"{before} {either(*options)}"

    def _free_text_or(self, calls: str, names: Collection[str]) -> list[str]:
        """Free text turns into calls at the opener. With no opener, it is whatever does not begin as a call does."""
        if opener := self._calls.opener:
            return ["ANY", f"{self._lark.closed_by('ANY', opener)} {calls}"]
        heads = (call.head for call in (self._calls.call, *self._calls.other_calls))
        starts = (quoted(head.replace(NAME, name).rstrip(" ")) for head in heads for name in names)
        return [calls, self._lark.terminal(rf"ANY & ~(/\s*/ {either(*starts)} ANY)")]

    def _wrapped_answers(self, start: str, end: str, calls: str, formatted: str | None) -> list[str]:
        """The answers of a model that puts markers around them."""
        lark = self._lark
        if formatted:
            return [f"{lark.literal(start)} {formatted} {f'({lark.literal(end)})?' if end else ''}"]
        if self._thinking is CHANNELS:  # text before a call is a message of its own
            preamble = f"{lark.literal('<|channel|>commentary<|message|>')} {lark.closed_by('ANY', CHANNELS.end)}"
            return [f"{lark.literal(start)} ANY", f"{preamble} {calls}"]
        then_calls = rf"/\n{{0,3}}/ ({lark.literal(self._calls.opener)} {calls})?"
        return [f"{lark.literal(start)} {lark.closed_by('ANY', end.strip())} {then_calls}"]

    def _head(self, call: Call, name: str) -> str:
        parts = (self._lark.literal(part, {NAME: name}) for part in call.head.split(ID))
        return " /[0-9]{1,6}/ ".join(parts)
