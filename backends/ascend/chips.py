"""The families of NPU that the backend serves, and the dtypes that each takes."""

import enum
import logging

from ..errors import StartupError

logger = logging.getLogger(__name__)


class Chip(enum.Enum):
    A2 = "A2"
    A3 = "A3"
    P310 = "310P"


# By `torch_npu.npu.get_soc_version()`. Names would mislead: the version called Ascend910B is not an A2.
_SERVED = {range(200, 220): Chip.P310, range(220, 240): Chip.A2, range(250, 260): Chip.A3}
_OTHERS = {range(100, 200): "a first-generation 910", range(240, 250): "a 310B", range(260, 270): "an Ascend 950"}


def identify(soc_version: int) -> Chip:
    for versions, chip in _SERVED.items():
        if soc_version in versions:
            return chip
    name = next((name for versions, name in _OTHERS.items() if soc_version in versions), "of an unknown kind")
    raise StartupError(
        f"this NPU is {name} (SoC version {soc_version}), and the ascend backend needs an A2, an A3 or a 310P; "
        "use --backend cpu"
    )


def choose_precision(chip: Chip, asked: str, stored: str) -> str:
    """`asked` is --dtype, and `stored` what the checkpoint was saved in."""
    if chip is Chip.P310:
        if asked not in ("auto", "float16"):
            raise StartupError(f"a 310P computes in float16 only, not {asked}; leave --dtype out")
        if asked == "auto" and stored != "float16":
            logger.warning("a 310P runs this %s model in float16, which can overflow; `slotserve verify` tells", stored)
        return "float16"
    if asked == "auto":
        return "float16" if stored == "float16" else "bfloat16"
    if asked not in ("float16", "bfloat16"):
        raise StartupError(f"fused attention on an {chip.value} cannot run in {asked}; use --dtype bfloat16 or float16")
    return asked
