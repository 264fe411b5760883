"""From the `device` option to a device that is really there."""

import torch

from ..errors import StartupError
from ..machine import nvidia
from ..machine.ranks import RankInfo
from .cuda.device import Cuda
from .device import Cpu, Device, Mps
from .options import TorchOptions
from .probe import CUDA_BUILD_REMEDY

_ALONE = RankInfo()


def choose_device(options: TorchOptions, rank: RankInfo = _ALONE) -> Device:
    """The device for this rank. The ranks of a host take consecutive GPUs, from the one that the option names."""
    kind, _, index = (_best_kind() if options.device == "auto" else options.device).partition(":")
    if rank.ranks > 1 and kind == "mps":
        raise StartupError("a model cannot be split across MPS devices; leave out the parallel sizes")
    if kind == "cuda":
        if options.cuda_graphs and options.triton is False:
            raise StartupError("option cuda_graphs needs the Triton kernels, and option triton is off")
        return Cuda(_gpu(int(index or 0) + rank.local_rank), options)
    if options.triton or options.cuda_graphs:
        raise StartupError(f"options triton and cuda_graphs need a CUDA device, and this is {kind}; leave them unset")
    if options.fp8_products:
        raise StartupError(f"option fp8_products needs a CUDA device, and this is {kind}; leave it unset")
    if kind == "cpu":
        return Cpu(torch.device("cpu"), options)
    if options.kv_dtype == "fp8":
        raise StartupError("option kv_dtype=fp8 needs 8-bit floats, which MPS lacks; leave it unset")
    if not torch.backends.mps.is_available():
        raise StartupError("device mps needs a Mac with Apple silicon; elsewhere use --backend-option device=auto")
    return Mps(torch.device("mps"), options)


def _best_kind() -> str:
    # A GPU that torch cannot reach is an error: serving from the CPU instead would go unnoticed.
    if torch.cuda.is_available() or nvidia.gpu_count():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _gpu(index: int) -> torch.device:
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if index < count:
        return torch.device("cuda", index)
    if count:
        problem = f"torch sees {count} GPU(s), numbered from 0; choose one, or check CUDA_VISIBLE_DEVICES"
    elif not nvidia.gpu_count():
        problem = "no NVIDIA GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES, or a container's --gpus"
    elif torch.version.cuda is None:
        problem = CUDA_BUILD_REMEDY
    else:
        problem = f"CUDA {torch.version.cuda} does not start; update the NVIDIA driver, or install a torch built for it"
    raise StartupError(f"device cuda:{index} is not available: {problem}")
