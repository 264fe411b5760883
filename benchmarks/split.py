"""What fetching a prompt's KV from a peer costs, beside computing it. Two workers, on loopback. Linux only."""

import argparse
import json
import random
import secrets
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from .servers import Running, slotserve
from .wire import scrape

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def complete(server: Running, **body: Any) -> tuple[dict[str, Any], float]:
    """The reply, and its seconds."""
    data = json.dumps({"max_tokens": 1, "temperature": 0, **body}).encode()
    start = time.perf_counter()
    with _OPENER.open(f"{server.url}/v1/completions", data) as response:
        return json.load(response), time.perf_counter() - start


def probe_seconds(server: Running) -> float:
    start = time.perf_counter()
    _OPENER.open(f"{server.url}/livez").close()
    return time.perf_counter() - start


def measure(prefiller: Running, decoder: Running, prompt: list[int]) -> str:
    ticket = complete(prefiller, prompt=prompt, kv_transfer_params={"do_remote_decode": True})[0]["kv_transfer_params"]
    for server in (prefiller, decoder):
        Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # resets the peak
    before = [server.memory_mb() for server in (prefiller, decoder)]
    moved = scrape(decoder.url)["slotserve:kv_transfer_bytes_total"]
    slowest = 0.0
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(complete, decoder, prompt=prompt, kv_transfer_params=ticket)
        while not fetching.done():
            slowest = max(slowest, probe_seconds(prefiller), probe_seconds(decoder))
            time.sleep(0.01)
    reply, fetched = fetching.result()
    grown = [server.memory_mb("VmHWM") - start for server, start in zip((prefiller, decoder), before, strict=True)]
    megabytes = (scrape(decoder.url)["slotserve:kv_transfer_bytes_total"] - moved) / 1e6
    own, computed = complete(decoder, prompt=prompt, cache_salt=secrets.token_hex())
    return (
        f"{len(prompt)} tokens, {megabytes:.0f} MB: first token in {fetched:.2f} s, against {computed:.2f} s "
        f"({computed / fetched:.0f}x), {'the same' if reply['choices'] == own['choices'] else 'ANOTHER'} token; "
        f"slowest probe {slowest * 1e3:.0f} ms; peak memory +{grown[0]:.0f} MB to send, +{grown[1]:.0f} MB to receive"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prefill-backend", default="cpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[512, 4096])
    flags = parser.parse_args()
    shared = (flags.model, "--kv-transfer-secret", secrets.token_hex(), "--kv-cache-tokens", str(4 * sum(flags.tokens)))
    with (
        slotserve(*shared, "--backend", flags.prefill_backend) as prefiller,
        slotserve(*shared, "--backend", "cpu") as decoder,
    ):
        complete(decoder, prompt="Hello")
        for length in flags.tokens:
            print(measure(prefiller, decoder, random.Random(length).choices(range(100, 900), k=length)), flush=True)


if __name__ == "__main__":
    main()
