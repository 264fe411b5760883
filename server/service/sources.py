"""Before a request is submitted, brings into the prefix cache what is to be had of its prompts elsewhere."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence, Set
from contextlib import AsyncExitStack, suppress
from dataclasses import replace

from ..engine import Engine, Job
from ..engine.prefix import NoRoomError, Prefix

# Writes what it has of a prefix. It takes a bounded time and handles its own failures, since the rest is computed.
Source = Callable[[Prefix], Awaitable[None]]


async def bring_in(
    engine: Engine,
    jobs: list[Job],
    n: int,
    sources: Sequence[Source],
    scope: AsyncExitStack,
    finished: Set[int] = frozenset(),
) -> tuple[list[Job], list[Prefix]]:
    """Ask each source in turn, for each prompt of `n` jobs. What they bring is held until `scope` ends at the latest.

    Gives the jobs to submit, which keep the digests that this has made, and each prompt's prefix. Nothing is brought
    for a prompt whose jobs are all `finished` already.
    """
    hashed: list[Job] = []
    prefixes = []
    for first in range(0, len(jobs), n):
        digests: list[bytes] = []
        hashed += [replace(job, digests=digests) for job in jobs[first : first + n]]
        prefix = scope.enter_context(engine.prefix(hashed[first]))
        prefixes.append(prefix)
        if any(index not in finished for index in range(first, first + n)):
            for source in sources:
                with suppress(NoRoomError):
                    await source(prefix)
        await asyncio.sleep(0)  # hashing a prompt is as much as one turn of the loop should do
    return hashed, prefixes
