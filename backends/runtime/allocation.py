"""Makes the caches of a loaded model, and says what the engine may then ask of it."""

import logging
import math
from collections.abc import Sequence

from ..errors import StartupError
from ..interface import CacheGroup, Limits, LoadConfig
from .plan import ModelPlan
from .runner import Runner
from .sizing import CacheRoom, beside_states, plan_cache, plan_states

logger = logging.getLogger(__name__)


def allocate(
    config: LoadConfig, plan: ModelPlan, runners: Sequence[Runner], max_sequences: int, spared: int | None = None
) -> Limits:
    """Sizes and makes the KV caches of the model and of any draft model, which shares its device and its tables.

    They leave `spared` bytes of each device free, or else take the device's usual share of what is free. Beside other
    models, they take their part of that.
    """
    runner, *drafts = runners
    model = runner.model
    ops = model.ops
    own, *others = runner.cache_rooms()
    for draft in drafts:
        block_bytes = tuple(map(sum, zip(own.block_bytes, draft.model.block_bytes, strict=True)))
        own = CacheRoom(min(own.free, draft.free_memory()), block_bytes)
    if ops.in_host_memory and (promised := host_cache_bytes(config)):
        own = own._replace(free=own.free - promised)
        if own.free <= 0:
            raise StartupError("the weights and --kv-offloading-size leave no room for a KV cache; lower it")
    rooms = [own, *others]
    share = ops.cache_share
    if spared is not None:
        rooms = [room._replace(free=room.free - spared) for room in rooms]
        share = 1
        if any(room.free <= 0 for room in rooms):
            raise StartupError("the weights and a step leave no room for a KV cache; raise --gpu-memory-utilization")
    if budget := config.cache_budget:
        most, part = budget.offer(rooms[0].free, share)
        if not most or not (part or config.kv_cache_tokens):
            raise StartupError("the other models leave no room for a KV cache; lower their --kv-cache-tokens")
        rooms = [rooms[0]._replace(free=most)]
        share = share if config.kv_cache_tokens else part / most
    states = 0
    state_table = []  # the size of the last group, in a model that has one for states
    if model.architecture.is_recurrent:
        states, max_sequences = plan_states(config, max_sequences, rooms, share)
        state_table = [1 + states]  # with the empty one
        logger.info("recurrent states: %d, %.0f MiB", states, states * own.block_bytes[-1] / 2**20)
        rooms = [beside_states(room, 1 + states, share) for room in rooms]
    sequences = max_sequences
    if budget and plan.whole_prompts:  # it keeps no prompt past its step, so two steps' worth is all that it can use
        sequences = min(sequences, math.ceil(2 * (runner.max_tokens + sequences * ops.block_size) / plan.length))
    cache = plan_cache(
        config,
        windows=plan.held_windows,
        length=plan.length,
        sequences=sequences,
        max_tokens=runner.max_tokens,
        block_size=ops.block_size,
        rooms=rooms,
        share=share,
    )
    for each in runners:
        each.allocate([*cache.blocks, *state_table])
    if budget:
        budget.take(own.cost([*cache.blocks, *state_table]))
    groups = tuple(CacheGroup(blocks, *window) for blocks, window in zip(cache.blocks, model.windows, strict=True))
    logger.info("KV cache: %s, %.0f MiB", _describe(groups, ops.block_size), rooms[0].cost(cache.blocks) / 2**20)
    return Limits(
        vocab_size=model.architecture.vocab_size,
        max_model_len=cache.length,
        max_num_seqs=max_sequences,
        max_num_batched_tokens=cache.max_tokens,
        block_size=ops.block_size,
        cache_groups=groups,
        precision=ops.coarsest_precision,
        whole_prompts=plan.whole_prompts,
        states=states,
    )


def host_cache_bytes(config: LoadConfig) -> int:
    """What the second tiers of this process's models may come to hold. The system counts it as free until then."""
    return config.cache_budget.host_cache_bytes if config.cache_budget else config.host_cache_bytes


def _describe(groups: Sequence[CacheGroup], block_size: int) -> str:
    widest, *rest = sorted(groups, key=lambda group: (-group.blocks, group.window or 0))
    narrower = (f" ({group.blocks * block_size} in layers with a window of {group.window})" for group in rest)
    return f"{widest.blocks * block_size} tokens{''.join(narrower)}"
