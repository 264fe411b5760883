"""Turns arguments that are written as tags around bare text into JSON, as they arrive."""

import re
from collections.abc import Sequence
from contextlib import suppress

from ..cursor import Cursor, Reading, Take, ignore
from ..json_reader import JsonError, JsonReader
from ..markup import spellings
from .literal_reader import LiteralReader, escaped, word_as_json
from .schemas import TYPES, Parameter, Signature, allows, type_of
from .syntax import JSON, KEY, Tags, UnfinishedError, as_json

_STRING = frozenset({"string"})
_FIRST_CHARACTERS = {"integer": "-0123456789", "number": "-0123456789", "array": "[", "object": "{"}


class TagReader:
    """Reads the arguments of one reply's calls. `tails` end a call and its wrapper; `ends` show that it is over.

    Values have no escapes, so a tag inside one is told from a real one by what follows it and by how the tags pair up.
    """

    def __init__(self, cursor: Cursor, tags: Tags, emit: Take, tails: Sequence[str], ends: Sequence[str]) -> None:
        self._cursor = cursor
        self._tags = tags
        self._emit = emit
        self._tail = tails[0]
        self._tails = [spelling for tail in tails for spelling in spellings(tail)]
        self._ends = ends
        self._opening, after_key = tags.key.split(KEY)
        self._key_characters = re.compile(f"[^\n<{re.escape(after_key[0])}]*")
        self._given: dict[str, tuple[int, int]] = {}  # in this call, with where each value stands

        # From looking ahead. A key's tag goes by the place where its name begins.
        self._key_at = 0  # the one whose value is being read
        self._scanned = 0
        self._paired: dict[int, int] = {}  # where the end tag that pairs with each begins
        self._given_again: set[int] = set()  # those whose name comes once more in the same call

    def begins(self) -> Reading[bool]:
        return self._cursor.sees(self._opening, self._tail)

    def members(self, tool: Signature) -> Reading[None]:
        """Reads a call's arguments, and gives them without the braces around them."""
        cursor = self._cursor
        self._given = {}
        while (yield from cursor.expect(self._opening)):
            self._key_at = cursor.at
            key, tag = yield from self._key()
            if not tag:
                raise UnfinishedError
            start = cursor.at
            if key in self._given and not tool.is_enforced:  # a repeat is dropped, and a second value is no answer
                yield from self._text(tool, ignore)
                if cursor.slice(start, cursor.at) != cursor.slice(*self._given[key]):
                    raise UnfinishedError
                continue
            label = f"{as_json(key)}: "
            self._emit(f", {label}" if self._given else label)
            self._given[key] = (start, start)
            yield from self._value(tool, self._parameter(tool, key, tag), label)
            self._given[key] = (start, cursor.at)
        if not ((yield from cursor.sees(*self._ends)) or (yield from cursor.is_over())):
            raise UnfinishedError

    def _key(self) -> Reading[tuple[str, str]]:
        """Reads the rest of a key's tag. Gives the key, and which tag it was, or "" for none."""
        key = (yield from self._cursor.run(self._key_characters)).strip()
        for tag in filter(None, (self._tags.key, self._tags.json_key)):
            if (yield from self._cursor.expect(tag.partition(KEY)[2])):
                if tag.endswith("\n"):
                    yield from self._cursor.skip("\n")
                return key, tag
        return key, ""

    def _parameter(self, tool: Signature, key: str, tag: str) -> Parameter:
        """What a value can be, by the schema and then by what its tag says."""
        parameter = tool.parameters.get(key, tool.further)
        if not self._tags.json_key:
            return parameter if parameter.types else Parameter(_STRING)
        types = parameter.types or frozenset(TYPES)
        return Parameter((types - _STRING if tag == self._tags.json_key else types & _STRING) or types)

    def _value(self, tool: Signature, parameter: Parameter, label: str) -> Reading[None]:
        cursor = self._cursor
        start = cursor.at
        if "string" in parameter.types:
            is_string = not (yield from self._may_be_other(parameter))
        elif is_string := (yield from cursor.sees("[", "{")):  # unless it proves to be JSON
            reader = LiteralReader(cursor, JSON, self._emit, [self._tags.end])
            with suppress(UnfinishedError):
                yield from cursor.spaces()
                yield from reader.value()
                rest: list[str] = []
                yield from self._text(tool, rest.append)
                if not "".join(rest).strip():
                    return
            if cursor.is_cut and cursor.at == cursor.size:
                raise UnfinishedError
            # What has been sent cannot be taken back. The key is given again, since the last value counts in JSON.
            self._emit(f"{reader.completion}, {label}")
            cursor.at = start
        if is_string:
            self._emit('"')
            yield from self._text(tool, lambda text: self._emit(escaped(text)))
            self._emit('"')
        else:
            parts: list[str] = []
            yield from self._text(tool, parts.append)
            self._emit(self._typed("".join(parts), parameter))

    def _may_be_other(self, parameter: Parameter) -> Reading[bool]:
        """Whether a value that may be a string begins as one of its other types does."""
        cursor = self._cursor
        start = cursor.at
        words = (word + after for word, name in self._tags.words.items() if name in parameter.types for after in "\n<")
        for beginning in (*words, *(first for name in parameter.types for first in _FIRST_CHARACTERS.get(name, ""))):
            if (yield from cursor.skip(beginning)):
                cursor.at = start
                return True
        return False

    def _typed(self, text: str, parameter: Parameter) -> str:
        """A whole value as JSON. One that is not of its type stays a string, for the client to refuse."""
        if "string" not in parameter.types:
            return as_json(text) if (word := word_as_json(text.strip())).startswith('"') else word
        if text not in parameter.strings:
            if self._tags.words.get(text) in parameter.types:
                return word_as_json(text)
            with suppress(JsonError):
                name = type_of(JsonReader().read(text.encode()))
                if name in _FIRST_CHARACTERS and allows(parameter.types, name) and text == text.strip():
                    return text
        return as_json(text)

    def _text(self, tool: Signature, take: Take) -> Reading[None]:
        """Hands over a value's text, and moves past its end tag."""
        cursor = self._cursor
        end_tags = spellings(self._tags.end)
        others = () if tool.is_enforced else (*spellings(self._opening), *self._tails)
        end = None  # where the pairing of tags says that the value ends, once that has been looked up
        holds_end_tag = False
        while found := (yield from cursor.until((*end_tags, *others), take, drop_partial=True)):
            start = cursor.at - len(found)
            if found in end_tags:
                if tool.is_enforced or ((yield from self._can_end_value()) and not (yield from self._ends_again())):
                    return
                holds_end_tag = True
            else:
                end = (yield from self._paired_end()) if end is None else end
                if end > start:
                    cursor.at = end
                elif (yield from self._lacks_end_tag(tool, found)):
                    if holds_end_tag:  # with stray text after it, perhaps
                        break
                    cursor.at = start
                    return
            take(cursor.slice(start, cursor.at))
        raise UnfinishedError

    def _can_end_value(self) -> Reading[bool]:
        """Whether another key or the end of the call comes next, as far as the text goes."""
        self._cursor.ran_out = False
        return (yield from self._cursor.sees(self._opening, *self._ends)) or self._cursor.ran_out

    def _ends_again(self) -> Reading[bool]:
        """Whether another end tag, with real markup after it, comes before any key. Then the first was only quoted."""
        cursor = self._cursor
        start = cursor.at
        end = self._tags.end.strip()
        found = yield from cursor.until((self._opening.strip(), end), ignore)
        ends_again = found == end and (yield from cursor.sees(self._opening, *self._ends))
        cursor.at = start
        return ends_again

    def _lacks_end_tag(self, tool: Signature, found: str) -> Reading[bool]:
        """Whether a tag that was found in a value shows that the model left that value's end tag out."""
        cursor = self._cursor
        start = cursor.at
        if found in self._tails:
            is_last = (yield from cursor.sees(*self._ends)) or (yield from cursor.is_over())
            return is_last and not cursor.is_cut and self._key_at not in self._paired
        # It must be written just as the format has it, and name a parameter that would otherwise be missing.
        key, _ = yield from self._key()
        is_exact = found + cursor.slice(start, cursor.at) in (tag.replace(KEY, key) for tag in self._tags.markup)
        cursor.at = start
        return is_exact and key in tool.parameters and key not in self._given and start not in self._given_again

    def _paired_end(self) -> Reading[int]:
        """Where the present value ends if the tags inside it pair up, as in an example of a call. Else 0."""
        cursor = self._cursor
        start = cursor.at
        if self._key_at >= self._scanned:  # no text is scanned twice
            yield from self._pair_tags()
        if end := self._paired.get(self._key_at, 0):
            cursor.at = end
            yield from cursor.expect(self._tags.end)
            end = end if (yield from self._can_end_value()) else 0
        cursor.at = start
        return end

    def _pair_tags(self) -> Reading[None]:
        """Looks ahead from the present key, until its tag is closed or the reply ends."""
        cursor = self._cursor
        cursor.at = self._key_at
        unclosed = [self._key_at]
        latest: dict[str, int] = {}
        opening = self._opening.strip()
        tail = self._tail.strip()
        while unclosed and (found := (yield from cursor.until((opening, tail, *spellings(self._tags.end)), ignore))):
            if found == opening:
                unclosed.append(cursor.at)
                key = yield from cursor.run(self._key_characters)
                cursor.at = unclosed[-1]
                self._given_again.add(latest.get(key, 0))
                latest[key] = cursor.at
            elif found == tail:
                latest = {}
            else:
                self._paired[unclosed.pop()] = cursor.at - len(found)
        self._scanned = cursor.at
