"""`fp8`: E4M3 weights, with a scale for each block, each row or the whole matrix."""

import numpy as np

from ..fields import Fields
from ..quantized.form import E4M3, Quantized, Scales
from .format import Format, Module, Readers, block_size, choice


class Fp8(Format):
    stored = ("weight", "weight_scale", "weight_scale_inv")

    def __init__(self, config: Fields) -> None:
        choice(config, "fmt", ("e4m3", "float8_e4m3fn"), "e4m3")
        self._blocks = [block_size(config, "weight_block_size")] if "weight_block_size" in config else []

    def readers(self, module: Module) -> Readers:
        return {"weight": lambda: self._read(module)} if module.holds_codes() else {}

    def _read(self, module: Module) -> Quantized:
        codes = module.array("weight", ["F8_E4M3"], None, None).view(np.uint8)
        name = "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"  # either one multiplies
        scales = module.scales(name, codes.shape, self._blocks)
        return Quantized(inputs=codes.shape[1], table=E4M3, codes=codes, scales=Scales(scales))
