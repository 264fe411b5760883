"""Finding, opening and watching an NPU through torch-npu."""

import importlib
import os
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import StartupError, one_line
from ..machine import host
from .chips import Chip, identify

if TYPE_CHECKING:
    import torch

DEVICE_FILES = Path("/dev")
PCI_DEVICES = Path("/sys/bus/pci/devices")
DEVICE_TYPE = "npu"
FRACTAL_NZ = 29  # the tiled memory format that a 310P's matrix unit reads
INSTALL = "install a CPU build of torch, then pip install 'slotserve[ascend]'"

_CANN_LIBRARY = re.compile(r"lib(hccl|ascendcl|acl_\w+|ge_runner|graph)\.so")
_DRIVER_LIBRARY = re.compile(r"lib(ascend_hal|drvdsmi_host)\.so")
# A lost heartbeat, a failed transfer, a core that trapped or timed out, or the end of the launch queue.
_FATAL = re.compile(r"error code is 5070(1[0-8]|3[45])\b|Inner error")
_ACCELERATOR_CLASS = "0x12"


@dataclass(frozen=True)
class Npu:
    api: Any  # the torch_npu module
    device: "torch.device"
    chip: Chip

    def fault(self, error: Exception | None = None) -> str | None:
        """Why the device can serve no more, after `error` if there was one, or None if it still can.

        Once a queued launch has failed, torch-npu raises one error, and from then on drops all work in silence. So
        only a new result shows that the device works.
        """
        import torch

        if error is not None and _FATAL.search(str(error)):
            return one_line(error)
        number = random.SystemRandom().randrange(1, 2**22)  # stale memory must not hold the answer
        try:
            self.api.npu.synchronize(self.device)
            half = torch.full((1,), number, dtype=torch.float32, device=self.device)
            total = (half + half).item()
        except RuntimeError as again:
            return None if "out of memory" in str(again) and not _FATAL.search(str(again)) else one_line(again)
        return None if total == 2 * number else "it no longer runs operators; torch-npu's log has the first error"

    def require_alive(self, during: str, option: str) -> None:
        """Called after work at load whose errors were caught. `option` is the one that leaves the work out."""
        if fault := self.fault():
            raise StartupError(f"NPU {self.device.index} failed during {during}; try the option {option}: {fault}")

    @contextmanager
    def trying(self, name: str, option: str = "fused=false") -> Iterator[None]:
        """Runs a check at load outside the launch queue, so that an operator that fails leaves the device working."""
        api = self.api.npu
        api.synchronize(self.device)
        try:
            stream = api.SyncLaunchStream(self.device)
        except RuntimeError:  # it is documented for A2 and A3 only
            stream = api.current_stream()
        with api.stream(stream):
            yield
        self.require_alive(f"the check of {name}", option)

    def free_memory(self) -> int:
        self.api.npu.empty_cache()
        free = int(self.api.npu.mem_get_info(self.device)[0])
        return min(free, host.free_memory()) if self.chip is Chip.P310 and _shares_host_memory() else free


def _shares_host_memory() -> bool:
    """A 310P that is no PCIe card is the host itself, as on an Atlas 200I Pro, and overstates its free memory."""
    classes = (path.read_text() for path in PCI_DEVICES.glob("*/class"))
    return PCI_DEVICES.is_dir() and not any(code.startswith(_ACCELERATOR_CLASS) for code in classes)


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
