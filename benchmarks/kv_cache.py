"""Times a prompt's first token from each tier of the prefix cache, and what the host tier and KV events cost others."""

import argparse
import asyncio
import itertools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Awaitable
from contextlib import AsyncExitStack

from slotserve.server import Model, Server, ServeSettings

EVENTS = {"enable_kv_cache_events": True, "endpoint": "tcp://127.0.0.1:*"}
VARIANTS = {"neither": {}, "events": {"kv_events_config": EVENTS}, "host tier": {"kv_offloading_size": 1}}


async def first_token(model: Model, prompt: list[int], cached: bool) -> float:
    start = time.perf_counter()
    reply = await model.generate(prompt, max_tokens=1)
    assert (reply.usage.cached_tokens > len(prompt) / 2) == cached
    return time.perf_counter() - start


async def longest_gap_beside(model: Model, work: Awaitable[float]) -> float:
    times = []
    async with model.stream("Once upon a time", max_tokens=120, ignore_eos=True, temperature=1) as deltas:
        await anext(deltas)
        task = asyncio.ensure_future(work)
        times.append(time.perf_counter())
        async for _ in deltas:
            times.append(time.perf_counter())
            if task.done():
                break
    await task
    return max(later - earlier for earlier, later in itertools.pairwise(times))


async def measure(arguments: argparse.Namespace) -> None:
    rng = random.Random(0)
    seconds: dict[str, list[float]] = defaultdict(list)
    common = {"model": arguments.model, "backend": arguments.backend, "kv_cache_tokens": arguments.tokens + 160}

    def fresh() -> list[int]:
        return rng.choices(range(100, 900), k=arguments.tokens + 1)

    async with AsyncExitStack() as stack:
        models = {}
        for name, settings in VARIANTS.items():
            server = await stack.enter_async_context(Server(ServeSettings(**common, **settings, port=0)))
            models[name] = server.state.model
            await first_token(models[name], fresh(), cached=False)  # fills the cache, so that each prompt evicts one
        tiered = models["host tier"]
        older = fresh()
        await first_token(tiered, older, cached=False)
        for _ in range(arguments.repeats):
            newer = fresh()
            for name, model in models.items():
                seconds[f"computed, with {name}"].append(await first_token(model, newer, cached=False))
            seconds["from the host"].append(await first_token(tiered, older, cached=True))
            seconds["from the device"].append(await first_token(tiered, older, cached=True))
            for name, model, prompt in (("restoring", tiered, newer), ("computing", models["neither"], fresh())):
                gap = await longest_gap_beside(model, first_token(model, prompt, cached=model is tiered))
                seconds[f"a stream's longest gap while {name}"].append(gap)
            older = newer
    baseline = statistics.median(seconds["computed, with neither"])
    for name, times in seconds.items():
        median = statistics.median(times)
        spread = f"{min(times) * 1000:.0f} to {max(times) * 1000:.0f}"
        print(f"{name:42}{median * 1000:8.0f} ms ({spread}), {median / baseline:.3f} of computing")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--backend", default="cpu")
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--repeats", type=int, default=5)
    asyncio.run(measure(parser.parse_args()))


if __name__ == "__main__":
    main()
