"""`awq`: 4-bit integers with a scale and a zero for each group, stored transposed and shuffled."""

import math

import numpy as np
from numpy.typing import NDArray

from ..fields import Fields
from ..quantized.form import Bytes, Quantized, Runs, Scales, integers
from ..safetensors import FLOATS
from .format import Format, Module, Readers, choice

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
        zeros = Runs(_by_output(module.array("qzeros", ["I32"], groups, width)), size)
        return Quantized.from_codes(_by_output(words), integers(4), Scales(scales), zeros=zeros)


def _by_output(words: NDArray[np.int32]) -> Bytes:
    """From `[n, outputs / 8]` words to `[outputs, n]` values."""
    words = np.ascontiguousarray(words.T)
    values = np.empty((len(words) * 8, words.shape[1]), np.uint8)
    for nibble, output in enumerate(_OUTPUTS):
        values[output::8] = (words >> 4 * nibble) & 15
    return values
