"""Perplexity and KL divergence of each reduced precision of the cpu backend, against its float32 arithmetic."""

import argparse
import asyncio
import difflib
import inspect
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from slotserve.backends import LoadConfig
from slotserve.backends.cpu.backend import CpuBackend, CpuOptions
from slotserve.backends.runtime.synthetic import trial_batch
from slotserve.sampling import NumpyArrays
from slotserve.server.service.hub import resolve_model
from slotserve.server.text.tokenizer import Tokenizer

PIECE = 512
ROOT = Path(__file__).parents[1]
MODES = {
    "float32": ({}, {}),
    "int8": ({"quantization": "int8"}, {}),
    "int8, fp16 cache": ({"quantization": "int8"}, {"kv_dtype": "float16"}),
    "int4": ({"quantization": "int4"}, {}),
    "fp16 cache": ({}, {"kv_dtype": "float16"}),
    "bf16 arithmetic": ({}, {"arithmetic": "bfloat16"}),
}


def texts() -> Iterator[str]:
    """Manuals, code, law and mathematics, from Python, NumPy and the licence."""
    yield from (topics[name] for name in ("execmodel", "objects", "formatstrings", "debugger"))
    yield from (inspect.getsource(module) for module in (argparse, asyncio.tasks))
    yield " ".join((ROOT / "LICENSE").read_text().split())
    yield from (inspect.getdoc(thing) or "" for thing in (np.linalg.svd, np.percentile, difflib.SequenceMatcher))


async def logprobs(folder: Path, pieces: list[list[int]], config: dict, options: dict) -> list[np.ndarray]:
    backend = CpuBackend(CpuOptions(**options))
    limits = await backend.load(
        LoadConfig(
            model=folder,
            max_num_batched_tokens=PIECE,
            max_num_seqs=PIECE,
            kv_cache_tokens=4 * PIECE,
            max_model_len=PIECE,
            **config,
        )
    )
    results = []
    for piece in pieces:
        batch = trial_batch([(0, len(piece) - 1)], limits.block_size, len(limits.cache_groups))
        batch.tokens[:] = piece[:-1]
        results.append(
            NumpyArrays().log_softmax(
                backend.loaded.runners[0].head(backend.loaded.runners[0].forward(batch), batch.positions)
            )
        )
    await backend.close()
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--mode", nargs="+", choices=list(MODES)[1:], default=list(MODES)[1:])
    parser.add_argument("--text", nargs="+", type=Path, help=f"files to score instead; {PIECE} tokens of each")
    parser.add_argument("--beside", nargs="+", type=Path, default=[], help="quantized copies of the model to score too")
    flags = parser.parse_args()
    folder = resolve_model(flags.model)
    tokenizer, sources = Tokenizer(folder), [file.read_text() for file in flags.text] if flags.text else texts()
    pieces = [tokenizer.encode(text).ids[:PIECE] for text in sources]
    exact = asyncio.run(logprobs(folder, pieces, *MODES["float32"]))

    def perplexity(results: list[np.ndarray]) -> float:
        chosen = [rows[range(len(rows)), piece[1:]] for rows, piece in zip(results, pieces, strict=True)]
        return float(np.exp(-np.concatenate(chosen).mean(dtype=np.float64)))

    print(f"{sum(map(len, exact))} tokens; float32 perplexity {perplexity(exact):.3f}")
    runs = {mode: (folder, *MODES[mode]) for mode in flags.mode} | {path.name: (path, {}, {}) for path in flags.beside}
    for mode, (model, config, options) in runs.items():
        results = asyncio.run(logprobs(model, pieces, config, options))
        divergence = np.concatenate(
            [(np.exp(p) * (p - q)).sum(axis=1) for p, q in zip(exact, results, strict=True)]
        ).mean()
        print(f"{mode:18} perplexity {perplexity(results) / perplexity(exact) - 1:+.2%}   mean KL {divergence:.2g}")


if __name__ == "__main__":
    main()
