"""What torch could run on here, found without importing it."""

import platform
import re
from importlib.util import find_spec
from pathlib import Path

from ..interface import Probe
from ..machine import nvidia

CUDA_BUILD_REMEDY = "this torch is built without CUDA; pip uninstall torch, then pip install 'slotserve[torch]'"
_INSTALL = "torch is not installed; pip install 'slotserve[torch]'"
_CUDA_RANK, _MPS_RANK = 20, 10


def probe() -> Probe:
    build = _build_record()
    if gpus := nvidia.gpu_count():
        if cuda := re.search(r"^cuda\b.*= *['\"]([\d.]+)", build or "", re.MULTILINE):
            return Probe(True, f"{gpus} NVIDIA GPU(s), torch for CUDA {cuda[1]}", _CUDA_RANK)
        remedy = _INSTALL if build is None else CUDA_BUILD_REMEDY
        return Probe(build is not None, f"{gpus} NVIDIA GPU(s), but {remedy}", _CUDA_RANK, idle_device=True)
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        if build is None:
            return Probe(False, f"an Apple GPU, but {_INSTALL}", _MPS_RANK, idle_device=True)
        return Probe(True, "an Apple GPU, through MPS", _MPS_RANK)
    return Probe(False, _INSTALL) if build is None else Probe(True, "torch on the CPU; no GPU is visible")


def _build_record() -> str | None:
    """The text of `torch.version`, or None where torch is not installed."""
    spec = find_spec("torch")
    if spec is None or spec.origin is None:  # a bare folder named torch has no origin
        return None
    file = Path(spec.origin).with_name("version.py")
    return file.read_text() if file.exists() else ""
