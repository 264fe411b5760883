"""Finding Paddle without importing it, and importing it without letting it take over the process."""

import ctypes
import logging
import os
import re
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, metadata
from pathlib import Path

from ..errors import StartupError, one_line
from ..interface import Probe
from ..machine import nvidia

_VENDOR_INDEX = "https://www.paddlepaddle.org.cn/packages/stable/cu126/"
INSTALL_GPU = f"pip install 'paddlepaddle-gpu>=3.1,<4' -i {_VENDOR_INDEX}"
_REMEDY = f"for a GPU, {INSTALL_GPU}; for the CPU, pip install 'slotserve[paddle-cpu]'"
_SIGACTION_BYTES = 512  # more than any platform's `struct sigaction`, whose layout need not be known


def probe() -> Probe:
    name = next((name for name in ("paddlepaddle-gpu", "paddlepaddle") if _version(name)), None)
    if name is None:
        return Probe(False, f"Paddle is not installed; {_REMEDY}")
    found = f"{name} {_version(name)}"
    if not (3, 1) <= tuple(map(int, re.findall(r"\d+", found)[:2])) < (4, 0):
        return Probe(False, f"{found} is installed, and 3.1 or a later 3.x is needed; {_REMEDY}")
    gpus = nvidia.gpu_count()
    if name == "paddlepaddle":
        hint = f"; to use the GPU, uninstall it and {INSTALL_GPU}" if gpus else ""
        return Probe(True, f"{found} on the CPU{hint}")
    if not gpus:
        return Probe(True, f"{found} on the CPU, since no NVIDIA GPU is visible")
    return Probe(True, f"{found}, {gpus} NVIDIA GPU{'s' * (gpus > 1)}", rank=15)


def import_paddle() -> None:
    """Call this before importing any module that imports Paddle."""
    if _is_amd_with_avx2():
        # Paddle's old copy of MKL takes slow kernels on any processor but Intel's, unless it is told otherwise.
        os.environ.setdefault("MKL_DEBUG_CPU_TYPE", "5")
    with _root_logger_kept(), _thread_variable_kept(), _sigterm_kept(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No ccache found")  # nothing is compiled
        try:
            import_module("paddle")
        except (ImportError, OSError) as error:
            raise StartupError(f"Paddle cannot be imported: {cause_of(error)}; {_REMEDY}") from None


def cause_of(error: BaseException) -> str:
    """One line of Paddle's message, without the C++ stack that it may begin with."""
    return one_line(str(error).rpartition("Error Message Summary:")[2].lstrip("- \n") or error)


def _version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _is_amd_with_avx2(cpuinfo: Path = Path("/proc/cpuinfo")) -> bool:
    return cpuinfo.exists() and {"AuthenticAMD", "avx2", "fma"} <= set(cpuinfo.read_text().split())


@contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Paddle adds a handler, which would print every line twice, and lowers the level."""
    root = logging.getLogger()
    handlers, level = list(root.handlers), root.level
    try:
        yield
    finally:
        root.handlers[:] = handlers
        root.setLevel(level)


@contextmanager
def _thread_variable_kept() -> Iterator[None]:
    """Paddle sets this variable if it is missing, and complains if it is above 1. Threads are set by a call instead."""
    before = os.environ.pop("OMP_NUM_THREADS", None)
    try:
        yield
    finally:
        os.environ.pop("OMP_NUM_THREADS", None)
        if before is not None:
            os.environ["OMP_NUM_THREADS"] = before


@contextmanager
def _sigterm_kept() -> Iterator[None]:
    """Paddle treats SIGTERM as a crash, which would end the server without a drain.

    It does so in C, unseen by the `signal` module, which in any case works only on the main thread.
    """
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(_SIGACTION_BYTES)
    sigaction(int(signal.SIGTERM), None, action)
    try:
        yield
    finally:
        sigaction(int(signal.SIGTERM), action, None)
