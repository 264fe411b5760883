"""NVIDIA's Model Optimizer: FP8 and NVFP4."""

import numpy as np

from ..fields import Fields
from ..quantized.form import E2M1, E4M3, Quantized, Scales
from .format import Block, Format, Module, Readers

_BLOCKS: dict[str, list[Block]] = {  # by `quant_algo`
    "FP8": [],
    "FP8_PER_CHANNEL_PER_TOKEN": [],
    "FP8_PB_WO": [(128, 128)],
    "MXFP8": [(1, 32)],
    "NVFP4": [(1, 16)],
    "W4A16_NVFP4": [(1, 16)],
}


class ModelOpt(Format):
    stored = ("weight", "weight_scale", "weight_scale_2")

    def __init__(self, config: Fields) -> None:
        if "quantization" in config:
            config = config.section("quantization")
        algorithms = {config.get("quant_algo", str, "").upper()}
        if algorithms <= {"", "MIXED_PRECISION"}:  # with none at all, only the cache was calibrated
            layers = config.section("quantized_layers")
            algorithms = {_algorithm(layers.section(name)) for name in layers.values}
        else:
            algorithms = {_algorithm(config)}
        self._blocks = [block for algorithm in sorted(algorithms) for block in _BLOCKS[algorithm]]

    def readers(self, module: Module) -> Readers:
        return {"weight": lambda: self._read(module)} if module.holds_codes() else {}

    def _read(self, module: Module) -> Quantized:
        codes = module.array("weight", ["U8", "F8_E4M3"], None, None)
        is_fp4 = codes.dtype == np.uint8
        shape = (len(codes), codes.shape[1] * (2 if is_fp4 else 1))
        if is_fp4:
            scales = Scales(*module.two_levels("weight_scale", "weight_scale_2", shape, self._blocks))
        else:
            scales = Scales(module.scales("weight_scale", shape, self._blocks))
        return Quantized(inputs=shape[1], table=E2M1 if is_fp4 else E4M3, codes=codes.view(np.uint8), scales=scales)


def _algorithm(config: Fields) -> str:
    name = config.get("quant_algo", str)
    if name.upper() not in _BLOCKS:
        raise config.error("quant_algo", f"is {name!r}; supported: {', '.join(_BLOCKS)}")
    return str(name.upper())
