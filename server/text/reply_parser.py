"""Splits a reply into reasoning, text and tool calls as it arrives. How the text was cut makes no difference."""

import secrets
from collections.abc import Callable, Collection, Generator, Sequence
from typing import Literal, NamedTuple, TypeVar

from .reasoning import END_THINK, THINK, Reasoning
from .stops import unfinished_start
from .tools.formats import NAME, CallFormat, Tool
from .tools.whole_calls import read_whole_calls

T = TypeVar("T")
Reading = Generator[None, None, T]  # pauses whenever it needs more text
Kind = Literal["reasoning", "text", "call", "arguments"]


class Piece(NamedTuple):
    kind: Kind
    text: str  # for a call, its name; its arguments follow as pieces of their own
    call_id: str = ""


class ReplyParser:
    """A recursive-descent parser, written as generators that pause when the text runs out. `push` resumes them."""

    def __init__(
        self,
        reasoning: Reasoning,
        call_format: CallFormat,
        tools: Sequence[Tool],
        *,
        one_call: bool,
        required: bool = False,
    ) -> None:
        self._format = call_format
        self._tools = tools
        self._one_call = one_call
        self._required = required
        self._heads = {
            _squeezed(head.replace(NAME, tool.name) + "{"): tool.name
            for tool in tools
            for head in (call_format.head, *call_format.other_heads)
        }
        self._text = ""
        self._at = 0
        self._ended = False
        self._pieces: list[Piece] = []
        self.calls = 0
        self.last_call_closed = False
        self.is_reasoning = reasoning is Reasoning.OPEN
        self.finished = False  # the one call that is allowed has been read
        self._reading = self._reply(reasoning)

    def push(self, text: str, *, last: bool = False) -> list[Piece]:
        self._text += text
        self._ended = last
        next(self._reading, None)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def _reply(self, reasoning: Reasoning) -> Reading[None]:
        if reasoning is Reasoning.OPEN or (reasoning is Reasoning.POSSIBLE and (yield from self._expect([THINK]))):
            self.is_reasoning = True
            yield from self._skip_whitespace()
            yield from self._until(END_THINK, lambda text: self._emit("reasoning", text))
            self.is_reasoning = False
            yield from self._skip_whitespace()
        opener = self._format.opener if self._tools else ""
        if self._tools and (not opener or (yield from self._expect([opener]))):
            yield from self._calls()
        while not self.finished and (yield from self._text_until(opener)):
            yield from self._calls()

    def _text_until(self, opener: str) -> Reading[bool]:
        expects_call = self._required or self.calls > 0
        return self._until(opener, lambda text: self._emit("text", text), drop_partial=expects_call)

    def _calls(self) -> Reading[None]:
        """Reads calls and the markup between them, from just after an opener."""
        opener = self._format.opener
        closer = self._format.closer
        markup = [text for text in (opener, closer, "[", ",", ";", "]") if text]
        start = self._at  # where to go back to if what follows is no call
        opened = bool(opener)  # an opener has been read, and its call has not
        while not self.finished:
            found = yield from self._expect([*self._heads, *markup])
            if found in self._heads:
                yield from self._streamed_call(self._heads[found])
                start = self._at
                opened = False
                markup = [text for text in markup if text != "["]  # a list opens only before the first call
            elif found and (found == opener or (self.calls and not opened)):  # markup between calls
                start = self._at
                opened = opened or found == opener
            elif not found and (self._required or self.calls) and self._is_cut_inside([*self._heads, *markup]):
                self._at = len(self._text)  # the reply ended midway through markup, which is dropped
                break
            elif found != "[":  # a call in some other form, or no call
                self._at = start
                if not (opened and (yield from self._whole_calls())):
                    break
                start = self._at
                opened = False
        if self.calls:
            yield from self._skip_whitespace()

    def _streamed_call(self, name: str) -> Reading[None]:
        self._begin_call(name)
        self._emit("arguments", "{")
        self.last_call_closed = yield from self._to_closing_brace(lambda text: self._emit("arguments", text))
        self.finished = self._one_call
        # More fields may follow the arguments, and a model may also leave the outer brace out.
        if "}" in self._format.tail and (yield from self._expect(["}", ',"'])) == ',"':
            self._at -= 1
            yield from self._to_closing_brace(lambda text: None)

    def _whole_calls(self) -> Reading[bool]:
        """Reads up to the end of the markup, and gives whether it held calls. If not, it is passed on as text."""
        parts: list[str] = []
        ending = self._format.closer or self._format.opener
        closed = yield from self._until(ending, parts.append)
        if closed and not self._format.closer:
            self._at -= len(ending)
        calls = read_whole_calls("".join(parts), self._tools)
        for name, arguments in calls[: 1 if self._one_call else None]:
            self._begin_call(name)
            self._emit("arguments", arguments)
            self.finished = self._one_call
            self.last_call_closed = True
        if not calls and (closed or self._looks_like_prose("".join(parts))):
            self._emit("text", self._format.opener + "".join(parts) + (self._format.closer if closed else ""))
        return bool(calls)

    def _looks_like_prose(self, text: str) -> bool:
        """Whether a text is anything but a call that was cut off before its arguments."""
        return not any(head.startswith(_squeezed(text).removeprefix("[")) for head in self._heads)

    def _is_cut_inside(self, options: Collection[str]) -> bool:
        return self._ended and any(option.startswith(_squeezed(self._text[self._at :])) for option in options)

    def _begin_call(self, name: str) -> None:
        self.calls += 1
        call_id = secrets.token_hex(5)[:9] if self._format.short_ids else f"call_{secrets.token_hex(12)}"
        self._pieces.append(Piece("call", name, call_id))

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))

    # The rest moves through the text.

    def _more(self) -> Reading[bool]:
        while self._at == len(self._text) and not self._ended:
            yield
        return self._at < len(self._text)

    def _skip_whitespace(self) -> Reading[None]:
        while (yield from self._more()) and self._text[self._at].isspace():
            self._at += 1

    def _expect(self, options: Collection[str]) -> Reading[str]:
        """Moves past the longest option that comes next, whitespace aside. Gives "" and stays if none does."""
        seen = ""
        best = ""
        best_end = self._at
        while options and (yield from self._more()):
            character = self._text[self._at]
            self._at = self._at + 1
            if not character.isspace():
                seen += character
                if seen in options:
                    best = seen
                    best_end = self._at
                options = [option for option in options if option.startswith(seen) and option != seen]
        self._at = best_end
        return best

    def _until(self, marker: str, take: Callable[[str], None], *, drop_partial: bool = False) -> Reading[bool]:
        """Hands over the text up to `marker`, or all of it, and says whether the marker came."""
        while True:
            if marker and (found := self._text.find(marker, self._at)) >= 0:
                take(self._text[self._at : found])
                self._at = found + len(marker)
                return True
            rest = self._text[self._at :]
            safe = unfinished_start(rest, marker) if marker and (drop_partial or not self._ended) else len(rest)
            take(rest[:safe])
            self._at += safe
            if self._ended:
                return False
            yield

    def _to_closing_brace(self, take: Callable[[str], None]) -> Reading[bool]:
        """Hands over the rest of a JSON object whose opening brace has been read, and says whether it was closed."""
        depth = 1
        in_string = False
        escaped = False
        while depth and (yield from self._more()):
            start = self._at
            while depth and self._at < len(self._text):
                character = self._text[self._at]
                self._at = self._at + 1
                if escaped:
                    escaped = False
                elif character == '"':
                    in_string = not in_string
                elif in_string:
                    escaped = character == "\\"
                elif character == "{":
                    depth += 1
                elif character == "}":
                    depth -= 1
            take(self._text[start : self._at])
        return not depth


def _squeezed(text: str) -> str:
    return "".join(text.split())
