"""Turns JSON, Python's literals and Gemma's into valid JSON, as they arrive."""

import re
from collections.abc import Sequence

from ..cursor import Cursor, Reading, Take
from ..json_reader import MAX_DEPTH
from .syntax import JSON, KEYWORDS, Literals, UnfinishedError, as_json

NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_WORD = re.compile(r"[\w.+-]*")
_BARE_KEY = re.compile(r"""[^\n:=,"'<>(){}\[\]]*""")
_JSON_SPACES = re.compile(r"[ \t\r\n]*")
_CODE_POINT = {"u": 4, "x": 2, "U": 8}  # hexadecimal digits after each escape


class LiteralReader:
    """Valid JSON passes unchanged. Slips with only one meaning are mended; any other raises `UnfinishedError`.

    A bracket that is still open is closed at one of `ends`, and where the model ends its reply.
    """

    def __init__(self, cursor: Cursor, syntax: Literals, emit: Take, ends: Sequence[str] = ()) -> None:
        self._cursor = cursor
        self._syntax = syntax
        self._emit = emit
        self._ends = ends
        self._owed: list[str] = []

    @property
    def completion(self) -> str:
        """What would make JSON of the text that has been given so far."""
        return "".join(reversed(self._owed))

    def members(self) -> Reading[bool]:
        """Reads the arguments, from after their opening bracket to after the closing one. Gives neither bracket.

        Says whether there were any.
        """
        return self._items(self._syntax.close, self._syntax.assign.strip())

    def value(self, before: str = "") -> Reading[None]:
        """Reads any value. `before` is given only once one has begun, so that no key is left without its value."""
        cursor = self._cursor
        if quote := (yield from self._quote()):
            self._emit(f'{before}"')
            self._owed.append('"')
            yield from self._string(quote, self._emit)
        elif close := {"{": "}", "[": "]", "(": ")"}.get((yield from cursor.peek())):
            if len(self._owed) + 2 > MAX_DEPTH:
                raise UnfinishedError
            cursor.at += 1
            self._emit(before + ("{" if close == "}" else "["))
            self._owed.append("}" if close == "}" else "]")
            yield from self._items(close, ":" if close == "}" else "")
        else:
            word = yield from cursor.run(_WORD)
            if not word or (not (yield from cursor.peek()) and cursor.is_cut):
                raise UnfinishedError
            self._emit(before + word_as_json(word))
            return
        self._emit(self._owed.pop())

    def _items(self, close: str, assign: str) -> Reading[bool]:
        """Reads the items of an array or, with `assign`, of an object."""
        before = yield from self._spaces()
        any_read = False
        while not (yield from self._cursor.skip(close)):
            if assign:
                before += (yield from self._key()) + (yield from self._spaces())
                if not (yield from self._cursor.expect(assign)):
                    raise UnfinishedError
                before += ":" + (yield from self._spaces(" "))
            yield from self.value(before)
            any_read = True
            before = yield from self._spaces()
            if (yield from self._cursor.skip(",")):
                before += "," + (yield from self._spaces(" "))
            elif not (yield from self._cursor.sees(close)):
                if (yield from self._cursor.sees(*self._ends)) or (yield from self._cursor.is_over()):
                    return True
                raise UnfinishedError
        self._emit("" if "," in before else before)
        return any_read

    def _spaces(self, usual: str = "") -> Reading[str]:
        found = yield from self._cursor.run(_JSON_SPACES)
        return found if self._syntax is JSON else usual

    def _key(self) -> Reading[str]:
        if quote := (yield from self._quote()):
            parts: list[str] = []
            yield from self._string(quote, parts.append)
            return f'"{"".join(parts)}"'
        if key := (yield from self._cursor.run(_BARE_KEY)).strip():
            return as_json(key)
        raise UnfinishedError

    def _quote(self) -> Reading[str]:
        long_quotes = ('"""', "'''") if self._syntax is KEYWORDS else ()
        for quote in filter(None, (self._syntax.raw_quote, *long_quotes, '"', "'")):
            if (yield from self._cursor.skip(quote)):
                return quote
        return ""

    def _string(self, quote: str, emit: Take) -> Reading[None]:
        """Reads the rest of a string, and gives what JSON has between the quotes."""
        markers = [quote] if quote == self._syntax.raw_quote else [quote, "\\"]
        while found := (yield from self._cursor.until(markers, lambda text: emit(escaped(text)), drop_partial=True)):
            if found == "\\":
                emit((yield from self._escape(is_python=quote != '"')))
            elif self._syntax is KEYWORDS and quote == "'" and (yield from self._cursor.peek()).isalnum():
                emit("'")  # some of LFM2's templates teach it not to escape an apostrophe
            else:
                return
        raise UnfinishedError

    def _escape(self, *, is_python: bool) -> Reading[str]:
        """Reads what follows a backslash. One that begins no escape stands for itself, as in Python."""
        cursor = self._cursor
        if not (letter := (yield from cursor.peek())):
            raise UnfinishedError
        if letter in "\"\\bfnrt'" or (letter == "/" and not is_python):
            cursor.at += 1
            return letter if letter == "'" else f"\\{letter}"
        digits = _CODE_POINT.get(letter, 0) if letter == "u" or is_python or self._syntax is KEYWORDS else 0
        text = yield from cursor.peek(1 + digits)
        if not digits or not re.fullmatch(f".[0-9a-fA-F]{{{digits}}}", text) or (code := int(text[1:], 16)) > 0x10FFFF:
            return "\\\\"
        cursor.at += len(text)
        if not 0xD800 <= code <= 0xDFFF:
            return f"\\{text}" if letter == "u" else escaped(chr(code))
        if code < 0xDC00 and re.fullmatch(r"\\u[dD][c-fC-F][0-9a-fA-F]{2}", low := (yield from cursor.peek(6))):
            cursor.at += len(low)
            return f"\\u{text[-4:]}{low}"
        return "\N{REPLACEMENT CHARACTER}"  # JSON can spell half of a pair, and UTF-8 cannot


def escaped(text: str) -> str:
    return as_json(text)[1:-1]


def word_as_json(word: str) -> str:
    """A number, a truth value or null. Anything else, such as NaN, becomes a string."""
    if re.fullmatch(NUMBER, word):
        return word
    if re.fullmatch(r"-?(\.[0-9]{1,99}|[0-9]{1,99}\.)", word):
        return repr(float(word))
    return _WORDS.get(word.lower()) or as_json(word)
