"""`mxfp4`, as gpt-oss stores its experts: all of a layer's in one tensor, with the rows of gate and up alternating."""

from functools import partial

import ml_dtypes

from ..fields import Fields
from ..quantized.form import E2M1, Quantized, Runs, Scales
from .format import Format, Module, Readers

_GROUP = 32
_MATRICES = {  # the tensor that holds each, and its rows there
    "gate_proj": ("gate_up_proj", slice(0, None, 2)),
    "up_proj": ("gate_up_proj", slice(1, None, 2)),
    "down_proj": ("down_proj", slice(None)),
}


class Mxfp4(Format):
    stored = ("gate_up_proj_blocks", "gate_up_proj_scales", "down_proj_blocks", "down_proj_scales")

    def __init__(self, config: Fields) -> None:
        """It has no settings."""

    def readers(self, module: Module) -> Readers:
        if "down_proj_blocks" not in module:
            return {}
        shape = _checked_shape(module, "down_proj")
        return {
            f"{expert}.{name}.weight": partial(_read, module, tensor, expert, rows)
            for expert in range(shape[0])
            for name, (tensor, rows) in _MATRICES.items()
        }


def _checked_shape(module: Module, tensor: str) -> tuple[int, ...]:
    """Of the blocks: `[experts, outputs, groups, 16]`."""
    down, blocks, scales = (
        module.files.shape(f"{module.name}.{name}")
        for name in ("down_proj_blocks", f"{tensor}_blocks", f"{tensor}_scales")
    )
    if len(scales) != 3 or blocks != (*scales, _GROUP // 2) or blocks[:1] != down[:1] or 0 in blocks:
        raise module.error(f"{tensor}_blocks", f"is {list(blocks)}, and its scales are {list(scales)}")
    return blocks


def _read(module: Module, tensor: str, expert: int, rows: slice) -> Quantized:
    _, outputs, groups, _ = _checked_shape(module, tensor)
    codes = module.files.array(f"{module.name}.{tensor}_blocks", ["U8"], expert).reshape(outputs, -1)
    powers = module.files.array(f"{module.name}.{tensor}_scales", ["U8"], expert).view(ml_dtypes.float8_e8m0fnu)
    return Quantized(inputs=groups * _GROUP, table=E2M1, codes=codes, scales=Scales(Runs(powers, _GROUP))).rows(rows)
