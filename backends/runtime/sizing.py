"""How many KV blocks to allocate, and the context and chunk lengths that they allow."""

import logging
import math
from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from ..errors import StartupError
from ..interface import LoadConfig
from ..model import Window

logger = logging.getLogger(__name__)

# A windowed group gets at least this share of the widest group's blocks. Long contexts would need even less, but short
# ones need as many there as anywhere, and so does keeping a prefix cached.
_LEAST_SHARE = 1 / 6
_RAGGED_BLOCKS = 2  # a window starts and ends partway through blocks, and so do the sink tokens
# A running sequence needs two recurrent states at times. The rest of its share are snapshots for the prefix cache.
_NEEDED_STATES = 2
_AMPLE_STATES = 4
_LEAST_AMPLE_STATES = 32  # since even one caller at a time has several conversations


class CacheRoom(NamedTuple):
    """The memory that one device has for the KV cache."""

    free: int
    block_bytes: tuple[int, ...]  # what a block of each cache group takes there

    def cost(self, blocks: Sequence[int]) -> int:
        return sum(count * size for count, size in zip(blocks, self.block_bytes, strict=True))


class CachePlan(NamedTuple):
    blocks: tuple[int, ...]  # of each cache group
    length: int  # of the longest context
    max_tokens: int  # in a step


def context_length(config: LoadConfig, trained_length: int) -> int:
    if config.max_model_len is not None and config.max_model_len > trained_length:
        raise StartupError(f"--max-model-len {config.max_model_len} exceeds the model's limit of {trained_length}")
    return config.max_model_len or trained_length


def plan_states(config: LoadConfig, sequences: int, rooms: Sequence[CacheRoom], share: float) -> tuple[int, int]:
    """How many recurrent states to allocate beside the empty one, and how many sequences they allow.

    A state is the last kind of block in each of `rooms`. States take up to half of `share` of what is free, unless
    `--max-num-seqs` needs more.
    """
    tightest = max(rooms, key=lambda room: room.block_bytes[-1] / max(room.free, 1))
    size = tightest.block_bytes[-1]
    fitting = int(tightest.free * share) // size - 1
    needed = _NEEDED_STATES * (config.max_num_seqs or 1)
    if needed > fitting:
        raise StartupError(
            f"the recurrent states of {needed // _NEEDED_STATES} sequence(s) need {(needed + 1) * size / 2**20:.0f} "
            f"MiB, and the cache has {tightest.free * share / 2**20:.0f}; lower --max-num-seqs or use a smaller model"
        )
    states = max(min(max(_AMPLE_STATES * sequences, _LEAST_AMPLE_STATES), fitting // 2), needed)
    if states < _NEEDED_STATES * sequences:
        sequences = states // _NEEDED_STATES
        logger.warning("there is room for the recurrent states of only %d sequences at once", sequences)
    return states, sequences


def beside_states(room: CacheRoom, states: int, share: float) -> CacheRoom:
    """The room for KV blocks alone. The states come out of the `share` of it that the cache may take."""
    return CacheRoom(room.free - math.ceil(states * room.block_bytes[-1] / share), room.block_bytes[:-1])


def plan_cache(
    config: LoadConfig,
    *,
    windows: Sequence[Window],
    length: int,
    sequences: int,
    max_tokens: int,
    block_size: int,
    rooms: Sequence[CacheRoom],
    share: float,
) -> CachePlan:
    """Sizes the cache, and cuts the context or the step down to what it can hold.

    It takes the memory of `--kv-cache-tokens` tokens in every layer, or else `share` of what is free.
    """
    rooms = [room for room in rooms if any(room.block_bytes)]  # a pipeline's stage may have no attention
    held = [min(size + sink_tokens, length) if size else length for size, sink_tokens in windows]  # by one sequence
    ragged = _RAGGED_BLOCKS if max(held) < length else 0  # not counted as usable
    ample = sequences * math.ceil(length / block_size) + ragged
    # `even` is the number of blocks that each group would have if all had the same.
    if config.kv_cache_tokens is None:
        budgets = [int(room.free * share) for room in rooms]
        even = min(ample, *(budget // sum(room.block_bytes) for budget, room in zip(budgets, rooms, strict=True)))
    else:
        even = math.ceil(config.kv_cache_tokens / block_size) + ragged
        budgets = [even * sum(room.block_bytes) for room in rooms]
    _require_room(rooms, max(even, ragged + 1), block_size, has_any=even > ragged)

    def shared_out(widest: int) -> tuple[int, ...]:
        """Each group's blocks if the widest had that many. None has fewer than one sequence needs for a full step."""
        shares = [math.ceil(widest * max(tokens / max(held), _LEAST_SHARE)) for tokens in held]
        least = [math.ceil((tokens + max_tokens) / block_size) + _RAGGED_BLOCKS for tokens in held]
        return tuple(min(max(pair), widest, max(ample, even)) for pair in zip(shares, least, strict=True))

    def overflows(widest: int) -> bool:
        return any(room.cost(shared_out(widest)) > budget for room, budget in zip(rooms, budgets, strict=True))

    # The widest group gets the most blocks at which no device overflows.
    blocks = shared_out(bisect_left(range(math.ceil((even + 1) / _LEAST_SHARE)), True, key=overflows) - 1)
    room_tokens = (max(blocks) - ragged) * block_size
    tokens = config.kv_cache_tokens + (max(blocks) - even) * block_size if config.kv_cache_tokens else room_tokens
    if tokens >= length:
        return CachePlan(blocks, length, max_tokens)
    if tokens >= max(held):  # every layer slides, so any context fits if a step's tokens fit beside the window
        return CachePlan(blocks, length, min(max_tokens, room_tokens - max(held) + 1))
    if config.attention_window is not None:
        raise StartupError(
            f"a KV cache of {tokens} tokens cannot hold a window of {config.attention_window} and "
            f"{config.sink_tokens} sink tokens; raise --kv-cache-tokens to {max(held)}, or lower --attention-window"
        )
    if config.max_model_len is not None:
        raise StartupError(
            f"--max-model-len {length} does not fit a KV cache of {tokens} tokens; lower it, or raise --kv-cache-tokens"
        )
    logger.warning("the context shrinks from %d to %d tokens to fit the KV cache", length, tokens)
    return CachePlan(blocks, tokens, max_tokens)


def _require_room(rooms: Sequence[CacheRoom], blocks: int, block_size: int, *, has_any: bool) -> None:
    tightest = min(rooms, key=lambda room: room.free / sum(room.block_bytes))
    needed = blocks * sum(tightest.block_bytes)
    if needed > tightest.free or not has_any:
        raise StartupError(
            f"a KV cache of {blocks * block_size} tokens needs {needed / 2**20:.0f} MiB, "
            f"and {tightest.free / 2**20:.0f} MiB are free; lower --kv-cache-tokens or use a smaller model"
        )
