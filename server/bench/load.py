"""Runs a workload with clients that each send their next request once their last has ended and the next is due."""

import asyncio
import json
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import aiohttp

from .workloads import Messages, Workload, arrival_times, prompts_of

_PERCENTILES = (50, 90, 95, 99)


class LoadError(Exception):
    """The run cannot give a valid measurement."""


@dataclass(frozen=True)
class _Reply:
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    first_token: float  # seconds
    gaps: list[float]


async def measure(
    url: str,
    workload: Workload,
    *,
    model: str | None = None,
    seed: int = 0,
    extra_body: Mapping[str, Any] | None = None,
    api_key: str | None = None,
    seconds_per_request: float = 600.0,
) -> dict[str, Any]:
    """Send one warm-up request, then the workload. A None in `extra_body` removes that field from each request."""
    root = url.rstrip("/").removesuffix("/v1") + "/v1"
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=seconds_per_request),
        headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
    )
    try:
        async with session:
            fields = {
                "model": model or await _first_model(session, root),
                "temperature": 0,
                "ignore_eos": True,
                "stream": True,
                "stream_options": {"include_usage": True},
                **(extra_body or {}),
            }
            body = {key: value for key, value in fields.items() if value is not None}
            # The warm-up has its own text, so a shared prefix starts cold.
            warm_up = Workload(f"{workload.name}/warm-up", clients=1, requests=1, prompt_tokens=64, output_tokens=8)
            await _run_clients(session, root, body, warm_up, seed)
            replies, seconds = await _run_clients(session, root, body, workload, seed)
    except (aiohttp.ClientError, asyncio.TimeoutError, ValueError, LookupError) as error:
        raise LoadError(f"{type(error).__name__}: {error}") from None
    return {"workload": workload.name, "seed": seed, "clients": workload.clients, **_summary(replies, seconds)}


async def _first_model(session: aiohttp.ClientSession, root: str) -> str:
    async with session.get(f"{root}/models", allow_redirects=False, raise_for_status=True) as response:
        return str((await response.json())["data"][0]["id"])


async def _run_clients(
    session: aiohttp.ClientSession, root: str, body: Mapping[str, Any], workload: Workload, seed: int
) -> tuple[list[_Reply], float]:
    pending = zip(prompts_of(workload, seed), arrival_times(workload, seed), strict=True)
    replies: list[_Reply] = []

    async def client() -> None:
        for prompt, arrival in pending:
            sent = time.perf_counter()
            if arrival is not None:
                await asyncio.sleep(start + arrival - sent)
                # A wait for a free client counts, or an overloaded server would look quick.
                sent = min(start + arrival, time.perf_counter())
            length = prompt.output_tokens or workload.output_tokens
            replies.append(await _chat(session, root, body, prompt.messages, length, sent))

    start = time.perf_counter()
    clients = [asyncio.create_task(client()) for _ in range(min(workload.clients, workload.requests))]
    try:
        await asyncio.gather(*clients)
        return replies, time.perf_counter() - start
    finally:
        for task in clients:
            task.cancel()
        await asyncio.gather(*clients, return_exceptions=True)


async def _chat(
    session: aiohttp.ClientSession,
    root: str,
    body: Mapping[str, Any],
    messages: Messages,
    max_tokens: int,
    start: float,
) -> _Reply:
    usage: dict[str, Any] | None = None
    arrivals: list[float] = []
    finished: float | None = None
    request = {**body, "messages": messages, "max_tokens": max_tokens}
    async with session.post(f"{root}/chat/completions", json=request, allow_redirects=False) as response:
        if response.status != 200:
            raise LoadError(f"HTTP {response.status}: {(await response.text())[:500]}")
        async for line in response.content:
            now = time.perf_counter()
            if not line.startswith(b"data:") or (data := line[5:].strip()) == b"[DONE]":
                continue
            event = json.loads(data)
            if event.get("error"):
                raise LoadError(f"error in the stream: {event['error']}")
            usage = event.get("usage") or usage
            for choice in event.get("choices") or ():
                if any(text for key, text in (choice.get("delta") or {}).items() if key != "role"):
                    arrivals.append(now)
                if choice.get("finish_reason"):
                    finished = now
    if usage is None or finished is None:
        raise LoadError("the stream ended without usage or without a finish_reason")
    if usage["completion_tokens"] < max_tokens:
        raise LoadError(f"asked for {max_tokens} tokens, got {usage['completion_tokens']}: is ignore_eos honoured?")
    return _Reply(
        prompt_tokens=usage["prompt_tokens"],
        cached_tokens=(usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0,
        output_tokens=usage["completion_tokens"],
        first_token=(arrivals[0] if arrivals else finished) - start,  # a token may have no text
        gaps=[later - earlier for earlier, later in pairwise(arrivals)],
    )


def _summary(replies: Sequence[_Reply], seconds: float) -> dict[str, Any]:
    prompt_tokens = sum(reply.prompt_tokens for reply in replies)
    output_tokens = sum(reply.output_tokens for reply in replies)
    first_tokens = [reply.first_token for reply in replies]
    gaps = [gap for reply in replies for gap in reply.gaps]
    return {
        "requests": len(replies),
        "wall_s": round(seconds, 3),
        "prompt_tokens": prompt_tokens,
        "cached_tokens": sum(reply.cached_tokens for reply in replies),
        "output_tokens": output_tokens,
        "output_tok_s": round(output_tokens / seconds, 1),
        "prompt_tok_s": round(prompt_tokens / seconds, 1),
        "requests_s": round(len(replies) / seconds, 2),
        **{f"ttft_p{percent}_ms": _percentile_ms(first_tokens, percent) for percent in _PERCENTILES},
        **{f"itl_p{percent}_ms": _percentile_ms(gaps, percent) for percent in _PERCENTILES},
        "tokens_per_chunk": round(output_tokens / (len(gaps) + len(replies)), 2),
    }


def _percentile_ms(seconds: Sequence[float], percent: int) -> float | None:
    """A percentile by nearest rank, so the 99th of fewer than 100 samples is their maximum."""
    return round(1000 * sorted(seconds)[math.ceil(percent * len(seconds) / 100) - 1], 2) if seconds else None
