"""Ascend's ModelSlim: int8 weights for activations of a fixed scale, of a dynamic one, or of 16 bits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..fields import Fields
from ..names import plain_name
from ..quantized.form import Floats, Int8Activations, Quantized, Runs, Scales, integers
from ..safetensors import FLOATS
from .format import Block, Format, Module, Readers, choice


class ModelSlim(Format):
    stored = ("weight", "weight_scale", "weight_offset", "input_offset", "deq_scale", "quant_bias")

    def __init__(self, description: Fields) -> None:
        if "quarot" in (metadata := description.section("metadata")):
            raise metadata.error("quarot", "is set; rotating activations as the model runs is not supported")
        self._schemes = {
            plain_name(name): choice(description, name, ("FLOAT", "W8A8", "W8A8_DYNAMIC", "W8A8_MIX", "W8A16"))
            for name in description.values
            if name.endswith(".weight")
        }
        size = description.get("group_size", int, 0)
        self._blocks = [(1, size)] if size > 0 else []

    def readers(self, module: Module) -> Readers:
        if not module.holds_codes():
            return {}
        scheme = self._schemes.get(f"{module.name}.weight")
        readers: Readers = {"weight": lambda: _weight(module, scheme, self._blocks)}
        if "quant_bias" in module:
            readers["bias"] = lambda: _bias(module)
        return readers


def _weight(module: Module, scheme: str | None, blocks: list[Block]) -> Quantized:
    codes = module.array("weight", ["I8"], None, None)
    outputs, inputs = codes.shape
    if "weight_offset" in module and module.array("weight_offset", FLOATS).any():
        raise module.error("weight_offset", "is not zero; asymmetric weights are not supported")
    if "deq_scale" in module:  # the vendor's product reads only this, and `weight_scale` may be absent
        scales = Runs((_output_scales(module, outputs) / _number(module, "input_scale"))[:, None], inputs)
    else:
        scales = module.scales("weight_scale", codes.shape, blocks)
    table, rule = integers(8, zero=None), _activations(module, scheme)
    return Quantized(inputs=inputs, table=table, codes=codes.view(np.uint8), scales=Scales(scales), activations=rule)


def _activations(module: Module, scheme: str | None) -> Int8Activations | None:
    """`W8A8_MIX` is static only on a server that never reads prompts."""
    if scheme == "W8A8":
        return Int8Activations(float(_number(module, "input_scale")), int(_zero(module)))
    return Int8Activations() if scheme in ("W8A8_DYNAMIC", "W8A8_MIX") else None


def _zero(module: Module) -> np.float32:
    zero = _number(module, "input_offset")
    if not -128 <= zero <= 127:
        raise module.error("input_offset", f"is {zero}, which is outside int8")
    return zero


def _bias(module: Module) -> Floats:
    """`quant_bias` is the bias in steps of `deq_scale`, less what the inputs' offset adds to the product."""
    codes = module.array("weight", ["I8"], None, None)
    added = codes.sum(1, dtype=np.int32).astype(np.float32) * _zero(module)
    steps = np.rint(module.array("quant_bias", ["I32"], len(codes)) + added.astype(np.float64))
    bias: Floats = steps.astype(np.float32) * _output_scales(module, len(codes))
    return bias


def _output_scales(module: Module, outputs: int) -> NDArray[Any]:
    scales = module.array("deq_scale", ["F32", "I64"], outputs)
    # A float16 model keeps the bits of each float32 in an int64.
    return scales.astype(np.int32).view(np.float32) if scales.dtype == np.int64 else scales


def _number(module: Module, tensor: str) -> np.float32:
    values = module.array(tensor, [*FLOATS, "I8"]).astype(np.float32)
    if (values != values.flat[0]).any():
        raise module.error(tensor, "must be one number")
    return np.float32(values.flat[0])
