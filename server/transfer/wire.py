"""What workers send each other. All of it is signed, and nothing is decoded before its signature has been checked."""

import hmac
from typing import Literal, TypeVar

import msgspec
import numpy as np

from ..engine import Job
from ..engine.job import IMAGE_SALT_BYTES

PATH = "/kv_transfer"
TAG_BYTES = 32
MAX_PIECES = 128  # in an order
MAX_ORDER_BYTES = 4096
STATE = -1  # as a piece's group: the recurrent state after `end` tokens

_VERSION = b"\1"

Reason = Literal[
    "untrusted", "expired", "other_model", "other_prompt", "no_room", "unreachable", "timeout", "corrupt", "error"
]


class TransferError(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.reason = reason


class Ticket(msgspec.Struct, frozen=True):
    """Says where a request's prompts are on offer. Clients can read it."""

    id: bytes
    url: str
    expires: float  # since the epoch
    identity: str  # `Limits.cache_identity`
    dtype: str  # of the blocks' rows
    block_size: int
    ends: dict[bytes, int]  # by a prompt's fingerprint: how many of its leading tokens are on offer


class Piece(msgspec.Struct, frozen=True, array_like=True):
    """One cache group's rows for tokens `start` to `end`."""

    group: int
    start: int
    end: int


class Order(msgspec.Struct, frozen=True):
    """Asks for pieces of one prompt. The answer is each piece's bytes and then its tag, so it states no length."""

    ticket: bytes
    fingerprint: bytes
    nonce: bytes
    pieces: list[Piece]
    is_last: bool  # the offer can then be dropped


Message = TypeVar("Message", Ticket, Order)


class Signer:
    def __init__(self, secret: str) -> None:
        self._key = secret.encode(errors="surrogateescape")

    def seal(self, message: Ticket | Order) -> bytes:
        data = msgspec.msgpack.encode(message)
        return _VERSION + self._tag(type(message).__name__, data) + data

    def open(self, sealed: bytes, kind: type[Message]) -> Message:
        tag, data = sealed[1 : 1 + TAG_BYTES], sealed[1 + TAG_BYTES :]
        if sealed[:1] != _VERSION or not hmac.compare_digest(tag, self._tag(kind.__name__, data)):
            what = kind.__name__.lower()
            raise TransferError("untrusted", f"the {what} is not of this version, or not signed with this secret")
        return msgspec.msgpack.decode(data, type=kind)

    def piece_tag(self, order: Order, number: int, data: memoryview) -> bytes:
        """Ties a piece to its place in one order. It takes long, and lets go of the GIL."""
        return self._tag("Piece", order.nonce, number.to_bytes(4, "little"), data)

    def fingerprint(self, job: Job, salt: str) -> bytes:
        """Covers all that the cache's digests do, whatever the block size.

        `salt` is the one that the client gave. Without prefix caching, each worker makes up the job's own.
        """
        images = [span.start.to_bytes(4, "little") + span.digest[:-IMAGE_SALT_BYTES] for span in job.images]
        tokens = np.asarray(job.prompt, "<i4").tobytes()
        return self._tag("Prompt", salt.encode(errors="surrogatepass"), job.adapter.digest, tokens, *images)

    def _tag(self, purpose: str, *parts: bytes | memoryview) -> bytes:
        mac = hmac.new(self._key, _VERSION, "sha256")
        for part in (purpose.encode(), *parts):
            mac.update(len(part).to_bytes(8, "little"))
            mac.update(part)
        return mac.digest()
