"""Finding NVIDIA GPUs without a framework, and without starting CUDA, which is slow and does not survive a fork."""

import ctypes
import os
from pathlib import Path

# WSL has no /dev/nvidia*, and keeps the driver's libraries in a folder that the loader may not search.
_NVML_NAMES = ("libnvidia-ml.so.1", "/usr/lib/wsl/lib/libnvidia-ml.so.1")
_DEVICE_FOLDER = Path("/dev")


def gpu_count() -> int:
    """The GPUs that this process may use."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return 0
    present = _driver_count()
    if present is None:  # a container may be given GPUs without the management library
        present = sum(1 for _ in _DEVICE_FOLDER.glob("nvidia[0-9]*"))
    return present if visible is None or not present else _visible_count(visible, present)


def _driver_count() -> int | None:
    """Unlike /proc/driver/nvidia, NVML leaves out the host's GPUs that a container was not given."""
    for name in _NVML_NAMES:
        try:
            nvml = ctypes.CDLL(name)
        except OSError:
            continue
        if nvml.nvmlInit_v2() != 0:
            return 0
        count = ctypes.c_uint(0)
        failed = nvml.nvmlDeviceGetCount_v2(ctypes.pointer(count))
        nvml.nvmlShutdown()
        return 0 if failed else count.value
    return None


def _visible_count(visible: str, present: int) -> int:
    """As CUDA reads the list: it ends at the first entry that names no GPU, and a repeat voids it."""
    seen: set[str] = set()
    for entry in map(str.strip, visible.split(",")):
        if entry in seen:
            return 0
        if not (entry.startswith(("GPU-", "MIG-")) or (entry.isdecimal() and int(entry) < present)):
            break
        seen.add(entry)
    return len(seen)
