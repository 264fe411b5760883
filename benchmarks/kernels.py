"""Times the cpu backend's linear layers alone, for each format of weights, at the shapes of SmolLM2-1.7B."""

import argparse
import time
from collections.abc import Callable

import ml_dtypes
import numpy as np

from slotserve.backends.checkpoint import Matrix
from slotserve.backends.checkpoint.quantized import E2M1, E4M3, Quantized, Runs, Scales, integers, take_rows
from slotserve.backends.cpu.library import Library, built_levels
from slotserve.backends.cpu.ops import KernelOps
from slotserve.backends.cpu.panels import Format, Packer
from slotserve.backends.machine import host

SHAPES = [(6144, 2048), (2048, 2048), (16384, 2048), (2048, 8192)]  # a layer's outputs and inputs
LAYERS = 3  # even at 4 bits, more than a cache holds
DISTINCT_ROWS = 32
FORMATS = ["bf16", "int8", "Q8_0", "Q6_K", "Q5_0", "Q4_K", "Q4_0", "AWQ", "MXFP4", "FP8"]


def random_rows(name: str, inputs: int) -> Matrix:
    rng = np.random.default_rng(0)

    def runs(length: int, dtype: type) -> Runs:
        return Runs(rng.uniform(1, 15, (DISTINCT_ROWS, inputs // length)).astype(dtype), length)

    if name in ("bf16", "int8"):
        return rng.standard_normal((DISTINCT_ROWS, inputs)).astype(ml_dtypes.bfloat16)
    flat, two_levels = Scales(runs(32, np.float16)), Scales(runs(32, np.uint8), runs(256, np.float16))
    table, scales, others = {
        "Q8_0": (integers(8, None), flat, {}),
        "Q6_K": (integers(6, 32), Scales(runs(16, np.int8), runs(256, np.float16)), {}),
        "Q5_0": (integers(5, 16), flat, {}),
        "Q4_K": (integers(4), two_levels, {"offsets": two_levels}),
        "Q4_0": (integers(4, 8), flat, {}),
        "AWQ": (integers(4), Scales(runs(128, np.float16)), {"zeros": runs(128, np.uint8)}),
        "MXFP4": (E2M1, Scales(runs(32, ml_dtypes.float8_e8m0fnu)), {}),
        "FP8": (E4M3, Scales(runs(128, np.float32)), {}),
    }[name]
    codes = rng.choice(np.flatnonzero(np.isfinite(table)), (DISTINCT_ROWS, inputs)).astype(np.uint8)
    return Quantized.from_codes(codes, table, scales, **others)


def timer(library: Library, name: str, max_rows: int) -> tuple[Callable[[int], float], int]:
    """A function that times a pass of some rows, and the bytes of the weights."""
    ops = KernelOps(library, Packer(library, None, Format.INT8 if name == "int8" else None), Format.FLOAT32, "float32")
    matrices = [take_rows(random_rows(name, inputs), np.arange(outputs) % DISTINCT_ROWS) for outputs, inputs in SHAPES]
    linears = [(ops.quantized_linear(matrix), matrix.shape[1]) for matrix in matrices * LAYERS]
    rows = np.zeros(1, np.int64)
    with ops.recording(linears, max_rows) as program:
        given = program.matrix(rows, max(inputs for _, inputs in SHAPES))
        given.data[:] = np.random.default_rng(0).standard_normal(given.data.shape)
        for linear, inputs in linears:
            linear(given.columns(0, inputs))

    def seconds(count: int) -> float:
        rows[0] = count
        started = time.perf_counter()
        program.run()
        return time.perf_counter() - started

    return seconds, LAYERS * sum(matrix.nbytes for matrix in matrices) // (2 if name == "int8" else 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--isa", nargs="+", choices=built_levels(), default=built_levels()[:1])
    parser.add_argument("--format", nargs="+", choices=FORMATS[1:], default=FORMATS[1:])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 16, 96])
    parser.add_argument("--repeats", type=int, default=3)
    flags = parser.parse_args()
    weights = LAYERS * sum(outputs * inputs for outputs, inputs in SHAPES)
    for level in flags.isa:
        library = Library(level, host.usable_cores())
        timers = {name: timer(library, name, max(flags.rows)) for name in ("bf16", *flags.format)}
        for rows in flags.rows:
            rounds = [[seconds(rows) for seconds, _ in timers.values()] for _ in range(flags.repeats)]
            fastest = [min(times) for times in zip(*rounds, strict=True)]
            for (name, (_, size)), best in zip(timers.items(), fastest, strict=True):
                print(
                    f"{level} {rows:3} rows  {name:6}{fastest[0] / best:5.2f}x bf16 {size / best / 1e9:5.1f} GB/s"
                    f" {weights * rows / best / 1e9:4.0f} G multiply-adds/s"
                )


if __name__ == "__main__":
    main()
