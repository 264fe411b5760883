"""Splits a reply into reasoning, text and tool calls as it arrives. How the text was cut makes no difference."""

import math
import re
import secrets
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Literal, NamedTuple

from .cursor import Cursor, Reading, Take, ignore
from .markup import spellings
from .reasoning import CHANNELS, Reasoning, ReasoningFormat
from .tools.call_reader import MAX_NAME, CallReader
from .tools.formats import CallFormat
from .tools.schemas import Signature

Kind = Literal["reasoning", "text", "call", "arguments"]

# In Harmony
_HEADER_STARTS = ("<|start|>", "<|channel|>")
_MESSAGE_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_HEADER = re.compile(r"(\s*(<\|(start|channel|constrain)\|>[a-z]*|to=[\w.:-]+|json(?=\s*\{)))*\s*")
_RECIPIENT = re.compile(rf"to=(functions\.)?([\w.:-]{{1,{MAX_NAME}}})")


class Piece(NamedTuple):
    kind: Kind
    text: str  # for a call, its name; its arguments follow as pieces of their own
    call_id: str = ""


class ReplyFormat(NamedTuple):
    """How one model writes its replies."""

    calls: CallFormat
    reasoning: ReasoningFormat | None
    tokens: Collection[str] = ()  # the markers that it has tokens for. Spelled out, these are text


class ReplyParser:
    """A recursive-descent parser, written as generators that pause when the text runs out. `push` resumes them."""

    def __init__(
        self,
        form: ReplyFormat,
        reasoning: Reasoning,
        tools: Mapping[str, Signature],
        *,
        one_call: bool = False,
        required: bool = False,
        new_id: Callable[[], str] = lambda: secrets.token_hex(12),
    ) -> None:
        """`new_id` gives hexadecimal digits for each call's id."""
        self._new_id = new_id
        self._format = form
        self._tools = tools
        self._required = required
        self._pieces: list[Piece] = []
        self._text = partial(self._emit, "text")
        self._cursor = Cursor(form.tokens)
        emit = partial(self._emit, "arguments")
        self._calls = CallReader(self._cursor, form.calls, tools, self._begin, emit, most=1 if one_call else math.inf)
        self.is_reasoning = reasoning is Reasoning.OPEN
        self._reading = self._messages(reasoning) if form.reasoning is CHANNELS else self._reply(reasoning)

    @property
    def finished(self) -> bool:
        """Whether the one call that is allowed has been read."""
        return self._calls.is_full

    @property
    def is_in_call(self) -> bool:
        return self._calls.is_reading

    @property
    def made_calls(self) -> bool:
        """Whether there were calls, and all were whole."""
        return self._calls.count > 0 and not self._calls.unfinished

    def note_token(self, end: int) -> None:
        """Say that a marker, which ends after so many characters of the reply, was written as its token."""
        self._cursor.note_token(end)

    def push(self, text: str) -> list[Piece]:
        self._cursor.append(text)
        next(self._reading, None)
        pieces = self._pieces
        self._pieces = []
        return pieces

    def finish(self, *, is_cut: bool) -> list[Piece]:
        """Give what was held back. The reply `is_cut` unless the model ended it."""
        self._cursor.ended = True
        self._cursor.is_cut = is_cut
        return self.push("")

    def _reply(self, reasoning: Reasoning) -> Reading[None]:
        cursor = self._cursor
        calls = self._format.calls
        answer_ends: tuple[str, ...] = ()
        if form := self._format.reasoning:
            # Some models open their reasoning again where the prompt has closed it. A token leaves no doubt of that.
            may_open = reasoning is Reasoning.POSSIBLE or not form.markers.isdisjoint(self._format.tokens)
            if reasoning is Reasoning.OPEN or (may_open and (yield from cursor.expect(form.start))):
                yield from self._reasoning(form)
            if (yield from cursor.expect(form.answer_start)):
                yield from cursor.skip("\n")
            answer_ends = spellings(form.answer_end)
        marks = (calls.opener, *calls.other_openers) if self._tools else ()
        openers = [spelling for mark in marks for spelling in spellings(calls.lead + mark)]
        if self._tools and (not calls.opener or (yield from cursor.sees(calls.opener))):
            yield from self._read_calls()
        while not self.finished:
            expects_call = self._required or self._calls.count > 0
            found = yield from cursor.until((*openers, *answer_ends), self._text, drop_partial=expects_call)
            start = cursor.at - len(found)
            if not found:
                return
            if found in answer_ends:
                yield from cursor.spaces()
            elif found.strip() in calls.other_openers and calls.opener in cursor.slice(max(start - 32, 0), start):
                self._text(found)  # the opener before it was text, so this quotes a call
            else:
                cursor.at = start
                yield from self._read_calls()

    def _reasoning(self, form: ReasoningFormat) -> Reading[None]:
        cursor = self._cursor
        emit = partial(self._emit, "reasoning")
        opener = self._format.calls.opener if self._tools else ""
        self.is_reasoning = True
        yield from cursor.spaces()
        if (found := (yield from cursor.until((*spellings(form.end), opener), emit))) and found == opener:
            # The model is drafting a call, or has forgotten to end its reasoning. Only the rest tells which.
            start = cursor.at - len(opener)
            has_end = yield from cursor.until(spellings(form.end), ignore)
            cursor.at = start
            if has_end or cursor.is_cut:
                yield from cursor.until(spellings(form.end), emit)
        self.is_reasoning = False
        yield from cursor.spaces()

    def _read_calls(self) -> Reading[None]:
        length = yield from self._calls.calls(is_expected=self._required)
        self._text(self._cursor.slice(self._cursor.at - length, self._cursor.at))

    def _messages(self, reasoning: Reasoning) -> Reading[None]:
        """Reads Harmony, in which a reply is several messages. Each one's header says what it is."""
        cursor = self._cursor
        if reasoning is not Reasoning.POSSIBLE or not (yield from cursor.sees(*_HEADER_STARTS, "to=")):
            yield from self._message("analysis" if reasoning is Reasoning.OPEN else "final")
        while not self.finished:
            start = cursor.at
            if not (yield from cursor.until(["<|message|>"], ignore)):
                # Unless it was cut off there, the model has left out a header's end, or all of it.
                rest = cursor.slice(start, cursor.at)
                if not cursor.is_cut and (header := _HEADER.match(rest)) and header.end() < len(rest):
                    cursor.at = start + header.end()
                    yield from self._message(header[0])
                return
            yield from self._message(cursor.slice(start, cursor.at))

    def _message(self, header: str) -> Reading[None]:
        recipient = _RECIPIENT.search(header)
        if recipient and self._tools and (recipient[1] or recipient[2] in self._tools):
            yield from self._calls.arguments(recipient[2], self._format.calls.call)
            yield from self._rest_of_message(ignore)
            return
        self.is_reasoning = bool(recipient) or "analysis" in header  # as is a message to a tool that was not offered
        yield from self._rest_of_message(partial(self._emit, "reasoning" if self.is_reasoning else "text"))
        self.is_reasoning = False

    def _rest_of_message(self, take: Take) -> Reading[None]:
        found = yield from self._cursor.until((*_MESSAGE_ENDS, *_HEADER_STARTS), take)
        if found in _HEADER_STARTS:
            self._cursor.at -= len(found)

    def _begin(self, name: str) -> None:
        is_short = self._format.calls.ids == "short"
        digits = self._new_id()
        self._pieces.append(Piece("call", name, digits[:9] if is_short else f"call_{digits[:24]}"))

    def _emit(self, kind: Kind, text: str) -> None:
        if text:
            self._pieces.append(Piece(kind, text))
