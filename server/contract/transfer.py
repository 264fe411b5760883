"""The clause for KV that moves. The reference is the other side, so any two backends that pass can exchange it."""

import asyncio

import numpy as np

from ...backends.kv import Rows, convert
from ..engine.prefix import Prefix
from .rig import NotApplicableError, Rig, require

# Of a typical row, relative to its length. Rounding stays well below it, and values in wrong places give about 1.4.
_MOST_ERROR = 0.7


async def kv_transfer(rig: Rig) -> str:
    length = 2 * rig.limits.block_size + 9
    exported, error = await _export(rig, rig.random_prompt(length))
    imported = await _import(rig, rig.random_prompt(length))
    return f"{exported} tokens out in {rig.limits.cache_dtype}, off by {error:.2g}; {imported} in"


async def _export(rig: Rig, prompt: list[int]) -> tuple[int, float]:
    """What the backend has computed must be what the reference computes. Gives the tokens, and the largest error."""
    job = rig.job(prompt, max_tokens=1)
    await rig.complete(job)
    with rig.engine.prefix(job) as prefix:
        if not (end := prefix.cached):
            raise NotApplicableError("the limits allow no prompt that fills a block")
        groups, state = await asyncio.to_thread(rig.reference.kv, prompt[:end])
        pairs = [
            (await prefix.read_blocks(group, indexes), _rows_of(prefix, groups[group], indexes))
            for group, indexes in enumerate(prefix.needed(end))
            if indexes
        ]
        require(all(read.dtype.name == rig.limits.cache_dtype for read, _ in pairs), "KV is not in `cache_dtype`")
        if rig.limits.states:
            pairs.append((await prefix.read_state(end), state))
    error = max(_error(*pair) for pair in pairs)
    require(error <= min(rig.tolerance, _MOST_ERROR), f"the KV that was read is off by {error:.2g} of its size")
    return end, error


async def _import(rig: Rig, prompt: list[int]) -> int:
    """The reference's KV must come back as it went in, and the backend must go on rightly from it."""
    job = rig.job(prompt)
    with rig.engine.prefix(job) as prefix:
        end = prefix.length
        groups, state = await asyncio.to_thread(rig.reference.kv, prompt[:end])
        lack = prefix.reserve(end)
        for group, indexes in enumerate(lack.blocks):
            if indexes:
                rows = _rows_of(prefix, groups[group], indexes)
                await prefix.write_blocks(group, indexes, rows)
                back = await prefix.read_blocks(group, indexes)
                require(np.array_equal(back, convert(rows, rig.limits.cache_dtype)), "KV changed on its way in and out")
        if lack.state:
            await prefix.write_state(end, state)
        (trial,) = await rig.run(job)
    require(trial.output.cached_tokens == end, f"{trial.output.cached_tokens} of {end} imported tokens were used")
    return end


def _rows_of(prefix: Prefix, rows: Rows, indexes: list[int]) -> Rows:
    return rows[np.isin(np.arange(len(rows)) // prefix.block_size, indexes)]


def _error(rows: Rows, expected: Rows) -> float:
    """The median of the rows', since rounding can change a few tokens' experts."""
    require(rows.shape == expected.shape, f"KV of {list(rows.shape)} was read in place of {list(expected.shape)}")
    errors = np.linalg.norm(rows.astype(np.float32) - expected, axis=1) / np.linalg.norm(expected, axis=1)
    return float(np.nan_to_num(np.median(errors), nan=np.inf))
