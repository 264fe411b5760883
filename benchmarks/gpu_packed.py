"""Times the torch backend's products with packed weights on an NVIDIA GPU, as ratios to the 16-bit product."""

import argparse
import logging
import timeit
from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from slotserve.backends.checkpoint.quantized import E2M1, E4M3, Quantized, Runs, Scales, integers
from slotserve.backends.torch.choice import choose_device
from slotserve.backends.torch.options import TorchOptions

SHAPES = {"gate_up": (28672, 4096), "down": (4096, 14336)}  # Llama 3.1 8B's, as outputs and inputs
TOKENS = (1, 16, 64, 256, 257, 2048)  # from 257 on, the weights are widened for cuBLAS
FORMATS = {"int4": (integers(4, 8), 128), "fp4": (E2M1, 32), "int8": (integers(8, None), None), "fp8": (E4M3, 128)}


def random_matrix(name: str, outputs: int, inputs: int) -> Quantized:
    table, group_size = FORMATS[name]
    group_size = group_size or inputs
    codes = np.random.default_rng(0).integers(256, size=(outputs, inputs // (2 if len(table) == 16 else 1)), dtype="u1")
    scales = Scales(Runs(np.full((outputs, inputs // group_size), 1e-3, np.float16), group_size))
    return Quantized(inputs=inputs, table=table, codes=codes & np.uint8(0xBF), scales=scales)  # none is E4M3's NaN


def microseconds(run: Callable[[], object], device: torch.device) -> float:
    """Of a graph's replay, as when serving, with nothing in the GPU's cache."""
    if device.type == "cpu":
        return timeit.timeit(run, number=1) * 1e6
    from triton.testing import do_bench

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return 1000 * float(do_bench(graph.replay, warmup=5, rep=25, return_mode="median"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="try this script out on the CPU; the figures mean nothing")
    flags = parser.parse_args()
    logging.basicConfig(format="%(levelname)s %(message)s")
    ops = choose_device(TorchOptions(device="cpu" if flags.tiny else "cuda")).create_ops("bfloat16")
    ops.packed_weights = True
    print(f"{'tokens':24}", *(f"{count:8}" for count in TOKENS))
    for shape, size in SHAPES.items():
        outputs, inputs = (8, 128) if flags.tiny else size
        batches = [ops.check.random(count, inputs) for count in TOKENS]
        plain = ops.product(torch.randn(outputs, inputs, dtype=ops.dtype, device=ops.device))
        baseline = np.array([microseconds(partial(plain, batch), ops.device) for batch in batches])
        print(f"{shape + ', bfloat16, in us':24}", *(f"{each:8.1f}" for each in baseline), flush=True)
        for name in FORMATS:
            product = ops.quantized_linear(random_matrix(name, outputs, inputs))
            times = [microseconds(partial(product, batch), ops.device) for batch in batches]
            print(f"  {name + ', times as fast':22}", *(f"{each:8.2f}" for each in baseline / times), flush=True)


if __name__ == "__main__":
    main()
