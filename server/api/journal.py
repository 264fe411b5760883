"""A stream's journal: what another worker needs to go on with it. docs/relay.md has the format.

A worker follows each run of events with an entry. The relay keeps the entries, unread, and sends them back.
"""

import binascii
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Literal

import msgspec
from aiohttp import web

from ...backends.machine.threads import check_interrupt
from ...sampling import InvalidParameterError
from ..service import Delta, Request
from ..service.resumption import Portion, Progress, ResumeError, ids_from, new_nonce
from .bodies import JOURNAL_FIELD, translate
from .errors import DrainingError
from .state import EXCHANGE, STATE, keep

# An entry travels as a comment. The empty line before it makes it quick to find, and ends no event.
PREFIX = b"\n:journal "
SUFFIX = b"\n\n"
END = b"end"  # in place of the last entry
MAX_PORTIONS = 2**19  # an entry without any counts as one
MAX_ENTRY_BYTES = 2**20

_encode = msgspec.json.Encoder().encode


class Origin(msgspec.Struct, array_like=True):
    """What is drawn once for a reply. It is a journal's first entry."""

    version: Literal[1]
    nonce: Annotated[str, msgspec.Meta(max_length=32, pattern="^[0-9a-f]+$")]
    created: Annotated[int, msgspec.Meta(ge=0, le=2**53)]

    def ids(self, purpose: str) -> Iterator[str]:
        return ids_from(self.nonce, purpose)


class Entry(msgspec.Struct, array_like=True):
    checksum: int  # of all the text so far
    portions: list[Portion]  # none for a keep-alive, which may be an event too


class Journal:
    def __init__(self, text: str = "") -> None:
        """`text` has the entries so far, with a space between them. Reading it takes time in step with its length."""
        self.is_new = not text
        self.origin = Origin(1, new_nonce(), int(time.time()))
        self._progress: dict[int, Progress] = defaultdict(Progress)
        self._checksum = 0
        first, _, self._unreplayed = text.partition(" ")
        try:
            if first:
                self.origin = msgspec.json.decode(first, type=Origin)
            self._read_progress()
        except (msgspec.DecodeError, UnicodeError):
            raise ResumeError("its journal is damaged, or of another version") from None

    def applied(self, request: Request) -> Request:
        return replace(request, nonce=self.origin.nonce, progress=self._progress)

    def take_entries(self) -> Iterator[Entry]:
        """Those that came with the request, to be replayed."""
        text = self._unreplayed
        self._unreplayed = ""
        return _entries(text)

    def check(self, entry: Entry, deltas: Sequence[Delta]) -> None:
        """Raise unless replaying an entry gave the text that the client has had."""
        if self._add(deltas) != entry.checksum:
            raise ResumeError("this model reads its tokens as another text")

    def opening(self) -> bytes:
        """What a stream begins with, by which the relay knows that this worker keeps a journal."""
        return framed(_encode(self.origin) if self.is_new else b"")

    def entry(self, portions: list[Portion], deltas: Sequence[Delta]) -> bytes:
        return framed(_encode(Entry(self._add(deltas), portions)))

    def _add(self, deltas: Sequence[Delta]) -> int:
        for delta in deltas:
            for piece in delta.pieces:
                self._checksum = binascii.crc_hqx(piece.text.encode(), self._checksum)
        return self._checksum

    def _read_progress(self) -> None:
        count = 0
        for entry in _entries(self._unreplayed):
            check_interrupt()
            count += len(entry.portions) or 1
            if count > MAX_PORTIONS:
                raise ResumeError(f"its journal is over the limit of {MAX_PORTIONS} portions")
            for portion in entry.portions:
                self._progress[portion.index].add(portion)


async def open_journal(http: web.Request, streams: bool | None) -> Journal:
    """The journal of a generating request whose body has been read. One from a relay can be handed over."""
    exchange = EXCHANGE.get()
    text = exchange.journal
    exchange.journal = None
    if text is None:
        return Journal()
    if not isinstance(text, str):
        raise InvalidParameterError(JOURNAL_FIELD, f"{JOURNAL_FIELD} must be a string")
    exchange.is_relayed = True
    state = http.app[STATE]
    if state.handing_over:
        raise DrainingError
    exchange.scope.enter_context(state.relayed(http))
    if not (streams and text):  # the router makes a prefill worker's copy of a stream a whole reply
        return Journal()
    keep(http, len(text))
    return await translate(http, lambda: Journal(text))


def framed(entry: bytes) -> bytes:
    return PREFIX + entry + SUFFIX


def _entries(text: str) -> Iterator[Entry]:
    decode = msgspec.json.Decoder(Entry).decode
    for match in re.finditer("[^ ]+", text):
        if len(match[0]) > MAX_ENTRY_BYTES:
            raise ResumeError(f"an entry of its journal is over the limit of {MAX_ENTRY_BYTES} bytes")
        yield decode(match[0])
