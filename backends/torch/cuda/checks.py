"""Checks at load of what only the Triton kernels do, beyond those that `SelfCheck` has for every backend."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ...model import AttentionShape, Router, Routing
from ...runtime.synthetic import TRIAL_SEQUENCES, synthetic_batch, trial_batch, trial_shape
from ..attention import PortableAttention
from ..ops import TorchOps
from .attention import TritonAttention
from .rowwise import TritonRotary

_LONG_CONTEXT = 560  # enough to be split, and to take the unmasked loop through all of its pipeline's stages


def router_agrees(ops: TorchOps, fused: Router, portable: Router, routing: Routing) -> bool:
    def trial(router: Router) -> list[Tensor]:
        logits = ops.check.random(7, routing.experts)
        choices = router(logits)
        return [choices.shares, ops.take_columns(logits, choices.experts)]  # equal logits may come in any order

    return ops.check.agree("Triton router", routing, lambda: fused, lambda: portable, trial)


def long_context_agrees(
    ops: TorchOps, fused: Callable[[AttentionShape], TritonAttention], shape: AttentionShape
) -> bool:
    """A short prompt after a context that is put straight into the cache, since computing it would take long."""
    plain = replace(trial_shape(shape), window=None, sink_tokens=0, scale=shape.head_size**-0.5)
    tokens = fused(plain).tile_sizes[0] + 1
    blocks = (_LONG_CONTEXT + tokens) // ops.block_size + 1
    batch = synthetic_batch([(_LONG_CONTEXT, tokens)], [range(blocks)[::-1]], groups=1)

    def trial(attention: PortableAttention) -> list[Tensor]:
        attention.allocate(blocks)
        for seed, cache in enumerate(attention.caches):
            cache.flatten(1).copy_(attention.encode(ops.check.random(blocks, cache[0].numel(), seed)))
        queries = ops.check.random(tokens, shape.heads * shape.head_size, seed=2).unflatten(1, (shape.heads, -1))
        return [attention.attend(queries, ops.prepare(batch)).flatten(1)]

    def portable() -> PortableAttention:
        return PortableAttention(plain, ops.block_size, ops.device, ops.dtype)

    return ops.check.agree("Triton attention after a long context", plain, lambda: fused(plain), portable, trial)


def cache_write_agrees(ops: TorchOps, rotary: TritonRotary, shape: AttentionShape) -> bool:
    """`rotate_and_store` against the two kernels that it joins, which have passed their own checks."""
    widths = tuple(heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
    last = min(len(rotary.table), ops.block_size) - 1

    def trial(fused: bool) -> list[Tensor]:
        attention = TritonAttention(replace(shape, group=0), ops.block_size, ops.device, ops.dtype, processors=1)
        attention.allocate(TRIAL_SEQUENCES + 1)
        caches = [cache.zero_().flatten(2) for cache in (attention.keys, attention.values)]
        step = ops.prepare(trial_batch([(last, 1), (last // 2, 1)], ops.block_size))
        queries, keys, values = ops.split(ops.check.random(2, sum(widths)), widths)
        if fused:
            queries = attention.rotate_and_store(rotary, queries, keys, values, step)
        else:
            queries, keys = rotary(queries, keys, step)
            attention.store_kv(keys, values, step)
        return [queries, *map(attention.decode, caches)]

    case = (widths, shape.head_size, rotary.table.shape[1])
    return ops.check.agree("Triton rotary with the cache write", case, lambda: True, lambda: False, trial)
