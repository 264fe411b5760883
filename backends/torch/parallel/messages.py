"""What rank 0 and a follower say to each other, and the socket that carries it.

A plain socket, unlike a collective, may idle for ever, and tells each end at once when the other has gone.
"""

import contextlib
import socket
import struct
from collections.abc import Iterator
from dataclasses import fields

import msgspec
import numpy as np

from ...batch import Batch, Ints
from ...kv import Rows
from ...runtime.sizing import CacheRoom
from .holdings import Holding

_LENGTH = struct.Struct("!Q")


class Array(msgspec.Struct, array_like=True):
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def of(cls, array: Ints) -> "Array":
        return cls(array.shape, np.asarray(array, np.int32).tobytes())

    def unpack(self) -> Ints:
        return np.frombuffer(self.data, np.int32).reshape(self.shape).copy()


class Load(msgspec.Struct, tag=True):
    """Answered by `Loaded`."""

    config: bytes  # rank 0's config.json
    commit: str | None  # of rank 0's model
    length: int
    attention_window: int | None
    sink_tokens: int
    has_head: bool


class Loaded(msgspec.Struct, tag=True):
    summary: str  # what every rank must have in common
    part_kinds: tuple[bool, ...]  # see `Stage`
    holding: Holding


class Join(msgspec.Struct, tag=True):
    port: int | None  # of rank 0's store; None under torchrun, which has its own
    max_tokens: int
    max_logit_rows: int


class Measure(msgspec.Struct, tag=True):
    """Answered by `Measured`."""


class Measured(msgspec.Struct, tag=True):
    room: CacheRoom


class Allocate(msgspec.Struct, tag=True):
    """Answered by `Allocated`."""

    blocks: tuple[int, ...]


class Allocated(msgspec.Struct, tag=True):
    pass


class Copy(msgspec.Struct, tag=True):
    copies: Array


class Read(msgspec.Struct, tag=True):
    """Answered by `Part`."""

    group: int
    blocks: Array
    dtype: str


class Part(msgspec.Struct, tag=True):
    """What one rank holds of some blocks' rows."""

    shape: tuple[int, ...]
    dtype: str
    data: bytes

    @classmethod
    def of(cls, rows: Rows) -> "Part":
        return cls(rows.shape, rows.dtype.name, rows.tobytes())

    def unpack(self) -> Rows:
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)


class Write(msgspec.Struct, tag=True):
    group: int
    blocks: Array
    part: Part


class Forward(msgspec.Struct, tag=True):
    arrays: dict[str, Array]

    @classmethod
    def of(cls, batch: Batch) -> "Forward":
        """Grammars and cache salts stay behind: the model reads neither. Pending ids go from device to device."""
        values = {field.name: getattr(batch, field.name) for field in fields(batch)}
        return cls({name: Array.of(value) for name, value in values.items() if isinstance(value, np.ndarray)})

    def unpack(self) -> Batch:
        arrays = {name: array.unpack() for name, array in self.arrays.items()}
        return Batch(**arrays, grammars={}, token_rules={}, cache_salts={}, images={})


class Collect(msgspec.Struct, tag=True):
    """To the first of several stages: take back the hidden states of the oldest `Forward` that is still out."""


class Head(msgspec.Struct, tag=True):
    rows: Array  # of the last `Forward`, or in a pipeline of the last `Collect`


class Stop(msgspec.Struct, tag=True):
    pass


class Failed(msgspec.Struct, tag=True):
    reason: str


_StartUp = Load | Loaded | Join | Measure | Measured | Allocate | Allocated
Message = _StartUp | Copy | Read | Part | Write | Forward | Collect | Head | Stop | Failed
_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return _LENGTH.pack(len(body)) + body


def read_messages(link: socket.socket) -> Iterator[Message]:
    """Yields messages until the other end has gone."""
    with contextlib.suppress(OSError, struct.error), link.makefile("rb") as stream:
        while True:
            (length,) = _LENGTH.unpack(stream.read(_LENGTH.size))
            body = stream.read(length)
            if len(body) < length:
                return
            yield _decoder.decode(body)
