"""Moves through a text that is still arriving. Its readers are generators, which pause when the text runs out."""

import io
import re
from collections.abc import Callable, Collection, Generator, Iterable
from functools import cache
from typing import TypeVar

from .markup import MARKER
from .stops import unfinished_start

T = TypeVar("T")
Reading = Generator[None, None, T]  # pauses whenever it needs more text
Take = Callable[[str], object]

_WINDOW = 256  # characters looked at in one go, so that no step costs as much as the whole text
_SPACES = re.compile(r"\s*")


class Cursor:
    """A place in the text. A marker among `tokens` counts only where the model wrote that token, not its letters."""

    def __init__(self, tokens: Collection[str] = ()) -> None:
        self._tokens = tokens
        self._token_ends: set[int] = set()
        self._text = io.StringIO(newline="")  # a string would be copied each time it grew
        self.size = 0
        self.at = 0
        self.ended = False
        self.is_cut = False  # it has ended, and not by the model's choice
        self.ran_out = False  # set by any look past the end

    def append(self, text: str) -> None:
        self._text.seek(self.size)
        self.size += self._text.write(text)

    def note_token(self, end: int) -> None:
        self._token_ends.add(end)

    def slice(self, start: int, end: int) -> str:
        self._text.seek(start)
        return self._text.read(end - start)

    def peek(self, length: int = 1) -> Reading[str]:
        """The next characters, which are fewer only at the end."""
        while self.at + length > self.size and not self.ended:
            yield
        self.ran_out |= self.at + length > self.size
        return self.slice(self.at, self.at + length)

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Moves past a run of characters, given as a pattern such as `[a-z]*`."""
        start = self.at
        while (yield from self.peek()):
            text = self.slice(self.at, self.at + _WINDOW)
            length = match.end() if (match := characters.match(text)) else 0
            self.at += length
            if length < len(text):
                break
        return self.slice(start, self.at)

    def spaces(self) -> Reading[str]:
        return self.run(_SPACES)

    def skip(self, text: str) -> Reading[bool]:
        """Moves past a text, if exactly that comes next."""
        for length in range(1, len(text) + 1):
            if (yield from self.peek(length)) != text[:length]:
                return False
        if not self._is_real(text, self.at):
            return False
        self.at += len(text)
        return True

    def expect(self, *options: str) -> Reading[str]:
        """Moves past the first option that comes next, whitespace aside. Gives "" and stays if none does."""
        start = self.at
        for option in filter(str.strip, options):
            for part in _parts(option):
                yield from self.spaces()
                if not (yield from self.skip(part)):
                    self.at = start
                    break
            else:
                return option
        return ""

    def sees(self, *options: str) -> Reading[bool]:
        """Whether `expect` would find one of the options."""
        start = self.at
        found = yield from self.expect(*options)
        self.at = start
        return bool(found)

    def is_over(self) -> Reading[bool]:
        """Whether the model ended its reply here, whitespace aside."""
        start = self.at
        yield from self.spaces()
        is_over = not (yield from self.peek()) and not self.is_cut
        self.at = start
        return is_over

    def until(self, markers: Iterable[str], take: Take, *, drop_partial: bool = False) -> Reading[str]:
        """Hands over the text up to the first marker, and moves past that. Gives the marker, or "" at the end.

        With `drop_partial`, the start of a marker is left out where the text was cut off inside it.
        """
        markers = tuple(filter(None, markers))
        pattern = _any_of(markers)
        while True:
            text = self.slice(self.at, self.at + _WINDOW)
            is_all = self.at + len(text) == self.size
            is_last = is_all and self.ended
            safe = min((unfinished_start(text, marker) for marker in markers), default=len(text))
            if (match := pattern.search(text)) and (match.start() < safe or is_last):
                is_real = self._is_real(match[0], self.at + match.start())
                take(text[: match.start() + (not is_real)])
                self.at += match.end() if is_real else match.start() + 1
                if is_real:
                    return match[0]
            elif is_last:
                take(text[:safe] if drop_partial and self.is_cut else text)
                self.at = self.size
                self.ran_out = True
                return ""
            else:
                take(text[:safe])
                self.at += safe
                if is_all:
                    yield

    def _is_real(self, text: str, start: int) -> bool:
        found = (match for match in MARKER.finditer(text) if match[0] in self._tokens)
        return all(start + match.end() in self._token_ends for match in found)


def ignore(text: str) -> None:
    """A `Take` for text that is not wanted."""


@cache
def _parts(markup: str) -> list[str]:
    """What whitespace may come between."""
    return re.findall(rf"{MARKER.pattern}|\w+|\S", markup)


@cache
def _any_of(markers: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)")
