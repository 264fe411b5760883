"""Reranking and embedding on `cpu`, over HTTP, against sentence-transformers in this process.

    python -m benchmarks.encoders [--texts 128] [--rounds 3]

Both get the same texts of mixed length, all at once, and take turns. sentence-transformers sorts them by length, and
makes batches of 32, its default.
"""

import argparse
import asyncio
import random
import time
from pathlib import Path
from typing import Any

import aiohttp
import numpy as np
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

from slotserve.backends.machine.host import usable_cores
from slotserve.server import Server, ServeSettings

RERANKER, EMBEDDER = "cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-mpnet-base-v2"
QUERY = "Who may copy and distribute the software?"


def mixed_texts(count: int) -> list[str]:
    """Passages of the licence, from 5 to 250 words, evenly spread on a log scale."""
    words = 4 * (Path(__file__).parent.parent / "LICENSE").read_text().split()
    draws = random.Random(0)
    lengths = [round(5 * 50 ** draws.random()) for _ in range(count)]
    return [" ".join(words[draws.randrange(len(words) - length) :][:length]) for length in lengths]


async def compare(name: str, texts: list[str], rounds: int, batch_size: int) -> None:
    is_reranker = name == RERANKER
    peer: Any = (CrossEncoder if is_reranker else SentenceTransformer)(name, device="cpu")
    path, body = ("score", {"queries": QUERY, "documents": texts}) if is_reranker else ("embeddings", {"input": texts})
    inputs = [(QUERY, text) for text in texts] if is_reranker else texts
    run_peer = peer.predict if is_reranker else peer.encode
    run_peer(inputs[:2])
    ours, theirs = [], []
    async with Server(ServeSettings(model=name, port=0, backend="cpu")) as server, aiohttp.ClientSession() as session:
        for _ in range(rounds):
            start = time.perf_counter()
            async with session.post(f"{server.url}/v1/{path}", json={**body, "truncate_prompt_tokens": -1}) as response:
                reply = await response.json()
            ours.append(time.perf_counter() - start)
            start = time.perf_counter()
            expected = run_peer(inputs, batch_size=batch_size)
            theirs.append(time.perf_counter() - start)
    error = np.abs(np.array([entry["score" if is_reranker else "embedding"] for entry in reply["data"]]) - expected)
    print(
        f"{name}: {reply['usage']['prompt_tokens']} tokens; {len(texts) / min(ours):.1f} texts/s against "
        f"{len(texts) / min(theirs):.1f}, {min(theirs) / min(ours):.2f}x; largest difference {error.max():.1e}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3, help="the best of them counts")
    parser.add_argument("--batch-size", type=int, default=32, help="of sentence-transformers")
    parser.add_argument("--model", choices=(RERANKER, EMBEDDER), help="only this one")
    options = parser.parse_args()
    torch.set_num_threads(usable_cores())
    for name in [options.model] if options.model else (RERANKER, EMBEDDER):
        asyncio.run(compare(name, mixed_texts(options.texts), options.rounds, options.batch_size))


if __name__ == "__main__":
    main()
