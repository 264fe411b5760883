"""Times the sampler alone on a GPU, fused and portable: `python -m benchmarks.sampler`."""

import argparse
import statistics
import time
from typing import Any

import numpy as np
import torch

from slotserve.backends.torch.arrays import TorchArrays
from slotserve.backends.torch.cuda.sampling import TritonArrays
from slotserve.sampling import Sampler, SamplingParams, SlotBuffer

HISTORY = 1024
SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "temperature": {"temperature": 0.7},
    "top_p": {"temperature": 0.7, "top_p": 0.9},
    "top_k, top_p": {"temperature": 0.7, "top_k": 40, "top_p": 0.9},
    "penalties, top_p": {"top_p": 0.9, "repetition_penalty": 1.1, "frequency_penalty": 0.1, "presence_penalty": 0.1},
}
SPREADS = {"flat": 0.5, "peaked": 4.0}  # of the logits; a model with random weights gives flat ones


def milliseconds(arrays: TorchArrays, logits: torch.Tensor, settings: dict[str, Any], repeats: int) -> float:
    """The median time from launching a draw to having its tokens on the host."""
    rows = np.arange(len(logits))
    slots = SlotBuffer.allocate(len(rows), HISTORY + 1)
    history = np.random.default_rng(0).integers(logits.shape[1], size=HISTORY).tolist()
    for row in rows.tolist():
        slots.assign(row, SamplingParams(seed=row, **settings), history, prompt_length=HISTORY // 2)
    sampler = Sampler(arrays, slots)
    times = []
    for repeat in range(repeats):
        fresh = logits.clone()
        arrays.download(fresh[0, :1])  # so that the copy has ended
        started = time.perf_counter()
        sampler.sample(fresh, rows, slots.length - repeat)  # another position, and so other noise
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1e3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--vocab-size", type=int, default=128_256)
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 256])
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    device = torch.device(options.device)

    print("| Rows | Logits | Settings | Fused, ms | Portable, ms |\n|---|---|---|---|---|")
    for rows in options.rows:
        for shape, spread in SPREADS.items():
            logits = torch.randn(rows, options.vocab_size, device=device) * spread
            for name, settings in SETTINGS.items():
                fused = milliseconds(TritonArrays(device), logits, settings, options.repeats)
                portable = milliseconds(TorchArrays(device), logits, settings, options.repeats)
                print(f"| {rows} | {shape} | {name} | {fused:.2f} | {portable:.2f} |")


if __name__ == "__main__":
    main()
