"""Keeps a user's text from becoming a control token. Only a template's own text may make one."""

import re
import secrets
import sys
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import groupby
from typing import Any

from ...backends.machine.threads import check_interrupt
from ...sampling import InvalidParameterError
from .tokenizer import Prompt, Tokenizer

MAX_DISGUISED = 2**16  # each takes some 50 characters until it is restored
_ROLES = ("system", "developer", "user", "assistant", "tool", "observation", "tool_response")
_SCANNED_AT_ONCE = 2**18  # characters; a search holds the GIL

Variables = dict[str, Any]


class MarkerGuard:
    """Markers in users' text are disguised while the template runs, then restored and encoded as plain text."""

    def __init__(self, tokenizer: Tokenizer, template_source: str) -> None:
        self._tokenizer = tokenizer
        markers = set(tokenizer.markers.values())
        self._markers = re.compile(_any_of(markers) or "(?!)")
        self._longest = max(map(len, markers), default=0)
        self._secret = secrets.token_hex(8)
        self._disguised = re.compile(f"{self._secret}x([0-9a-f]+)x")
        self._password = secrets.token_hex(8)  # never reaches the template, whose errors could show it
        self._vouched = re.compile(f"{self._password}x([0-9a-f]+)x")

        # What a marker can be put together from: its edges, such as < and |, and the name between them.
        ends = {character for marker in markers for character in marker[:1] + marker[-1:]}
        bars = {bar for bar in "|\N{FULLWIDTH VERTICAL LINE}" if any(bar in marker for marker in markers)}
        self._edges = "".join(edge for edge in ends | bars if not (edge.isalnum() or edge.isspace()))
        self._edges_or_markers = re.compile(_any_of({*markers, *self._edges}) or "(?!)")
        # The template may rely on seeing the words that it uses itself, such as `tool_calls` beside [TOOL_CALLS].
        words = re.findall(r"""(?<=\.)\w+|(?<=['"])\w+(?=['"])""", self._markers.sub(" ", template_source))
        self._names = set(map(_letters, markers)) - set(map(_letters, [*_ROLES, *words, "content", ""]))

    def vouch(self, text: str, markers: Collection[str]) -> str:
        """A text for a message's content, in which these markers are to count as the template's own."""
        for marker in markers:
            text = text.replace(marker, f"{self._password}x{marker.encode().hex()}x")
        return text

    def render(self, template: Callable[[Variables], str], variables: Variables) -> str:
        """Run `template` so that every marker in its result is its own.

        A template that joins or edits users' strings can put a marker together from pieces. That shows as a marker
        which goes away when the pieces are blanked, and then the pieces are disguised too.
        """

        def run(variables: Variables) -> str:
            turns = [{**turn, "content": _decoded(self._vouched, turn["content"])} for turn in variables["messages"]]
            return template({**variables, "messages": turns})

        disguised = self._disguise(variables, self._markers, set())
        rendered = run(disguised)
        blanked = _with_strings(disguised, self._blank)
        if blanked == disguised or self._markers_in(rendered) == self._markers_in(run(blanked)):
            return rendered
        return run(self._disguise(variables, self._edges_or_markers, self._names))

    def encode(self, rendered: str, limit: int) -> Prompt:
        """The prompt of what `render` gave. Its tokens stop soon after `limit`."""
        in_disguise = sum(len(match[0]) for match in self._disguised.finditer(rendered))
        encoded = self._tokenizer.encode(rendered, limit + in_disguise)
        if encoded.is_partial:
            return Prompt(encoded.ids[: len(encoded.ids) - in_disguise], is_partial=True)

        # Only the stretches between two real markers that hold a disguise or a look-alike are encoded again.
        ids: list[int] = []
        start = 0  # the stretch's first character
        first = 0  # and its first token
        is_suspect = False  # whether it holds a look-alike
        for index, place in [*encoded.markers, (len(encoded.ids), slice(len(rendered), None))]:
            marker = encoded.ids[index : index + 1]
            if marker and self._tokenizer.markers[marker[0]] not in rendered[place]:
                is_suspect |= self._tokenizer.spells(rendered[place], marker[0])  # in wide or capital letters
                continue
            stretch = rendered[start : place.start]
            if is_suspect or self._secret in stretch:
                ids += self._tokenizer.encode_as_text(self._restore(stretch))
            else:
                ids += encoded.ids[first:index]
            ids += marker
            start = place.stop
            first = index + 1
            is_suspect = False
        return Prompt(ids, self._restore(rendered))

    def _disguise(self, variables: Variables, pattern: re.Pattern[str], names: set[str]) -> Variables:
        """The variables, with a disguise for each match of `pattern` in a string, and for each string among `names`."""
        count = 0

        def hidden(text: str) -> str:
            nonlocal count
            count += 1
            if count > MAX_DISGUISED:
                raise InvalidParameterError("messages", f"the messages hold more than {MAX_DISGUISED} control markers")
            return f"{self._secret}x{text.encode().hex()}x"

        def disguise(text: str) -> str:
            if self._is_one_of(names, text):
                return hidden(text)
            parts = []
            position = 0
            for match in self._matches(pattern, text):
                parts += [text[position : match.start()], hidden(match[0])]
                position = match.end()
            return "".join([*parts, text[position:]])

        return _with_strings(variables, disguise)

    def _restore(self, text: str) -> str:
        return _decoded(self._disguised, text)

    def _blank(self, text: str) -> str:
        """A text with question marks for whatever a template could build a marker from."""
        if self._is_one_of(self._names, text):
            return "?" * len(text)
        if len(text) > _SCANNED_AT_ONCE:  # one emoji makes each copy of it four times as large
            text = text.encode("ascii", "replace").decode()
        for edge in self._edges:
            text = text.replace(edge, "?")
        return text

    def _is_one_of(self, names: set[str], text: str) -> bool:
        return bool(names) and len(name := text.strip()) <= self._longest and _letters(name) in names

    def _markers_in(self, text: str) -> list[str]:
        return [sys.intern(match[0]) for match in self._matches(self._markers, text)]

    def _matches(self, pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
        """As `pattern.finditer`, but in short searches, so that none holds the GIL for long."""
        position = 0
        while position < len(text):
            end = position + _SCANNED_AT_ONCE
            match = pattern.search(text, position, end + self._longest)
            if match and match.start() < end:
                yield match
                end = match.end()
            position = end


def _decoded(disguise: re.Pattern[str], text: str) -> str:
    return disguise.sub(lambda match: bytes.fromhex(match[1]).decode(), text)


def _letters(text: str) -> str:
    """What stays of a name however a template tidies it."""
    return "".join(filter(str.isalnum, text)).casefold()


def _with_strings(variables: Variables, change: Callable[[str], str]) -> Variables:
    """The variables, with `change` applied to every string in their values, keys included."""

    def changed(value: Any) -> Any:
        if isinstance(value, str):
            return change(value)
        if isinstance(value, list):
            check_interrupt()
            return [changed(item) for item in value]
        if isinstance(value, dict):
            return {changed(key): changed(item) for key, item in value.items()}
        return value

    return {name: changed(value) for name, value in variables.items()}


def _any_of(words: Iterable[str]) -> str:
    """A pattern that matches any of the words. Shaped as a trie, it scans as fast for a thousand as for one."""
    branches = [
        re.escape(head) + _any_of(word[1:] for word in group) if head else ""
        for head, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1])
    ]
    return f"(?:{'|'.join(branches)})" if len(branches) > 1 else "".join(branches)
