"""Measures the torch backend on an NVIDIA GPU, with random weights in a real model's shape."""

import argparse
import asyncio
import json
import multiprocessing
import secrets
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from slotserve.server.bench.load import measure
from slotserve.server.bench.workloads import WORKLOADS, Workload
from slotserve.server.service.hub import resolve_model

from .behaviour import SAMPLED
from .servers import Running, slotserve
from .wire import scrape

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads".split()
SHAPES = {"135m": (49152, 576, 1536, 30, 9, 3), "8b": (128256, 4096, 14336, 32, 32, 8)}  # SmolLM2 and Llama 3.1
MODES = {"default": [], "eager": ["--backend-option=cuda_graphs=false"], "portable": ["--backend-option=triton=false"]}
CROWDS = [Workload(f"{count} clients", count, 2 * count, prompt_tokens=128, output_tokens=128) for count in (64, 256)]
RUNS = {workload.name: (workload, {}) for workload in (*WORKLOADS.values(), *CROWDS)}
RUNS["256 sampling"] = (CROWDS[-1], SAMPLED)


def random_model(shape: str) -> Any:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    torch.manual_seed(0)
    sizes = dict(zip(FIELDS, SHAPES[shape], strict=True))
    config = LlamaConfig(**sizes, max_position_embeddings=8192, tie_word_embeddings=shape == "135m")
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def save(model: Any, folder: Path) -> None:
    """The tokenizer is padded with words, so that every token has text to stream."""
    model.save_pretrained(folder)
    source = resolve_model(TOKENIZER, text_only=True)
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    words.update({f"Ġw{token}": token for token in range(len(words), model.config.vocab_size)})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))


def prepare(shape: str, folder: Path) -> None:
    """Saves the model, and prints what one stream is compared with."""
    import torch
    from triton.testing import do_bench

    model = random_model(shape)
    if not folder.exists():
        save(model, folder)
    source, target = torch.randn(2, 2**29, device="cuda")
    bandwidth = 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median") * 1000
    read = sum(weight.nbytes for part in (model.model.layers, model.lm_head) for weight in part.parameters())
    print(
        f"{torch.cuda.get_device_name()}: {bandwidth / 1e9:.0f} GB/s, so one stream's limit is {bandwidth / read:.0f}"
    )

    single, rates = WORKLOADS["single"], []
    prompt = torch.randint(1000, (1, single.prompt_tokens), device="cuda")
    for _ in range(3):  # the first is a warm-up
        start = time.perf_counter()
        model.generate(prompt, do_sample=False, max_new_tokens=single.output_tokens, eos_token_id=None).cpu()
        rates.append(single.output_tokens / (time.perf_counter() - start))
    print(f"transformers' generate on single: {max(rates):.0f}", flush=True)


def report(server: Running, name: str, repeats: int) -> None:
    (workload, body), before = RUNS[name], scrape(server.url)
    runs = [
        asyncio.run(measure(server.url, workload, seed=secrets.randbelow(10**6), extra_body=body))
        for _ in range(repeats)
    ]
    after = scrape(server.url)
    steps, inside, between = (
        after[key] - before[key]
        for key in ("slotserve:steps_total", "slotserve:step_seconds_total", "slotserve:step_gap_seconds_total")
    )
    rates = [run["prompt_tok_s" if name == "prefill" else "output_tok_s"] for run in runs]
    print(
        f"  {name:13}{statistics.median(rates):7.0f} tokens/s ({min(rates):.0f} to {max(rates):.0f}),",
        f"steps of {1000 * inside / steps:.2f} ms with {1000 * between / steps:.2f} ms between",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=list(SHAPES))
    parser.add_argument("folder", type=Path, help="where the checkpoint is saved, unless it is there already")
    parser.add_argument("--mode", nargs="+", choices=list(MODES), default=list(MODES))
    parser.add_argument("--workload", nargs="+", choices=list(RUNS), default=list(RUNS))
    parser.add_argument("--repeats", type=int, default=3, help="of the default mode; the slower ones run once")
    flags = parser.parse_args()
    # In a process of its own, which gives the GPU's memory back when it ends.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(prepare, flags.shape, flags.folder).result()
    for mode in flags.mode:
        with slotserve(str(flags.folder), "--backend=torch", *MODES[mode]) as server:
            print(f"{mode}: ready in {server.ready_seconds:.1f} s", flush=True)
            for name in flags.workload:
                report(server, name, flags.repeats if mode == "default" else 1)


if __name__ == "__main__":
    main()
