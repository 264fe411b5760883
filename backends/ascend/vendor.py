"""Finding, opening and watching an NPU through torch-npu."""

import importlib
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import StartupError, one_line
from .chips import Chip, identify

if TYPE_CHECKING:
    import torch

DEVICE_FILES = Path("/dev")
DEVICE_TYPE = "npu"
FRACTAL_NZ = 29  # the tiled memory format that a 310P's matrix unit reads
INSTALL = "install a CPU build of torch, then pip install 'slotserve[ascend]'"

_CANN_LIBRARY = re.compile(r"lib(hccl|ascendcl|acl_\w+|ge_runner|graph)\.so")
_DRIVER_LIBRARY = re.compile(r"lib(ascend_hal|drvdsmi_host)\.so")
# A lost heartbeat, a failed transfer, or a core that trapped or timed out.
_FAULT_CODE = re.compile(r"error code is 5070(1[0-8]|3[45])\b")


@dataclass(frozen=True)
class Npu:
    api: Any  # the torch_npu module
    device: "torch.device"
    chip: Chip

    def fault(self, error: Exception) -> str | None:
        """Why the device can serve no more after `error`, or None if it still can."""
        if _FAULT_CODE.search(str(error)):
            return one_line(error)
        try:
            self.api.npu.synchronize(self.device)
        except RuntimeError as again:
            return one_line(again)
        return None


def count_devices() -> int:
    return len(list(DEVICE_FILES.glob("davinci[0-9]*")))


def open_npu(index: int) -> Npu:
    """Makes an NPU the calling thread's device, which torch-npu remembers for each thread."""
    os.environ.setdefault("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True")  # steps of many sizes fragment memory
    api = _import_torch_npu()
    import torch

    require_npu(api, index)
    device = torch.device(DEVICE_TYPE, index)
    try:
        api.npu.set_device(device)
        chip = identify(api.npu.get_soc_version())
        api.npu.set_compile_mode(jit_compile=False)  # or every new batch size would be compiled
        if chip is Chip.P310:
            api.npu.config.allow_internal_format = True
    except RuntimeError as error:
        raise StartupError(f"NPU {index} does not start; check `npu-smi info`: {one_line(error)}") from error
    return Npu(api, device, chip)


def require_npu(api: Any, index: int) -> None:
    count = api.npu.device_count()
    if count == 0:
        raise StartupError("torch-npu sees no NPU; check `npu-smi info`, and that ASCEND_RT_VISIBLE_DEVICES ascends")
    if index >= count:
        raise StartupError(f"there is no NPU {index}; set the ascend option `device` to an index below {count}")


def _import_torch_npu() -> Any:
    """Imports it before torch, whose own import would otherwise load torch-npu and bury the cause of a failure."""
    try:
        return importlib.import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        if library := _CANN_LIBRARY.search(str(error)):
            raise StartupError(
                f"torch-npu cannot find CANN ({library[0]}); install the CANN toolkit, "
                "then run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`"
            ) from error
        if library := _DRIVER_LIBRARY.search(str(error)):
            raise StartupError(
                f"CANN cannot find the NPU driver ({library[0]}); install it, "
                "or mount /usr/local/Ascend/driver/lib64 into the container"
            ) from error
        raise StartupError(
            f"torch-npu does not import; it needs a CPU build of torch of the same version: {one_line(error)}"
        ) from error
