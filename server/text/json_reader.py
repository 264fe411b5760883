"""Decodes clients' JSON. That holds the GIL, even off the event loop, so what it would build is counted first."""

import math
from collections import Counter
from itertools import accumulate
from typing import Any

import msgspec

MAX_DEPTH = 64
MAX_CONTAINERS = 100_000
MAX_MEMBERS = 200_000
MAX_STRINGS = 400_000
MAX_VALUES = 400_000
MAX_FRACTIONS = 65_536
MAX_DIGITS = 400  # enough for the largest double, written out

_SCANNED_AT_ONCE = 2**17  # bytes
_DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
_ALL_BUT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


class JsonError(ValueError):
    """A text is not acceptable JSON. The message completes a sentence about the text, as in "the body ..."."""


class JsonReader:
    """Measures and decodes JSON. All the texts that one reader takes share its limits."""

    def __init__(self, max_values: int = MAX_VALUES) -> None:
        self._max_values = max_values
        self._counts: Counter[str] = Counter()

    @property
    def values(self) -> int:
        """How many keys and values have been measured."""
        return self._counts["values"] + self._counts["object members"]

    def read(self, data: bytes) -> Any:
        self.measure(data)
        return self.decode(data)

    def measure(self, data: bytes | bytearray) -> None:
        """Hold a text against the limits, without decoding it."""
        structure = self._without_strings(data)
        containers = structure.count(b"[") + structure.count(b"{")
        self._count("objects and arrays", containers, MAX_CONTAINERS)
        self._count("object members", structure.count(b":"), MAX_MEMBERS)
        self._count("values", structure.count(b",") + containers, self._max_values)
        if containers > MAX_DEPTH and _depth(structure, containers) > MAX_DEPTH:
            raise JsonError(f"is nested more than {MAX_DEPTH} levels deep")
        if b"0" * (MAX_DIGITS + 1) in structure.translate(_DIGITS_AS_ZEROS):
            raise JsonError(f"holds a number of more than {MAX_DIGITS} digits")

    def decode(self, data: bytes | bytearray) -> Any:
        """Decode a text that has been measured."""
        try:
            return msgspec.json.Decoder(float_hook=self._fraction).decode(data)
        except msgspec.ValidationError as error:  # how it passes on what `_fraction` raises
            raise JsonError(str(error)) from None
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise JsonError(f"is not valid JSON: {error}") from None

    def _without_strings(self, data: bytes | bytearray) -> bytes:
        """The text outside its strings, where every bracket, colon and comma is structure.

        With escaped backslashes and quotes removed, splitting at quotes gives stretches that are in turn outside and
        inside a string. The count of quotes so far says which comes first in each part.
        """
        kept: list[bytes] = []
        quotes = 0
        escape = b""  # a backslash that ended the last part
        for start in range(0, len(data), _SCANNED_AT_ONCE):
            part = (escape + data[start : start + _SCANNED_AT_ONCE]).replace(b"\\\\", b"").replace(b'\\"', b"")
            escape = b"\\" if part.endswith(b"\\") else b""
            stretches = part.split(b'"')
            kept.append(b"".join(stretches[quotes % 2 :: 2]))
            self._count("strings", (quotes % 2 + len(stretches) - 1) // 2, MAX_STRINGS)
            quotes += len(stretches) - 1
        return b"".join(kept)

    def _fraction(self, text: str) -> float:
        """Count and parse a float. msgspec's own parser takes 20 microseconds for a number such as 1e308."""
        self._count("numbers with a fraction or an exponent", 1, MAX_FRACTIONS)
        if math.isinf(number := float(text)):
            raise JsonError("is not valid JSON: a number is out of range")
        return number

    def _count(self, what: str, count: int, limit: int) -> None:
        self._counts[what] += count
        if self._counts[what] > limit:
            raise JsonError(f"holds more than {limit} {what}")


def _depth(structure: bytes, containers: int) -> int:
    brackets = structure.translate(None, _ALL_BUT_BRACKETS)[: 2 * containers]  # any more would be unmatched
    return max(accumulate(1 if bracket in b"[{" else -1 for bracket in brackets))
