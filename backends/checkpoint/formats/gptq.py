"""`gptq`: 4-bit or 8-bit integers with a scale and a zero for each group, whose inputs may be scattered."""

import math

import numpy as np

from ..fields import Fields
from ..quantized.form import Quantized, Runs, Scales, integers, unpack_bits
from ..safetensors import FLOATS
from .format import Format, Module, Readers, choice, in_group_order, transposed

_ONE_IN_EACH = {4: 0x11111111, 8: 0x01010101}  # by the bits of a code


class Gptq(Format):
    stored = ("qweight", "qzeros", "scales", "g_idx")

    def __init__(self, config: Fields) -> None:
        choice(config, "is_marlin_format", (False,), False)
        choice(config, "pack_dtype", ("int32",), "int32")
        name = "checkpoint_format" if "checkpoint_format" in config else "format"
        self._zeros_are_low = choice(config, name, ("gptq", "gptq_v2"), "gptq") == "gptq"
        overrides = config.section("dynamic")
        self._all_symmetric = config.flag("sym")
        for settings in (config, *map(overrides.section, overrides.values)):
            choice(settings, "bits", _ONE_IN_EACH, 4)
            self._all_symmetric &= settings.flag("sym", True)
        self._group_size = None if config.get("group_size", int, 128) == -1 else config.count("group_size", 128)

    def readers(self, module: Module) -> Readers:
        return {"weight": lambda: self._read(module)} if "qweight" in module else {}

    def _read(self, module: Module) -> Quantized:
        words = module.array("qweight", ["I32"], None, None)
        outputs = words.shape[1]
        zero_words = module.array("qzeros", ["I32"], None, None).view(np.uint32)
        bits = zero_words.shape[1] * 32 // outputs
        if bits not in _ONE_IN_EACH:
            raise module.error("qzeros", f"is {list(zero_words.shape)}, not 4 or 8 bits for each of {outputs} outputs")
        inputs = len(words) * 32 // bits
        groups = module.array("g_idx", ["I32", "I64"], inputs) if "g_idx" in module else None
        size = min(self._group_size or inputs, inputs) if groups is None else max(int((groups == 0).sum()), 1)
        if len(zero_words) != math.ceil(inputs / size):
            raise module.error("qzeros", f"has {len(zero_words)} groups, for {inputs} inputs in groups of {size}")
        if self._zeros_are_low:  # whole words were lowered, so a zero of 0 has borrowed from its neighbour
            zero_words = zero_words + np.uint32(_ONE_IN_EACH[bits])
        zeros = unpack_bits(zero_words.view(np.uint8), bits)[:, :outputs].T
        is_symmetric = bool((zeros == 2 ** (bits - 1)).all())
        if self._all_symmetric and not is_symmetric:  # some servers read the zeros, and others go by the config
            raise module.error("qzeros", "is not symmetric, though sym is true; checkpoint_format may be wrong")
        matrix = Quantized(
            inputs=inputs,
            table=integers(bits, zero=2 ** (bits - 1) if is_symmetric else 0),
            codes=transposed(words).view(np.uint8),
            scales=Scales(Runs(module.array("scales", FLOATS, len(zero_words), outputs).T, size)),
            zeros=None if is_symmetric else Runs(zeros, size),
        )
        return matrix if groups is None else in_group_order(matrix, module, "g_idx", groups)
