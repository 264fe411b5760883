"""How many KV blocks to allocate, and the context and chunk lengths that they allow."""

import logging
import math
from collections.abc import Sequence

from ..errors import StartupError
from ..interface import LoadConfig

logger = logging.getLogger(__name__)


def context_length(config: LoadConfig, trained_length: int) -> int:
    if config.max_model_len is not None and config.max_model_len > trained_length:
        raise StartupError(f"--max-model-len {config.max_model_len} exceeds the model's limit of {trained_length}")
    return config.max_model_len or trained_length


def plan_cache(
    config: LoadConfig,
    *,
    spans: Sequence[tuple[int | None, int]],
    length: int,
    sequences: int,
    chunk: int,
    block_size: int,
    block_bytes: int,
    free: int,
    share: float,
) -> tuple[int, int, int]:
    """Blocks, context length and tokens to a step. Unless told a size, the cache takes `share` of `free` bytes.

    `spans` holds each cache group's window and sinks.
    """
    # The tokens that one sequence must hold at once, where every layer has a window.
    held = max(length if window is None else min(window + sinks, length) for window, sinks in spans)
    # A window starts and ends partway through blocks, and so do the sinks. That room is not counted as usable.
    ragged = 2 if held < length else 0
    if config.kv_cache_tokens is None:
        blocks = min(int(free * share) // block_bytes, sequences * math.ceil(length / block_size) + ragged)
    else:
        blocks = math.ceil(config.kv_cache_tokens / block_size) + ragged
    if blocks <= ragged or blocks * block_bytes > free:
        least = max(blocks, ragged + 1)
        raise StartupError(
            f"a KV cache of {least * block_size} tokens needs {least * block_bytes / 2**20:.0f} MiB, "
            f"and {free / 2**20:.0f} MiB are free; lower --kv-cache-tokens or use a smaller model"
        )
    tokens = config.kv_cache_tokens or (blocks - ragged) * block_size
    if tokens >= length:
        return blocks, length, chunk
    if tokens >= held:
        return blocks, length, min(chunk, (blocks - ragged) * block_size - held + 1)
    if config.attention_window is not None:
        raise StartupError(
            f"a KV cache of {tokens} tokens cannot hold a window of {config.attention_window} and "
            f"{config.sink_tokens} sink tokens; raise --kv-cache-tokens to {held}, or lower --attention-window"
        )
    if config.max_model_len is not None:
        raise StartupError(
            f"--max-model-len {length} does not fit a KV cache of {tokens} tokens; lower it, or raise --kv-cache-tokens"
        )
    logger.warning("the context shrinks from %d to %d tokens to fit the KV cache", length, tokens)
    return blocks, tokens, chunk
