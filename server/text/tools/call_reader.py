"""Reads a reply's tool calls, and the markup around them, as they arrive."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Any

from ..cursor import Cursor, Reading, Take, ignore
from ..json_reader import JsonError, JsonReader
from .formats import ID, NAME, Call, CallFormat
from .literal_reader import LiteralReader
from .schemas import Signature
from .syntax import JSON, Tags, UnfinishedError, as_json
from .tag_reader import TagReader

MAX_NAME = 128
_NAME = re.compile(r"[\w.:-]*")


class CallReader:
    """Gives each call's name to `begin`, and then its arguments to `emit`, as JSON.

    Arguments that break off or cannot be read never get their closing brace, so that no client takes them for whole.
    """

    def __init__(
        self, cursor: Cursor, form: CallFormat, tools: Mapping[str, Signature], begin: Take, emit: Take, *, most: float
    ) -> None:
        self._cursor = cursor
        self._format = form
        self._tools = tools
        self._begin = begin
        self._emit = emit
        self._most = most
        self._tag_readers: dict[Call, TagReader] = {}
        self.count = 0
        self.unfinished = 0
        self.is_reading = False  # inside a call's arguments

    @property
    def is_full(self) -> bool:
        return self.count >= self._most and not self.is_reading

    def calls(self, *, is_expected: bool) -> Reading[int]:
        """Reads calls and the markup between them, from an opener on.

        Where that proves to be no markup, gives how many characters just before the cursor are text after all.
        """
        cursor = self._cursor
        form = self._format
        start = end = cursor.at  # what lies between is an opener that no call has followed yet
        is_opened = False  # by the format's own opener
        takes_calls = True
        while not self.is_full:
            cursor.ran_out = False
            other_openers = () if is_opened else form.other_openers
            if takes_calls and (yield from self._call(is_opened)):
                start = end = cursor.at
            elif is_opened and takes_calls and (yield from cursor.sees("{")):
                is_call = yield from self._call_in_any_order()
                end = cursor.at
                if not is_call:
                    break
                start = end
            elif start == end and (found := (yield from cursor.expect(form.opener, *other_openers))):
                is_opened = is_opened or found == form.opener
                takes_calls = True
                end = cursor.at
                yield from cursor.expect("[")
            elif start == end and self.count and (found := (yield from cursor.expect(*_between_calls(form)))):
                takes_calls = takes_calls and found != form.closer
                start = end = cursor.at
            else:
                break
        if cursor.ran_out and cursor.is_cut and (is_opened or is_expected or self.count):
            start = end = cursor.size  # the reply was cut off midway through markup, which is dropped
        cursor.at = end
        if self.count and start == end:
            yield from cursor.spaces()
        return end - start

    def arguments(self, name: str, call: Call) -> Reading[None]:
        """Reads a call from after its head."""
        cursor = self._cursor
        tool = self._tools.get(name) or Signature.unknown(name)
        self._start(name)
        self.is_reading = True
        try:
            if isinstance(call.arguments, Tags):
                self._emit("{")
                yield from self._tag_reader(call, call.arguments).members(tool)
            elif (yield from cursor.expect(call.arguments.open)):
                self._emit("{")
                ends = _ends(self._format, call)
                has_any = yield from LiteralReader(cursor, call.arguments, self._emit, ends).members()
                if call.tail.startswith("}"):
                    yield from self._further_fields(tool, has_any)
            elif (yield from self._is_over(call)):
                self._emit("{")
            else:
                raise UnfinishedError
            self._emit("}")
        except UnfinishedError:
            self.unfinished += 1
            markers = [self._format.opener, self._format.closer.strip()]
            found = yield from cursor.until(markers, ignore)
            cursor.at -= len(found)
        self.is_reading = False

    def _start(self, name: str) -> None:
        self.count += 1
        self._begin(name)

    def _call(self, is_opened: bool) -> Reading[bool]:
        """Reads a call, if one comes next. Only after the format's own opener can any name be a tool's."""
        start = self._cursor.at
        for call in (self._format.call, *self._format.other_calls):
            name = yield from self._head(call.head)
            tool = self._tools.get(name)
            may_call = bool(name) if is_opened else tool and not (tool.is_enforced and self._format.opener)
            may_be_bare = is_opened and tool and not tool.parameters
            if may_call and (
                (yield from self._begins_arguments(call)) or (may_be_bare and (yield from self._is_over(call)))
            ):
                yield from self.arguments(name, call)
                return True
            self._cursor.at = start
        return False

    def _head(self, head: str) -> Reading[str]:
        """Moves past a head, and gives the name in it, or "" where something else comes."""
        cursor = self._cursor
        name = ""
        for part in filter(str.strip, re.split(f"({NAME}|{ID})", head)):
            if part not in (NAME, ID):
                if not (yield from cursor.expect(part)):
                    return ""
                continue
            yield from cursor.spaces()
            word = yield from cursor.run(_NAME)
            if part == NAME:
                name = word.rpartition(":")[0] if f"{NAME}:" in head else word
                cursor.at -= len(word) - len(name)
                if not (name in self._tools or (self._format.opener and 0 < len(name) <= MAX_NAME)):
                    return ""
        return name

    def _begins_arguments(self, call: Call) -> Reading[bool]:
        if isinstance(call.arguments, Tags):
            return self._tag_reader(call, call.arguments).begins()
        return self._cursor.sees(call.arguments.open, call.tail)

    def _is_over(self, call: Call) -> Reading[bool]:
        cursor = self._cursor
        return (yield from cursor.sees(call.tail, *_ends(self._format, call))) or (yield from cursor.is_over())

    def _tag_reader(self, call: Call, tags: Tags) -> TagReader:
        if call not in self._tag_readers:
            tails = (call.tail, self._format.closer)
            self._tag_readers[call] = TagReader(self._cursor, tags, self._emit, tails, _ends(self._format, call))
        return self._tag_readers[call]

    def _further_fields(self, tool: Signature, has_arguments: bool) -> Reading[None]:
        """Reads what follows the arguments in a call's object: an id, or arguments whose brace was closed too soon."""
        cursor = self._cursor
        if not (yield from cursor.sees(',"')):
            return
        yield from cursor.expect(",")
        parts = ["{"]
        with suppress(UnfinishedError):
            yield from LiteralReader(cursor, JSON, parts.append).members()
            parts.append("}")
        for key, value in (_decoded("".join(parts)) or {}).items():
            if key in tool.parameters and key not in ("id", "type", "name"):
                self._emit(f"{', ' if has_arguments else ''}{as_json(key)}: {as_json(value)}")
                has_arguments = True

    def _call_in_any_order(self) -> Reading[bool]:
        """Reads a JSON object that does not begin as a call does, and so cannot be streamed. Says if it was one."""
        parts: list[str] = []
        self._cursor.ran_out = False
        with suppress(UnfinishedError):
            yield from self._cursor.spaces()
            yield from LiteralReader(self._cursor, JSON, parts.append, [self._format.closer]).value()
        call = _decoded("".join(parts)) or {}
        arguments = call.get("arguments", call.get("parameters")) or {}
        arguments = _decoded(arguments) if isinstance(arguments, str) else arguments
        holds_others = not call.keys() <= {"name", "id", "type"} and not call.keys() & {"arguments", "parameters"}
        if holds_others or not (isinstance(call.get("name"), str) and isinstance(arguments, dict)):
            return False
        self._start(call["name"][:MAX_NAME])
        self._emit(as_json(arguments))
        return True


def _decoded(text: str) -> dict[str, Any] | None:
    with suppress(JsonError):
        if isinstance(value := JsonReader().read(text.encode()), dict):
            return value
    return None


@cache
def _between_calls(form: CallFormat) -> tuple[str, ...]:
    """The markup that may follow a call. Models leave some of it out, and repeat some."""
    tails = sorted((call.tail for call in (form.call, *form.other_calls)), key=len, reverse=True)
    return (form.closer, *tails, *(tail.lstrip("}\n`") for tail in tails), ",", ";", "]", "}")


@cache
def _ends(form: CallFormat, call: Call) -> tuple[str, ...]:
    """The markup which shows that a call is over."""
    next_head = call.head.partition(NAME)[0] if isinstance(call.arguments, Tags) else ""
    return (call.tail.lstrip("}"), form.closer, form.opener, next_head, *form.turn_ends)
