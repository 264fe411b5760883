"""From tokens to text, as they arrive."""

import codecs

from .tokenizer import Tokenizer


class Detokenizer:
    """Turns tokens into text one at a time, holding back the bytes of an unfinished character.

    Some tokenizers put a space before a text's first word. With `starts_text`, it is taken off again.
    """

    def __init__(self, tokenizer: Tokenizer, *, starts_text: bool) -> None:
        self._tokenizer = tokenizer
        self._strip = starts_text and tokenizer.strips_leading_space
        self._unfinished = b""

    def push(self, token: int) -> str:
        data = self._unfinished + self._tokenizer.bytes_of(token)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        if self._strip and text:
            self._strip = False
            return text.removeprefix(" ")
        return text

    def flush(self) -> str:
        text = self._unfinished.decode(errors="replace")
        self._unfinished = b""
        return text
