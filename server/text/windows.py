"""Tokenizes a long text a window at a time, with the same result as all at once.

The library takes up to 600 bytes for each character, and cannot be interrupted. So windows overlap, and are joined
where both give the very same tokens. The one difference is with a Unigram model, which may split a run of a thousand
like characters at other places.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import tokenizers

from ...backends.machine.threads import check_interrupt

WINDOW = 2**16  # characters
MAX_WINDOW = 2**18
_OVERLAP = 2**11  # of which the middle half is compared, since a cut can change the tokens near it


class UnbrokenTextError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"holds a word of more than {WINDOW} characters, which is too long to tokenize")


class Window:
    def __init__(self, tokenizer: tokenizers.Tokenizer, text: str, start: int, size: int) -> None:
        check_interrupt()
        self.start = start
        self.size = size
        # Only the batch call releases the GIL.
        self._encoding = tokenizer.encode_batch([text[start : start + size]], add_special_tokens=False)[0]
        self.ids: list[int] = self._encoding.ids

    def characters(self, index: int) -> slice:
        """Where a token lies in the whole text."""
        begin, end = self._encoding.token_to_chars(index) or (0, 0)  # only padding has none
        return slice(self.start + begin, self.start + end)

    def tokens_in(self, begin: int, end: int) -> range:
        """The indices of the tokens that touch those characters of the whole text."""
        first = bisect_right(self._indices, begin, key=lambda index: self.characters(index).stop)
        return range(first, bisect_left(self._indices, end, first, key=lambda index: self.characters(index).start))

    def placed(self, indices: range) -> list[tuple[int, slice]]:
        return [(self.ids[index], self.characters(index)) for index in indices]

    @cached_property
    def _indices(self) -> range:
        return range(len(self.ids))


class Run(NamedTuple):
    """The next tokens of a text."""

    window: Window
    indices: range


def token_runs(tokenizer: tokenizers.Tokenizer, text: str, limit: int) -> Iterator[Run]:
    """A text's tokens, in order. They stop within a window of passing `limit`."""
    window = Window(tokenizer, text, 0, WINDOW)
    first = 0  # of the window's tokens, those before this one belong to the last run
    while (end := window.start + window.size) < len(text):
        seam = (end - _OVERLAP * 3 // 4, end - _OVERLAP // 4)
        ours = window.tokens_in(*seam)
        run = Run(window, range(first, ours.start))
        if len(run.indices) > limit:
            yield run
            return
        following = Window(tokenizer, text, _token_start(window, end - _OVERLAP), WINDOW)
        theirs = following.tokens_in(*seam)
        if window.placed(ours) == following.placed(theirs):
            yield run
            limit -= len(run.indices)
            window = following
            first = theirs.start
        else:
            window = _wider(tokenizer, text, window, first)
    yield Run(window, range(first, len(window.ids)))


def _wider(tokenizer: tokenizers.Tokenizer, text: str, window: Window, first: int) -> Window:
    """The window at twice its size, for when it and the next disagree on the tokens where they overlap."""
    if window.size >= MAX_WINDOW:
        raise UnbrokenTextError
    wider = Window(tokenizer, text, window.start, 2 * window.size)
    if wider.ids[:first] != window.ids[:first]:  # the last run no longer leads up to it
        raise UnbrokenTextError
    return wider


def _token_start(window: Window, near: int) -> int:
    """Where the token at character `near` starts. A window that begins there splits a long run as the last one did."""
    touching = window.tokens_in(near, near + 1)
    return max(window.characters(touching.start).start, near - _OVERLAP) if touching else near
