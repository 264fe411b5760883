"""How many KV blocks to allocate, and the context length that they allow."""

import logging
import math

from .errors import StartupError
from .interface import LoadConfig

logger = logging.getLogger(__name__)


def context_length(config: LoadConfig, trained_length: int) -> int:
    if config.max_model_len is not None and config.max_model_len > trained_length:
        raise StartupError(f"--max-model-len {config.max_model_len} exceeds the model's limit of {trained_length}")
    return config.max_model_len or trained_length


def plan_cache(
    config: LoadConfig, *, length: int, sequences: int, block_size: int, block_bytes: int, free: int, share: float
) -> tuple[int, int]:
    """The number of blocks and the context length. Unless told a size, the cache takes `share` of `free` bytes."""
    if config.kv_cache_tokens is None:
        blocks = min(int(free * share) // block_bytes, sequences * math.ceil(length / block_size))
    else:
        blocks = math.ceil(config.kv_cache_tokens / block_size)
    if blocks == 0 or blocks * block_bytes > free:
        raise StartupError(
            f"a KV cache of {max(blocks, 1) * block_size} tokens needs {max(blocks, 1) * block_bytes / 2**20:.0f} MiB, "
            f"and {free / 2**20:.0f} MiB are free; lower --kv-cache-tokens or use a smaller model"
        )
    tokens = config.kv_cache_tokens or blocks * block_size
    if tokens < length:
        if config.max_model_len is not None:
            raise StartupError(
                f"--max-model-len {length} does not fit a KV cache of {tokens} tokens; "
                "lower it, or raise --kv-cache-tokens"
            )
        logger.warning("the context shrinks from %d to %d tokens to fit the KV cache", length, tokens)
    return blocks, min(length, tokens)
