"""`compressed-tensors`, which llm-compressor writes: integers, FP8 and FP4, in groups of any kind."""

import math
from dataclasses import replace

import numpy as np

from ..fields import Fields
from ..quantized.form import E2M1, E4M3, Int8Activations, Quantized, Runs, Scales, integers, unpack_bits
from ..safetensors import FLOATS
from .format import Block, Format, Module, Readers, block_size, choice, in_group_order

_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mxfp8-quantized",
)


class CompressedTensors(Format):
    stored = (
        "weight",
        "weight_packed",
        "weight_shape",
        "weight_scale",
        "weight_global_scale",
        "weight_zero_point",
        "weight_g_idx",
    )

    def __init__(self, config: Fields) -> None:
        if config.values.get("transform_config"):
            raise config.error("transform_config", "is set; rotated weights are not supported")
        choice(config.section("sparsity_config"), "format", ("dense",), "dense")
        self._blocks: list[Block] = []
        self._input_rules: set[str | None] = set()  # of the groups whose weights are unpacked integers
        groups = config.section("config_groups")
        for group in map(groups.section, groups.values):
            if "weights" not in group:
                continue
            weights = group.section("weights")
            stored_as = choice(group if "format" in group else config, "format", _FORMATS)
            if choice(weights, "type", ("int", "float"), "int") == "int" and stored_as != "pack-quantized":
                self._input_rules.add(_input_rule(group))
            choice(weights, "num_bits", (4, 8) if stored_as == "pack-quantized" else range(2, 9), 8)
            if "block_structure" in weights:
                self._blocks.append(block_size(weights, "block_structure"))
            elif weights.get("group_size", int, -1) != -1:
                self._blocks.append((1, weights.count("group_size")))

    def readers(self, module: Module) -> Readers:
        return {"weight": lambda: self._read(module)} if "weight_packed" in module or module.holds_codes() else {}

    def _read(self, module: Module) -> Quantized:
        matrix = replace(self._without_zeros(module), activations=self._activations(module))
        if "weight_zero_point" in module:
            matrix = replace(matrix, zeros=self._zeros(module, matrix))
        if "weight_g_idx" in module:
            groups = module.array("weight_g_idx", ["I32", "I64"], matrix.inputs)
            if (groups != -1).any():  # which is how it starts out
                return in_group_order(matrix, module, "weight_g_idx", groups)
        return matrix

    def _activations(self, module: Module) -> Int8Activations | None:
        """Modules are not matched to groups, so a rule holds only if every group of such weights has it."""
        rules = self._input_rules
        if (
            not rules
            or None in rules
            or "weight_packed" in module
            or module.files.dtype(f"{module.name}.weight") != "I8"
        ):
            return None
        if rules != {"static"} or "input_scale" not in module:
            return Int8Activations()
        zero = module.array("input_zero_point", ["I8"]).flat[0] if "input_zero_point" in module else 0
        return Int8Activations(float(module.array("input_scale", FLOATS).flat[0]), int(zero))

    def _without_zeros(self, module: Module) -> Quantized:
        if "weight_packed" not in module:
            codes = module.array("weight", ["I8", "F8_E4M3"], None, None)
            inputs = codes.shape[1]
            table = integers(8, zero=None) if codes.dtype == np.int8 else E4M3
        elif (codes := module.array("weight_packed", ["I32", "U8"], None, None)).dtype == np.uint8:
            inputs = codes.shape[1] * 2
            table = E2M1
        else:
            inputs = int(module.array("weight_shape", ["I32", "I64"], 2)[1])
            bits = next((bits for bits in (4, 8) if math.ceil(inputs * bits / 32) == codes.shape[1]), None)
            if bits is None:
                raise module.error("weight_packed", f"is {list(codes.shape)}, which does not hold {inputs} inputs")
            table = integers(bits, zero=2 ** (bits - 1))
            codes = codes.view(np.uint8)[:, : math.ceil(inputs * bits / 8)]
        shape = (len(codes), inputs)
        if "weight_global_scale" in module:
            scales = Scales(*module.two_levels("weight_scale", "weight_global_scale", shape, self._blocks), divide=True)
        else:
            scales = Scales(module.scales("weight_scale", shape, self._blocks))
        return Quantized(inputs=inputs, table=table, codes=codes.view(np.uint8), scales=scales)

    def _zeros(self, module: Module, matrix: Quantized) -> Runs:
        outputs = matrix.shape[0]
        zeros = module.array("weight_zero_point", ["I32", "I8", "F8_E4M3", *FLOATS])
        if zeros.dtype == np.int32 and zeros.ndim == 2:  # packed as the weights are, but along the outputs
            unsigned = unpack_bits(np.ascontiguousarray(zeros.T).view(np.uint8), matrix.bits)[:, :outputs].T
            zeros = (unsigned - np.uint8(2 ** (matrix.bits - 1))).view(np.int8)
        runs = module.spread("weight_zero_point", zeros, matrix.shape, self._blocks)
        if runs.length != matrix.group_size:
            raise module.error("weight_zero_point", "has other groups than weight_scale")
        return runs


def _input_rule(group: Fields) -> str | None:
    """Whether a group's activations are int8 with one scale or with others. None if they are no int8."""
    inputs = group.section("input_activations").values
    if not inputs or (inputs.get("type", "int"), inputs.get("num_bits", 8)) != ("int", 8):
        return None
    return "static" if not inputs.get("dynamic") and inputs.get("strategy", "tensor") == "tensor" else "dynamic"
