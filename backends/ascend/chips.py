"""The families of NPU that the backend serves, and the dtypes that each takes."""

import enum

from ..errors import StartupError


class Chip(enum.Enum):
    A2 = "A2"
    A3 = "A3"
    P310 = "310P"

    @property
    def dtypes(self) -> tuple[str, ...]:
        """What its fused attention can run in, best first."""
        return ("float16",) if self is Chip.P310 else ("bfloat16", "float16")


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
