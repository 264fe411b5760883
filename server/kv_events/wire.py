"""vLLM's events. They are maps, since vllm-router takes no others, and it refuses a field that it does not know."""

import time
from collections.abc import Sequence

import msgspec


class BlockStored(msgspec.Struct, tag=True):
    block_hashes: list[int]  # of a run of blocks, each the parent of the next
    parent_block_hash: int | None
    token_ids: list[int]
    block_size: int
    lora_id: int | None
    medium: str
    lora_name: str | None


class BlockRemoved(msgspec.Struct, tag=True):
    block_hashes: list[int]
    medium: str


class AllBlocksCleared(msgspec.Struct, tag=True):
    pass


Event = BlockStored | BlockRemoved | AllBlocksCleared

DEVICE = "GPU"  # whatever the backend, since routers know no other name for the first tier
HOST = "CPU"


def encode(events: Sequence[Event]) -> bytes:
    return msgspec.msgpack.encode((time.time(), events, 0))  # the last is the data-parallel rank
