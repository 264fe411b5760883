"""`awq`: 4-bit integers with a scale and a zero for each group, stored transposed and shuffled."""

import math

import numpy as np
from numpy.typing import NDArray

from ..fields import Fields
from ..quantized.form import Bytes, Quantized, Runs, Scales, integers, unpack_bits
from ..safetensors import FLOATS
from .format import Format, Module, Readers, choice, transposed

_OUTPUTS = (0, 2, 4, 6, 1, 3, 5, 7)  # that a word's nibbles are for


class Awq(Format):
    stored = ("qweight", "qzeros", "scales")

    def __init__(self, config: Fields) -> None:
        for name in ("version", "format"):
            if config.get(name, str, "gemm").lower() != "gemm":
                raise config.error(name, f"is {config.values[name]!r}; supported: gemm")
        if config.get("backend", str, "") == "llm-awq":
            raise config.error("backend", "is 'llm-awq', whose layout is not supported")
        choice(config, "bits", (4,), 4)
        choice(config, "zero_point", (True,), True)
        self._group_size = None if config.get("group_size", int, 128) == -1 else config.count("group_size", 128)

    def readers(self, module: Module) -> Readers:
        return {"weight": lambda: self._read(module)} if "qweight" in module else {}

    def _read(self, module: Module) -> Quantized:
        words = module.array("qweight", ["I32"], None, None)
        inputs, width = words.shape
        size = min(self._group_size or inputs, inputs)
        groups = math.ceil(inputs / size)
        scales = Runs(module.array("scales", FLOATS, groups, width * 8).T, size)
        zeros = Runs(unpack_bits(_by_output(module.array("qzeros", ["I32"], groups, width)), 4)[:, :groups], size)
        return Quantized(inputs=inputs, table=integers(4), codes=_by_output(words), scales=Scales(scales), zeros=zeros)


def _by_output(words: NDArray[np.int32]) -> Bytes:
    """From `[n, outputs / 8]` words to `[outputs, n]` values, by `pack_bits`.

    Eight inputs' words are a square of nibbles, which three rounds of swaps transpose.
    """
    padded = np.pad(words.view(np.uint32), ((0, -len(words) % 8), (0, 0)))
    square = [transposed(padded[row::8]) for row in range(8)]
    for step, mask in ((4, 0x0000FFFF), (2, 0x00FF00FF), (1, 0x0F0F0F0F)):
        for row in (row for row in range(8) if not row & step):
            differences = (square[row] >> 4 * step ^ square[row + step]) & mask
            square[row] ^= differences << 4 * step
            square[row + step] ^= differences
    rows = np.stack([square[_OUTPUTS.index(output)] for output in range(8)], axis=1)
    return rows.reshape(-1, rows.shape[2]).view(np.uint8)[:, : math.ceil(len(words) / 2)]
