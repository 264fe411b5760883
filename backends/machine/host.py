"""The memory and processors that this process may use, container limits included."""

import contextlib
import ctypes
import math
import mmap
import os
import resource
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

# Per cgroup version: the limit, the usage, and the part of the usage that the kernel can drop.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h


def free_memory(root: Path = Path("/")) -> int:
    available = _field(root / "proc/meminfo", "MemAvailable:") * 1024
    amounts = [available or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2]
    for folder in _cgroups(root, "memory"):
        for limit_file, usage_file, droppable in _MEMORY_FILES:
            if limit := _numbers(folder / limit_file):
                used = sum(_numbers(folder / usage_file)) - _field(folder / "memory.stat", droppable)
                amounts.append(max(limit[0] - used, 0))
    for limit_kind, usage in ((resource.RLIMIT_AS, "VmSize:"), (resource.RLIMIT_DATA, "VmData:")):
        if (most := resource.getrlimit(limit_kind)[0]) != resource.RLIM_INFINITY:  # as `ulimit -v` and `-d` set
            amounts.append(max(most - _field(root / "proc/self/status", usage) * 1024, 0))
    return min(amounts)


def tune_allocator() -> None:
    """Have glibc keep little of what a long request frees. It is for a process of our own, before it starts threads.

    By default each thread has a heap, which serves blocks of up to 32 MiB and keeps up to 64 MiB once they are freed.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)
        mallopt(_M_MMAP_THRESHOLD, 16 * 2**20)
        mallopt(_M_TRIM_THRESHOLD, 32 * 2**20)


def return_freed_memory() -> None:
    """Give the system the free pages in the middle of the heap, or a long request would leave its peak behind."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def usable_cores(root: Path = Path("/")) -> int:
    """Physical cores within the affinity mask and the CPU quota. A core's second thread adds no arithmetic."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    counts = [len({_text(root / topology.format(cpu)) or cpu for cpu in cpus})]
    for folder in _cgroups(root, "cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        for quota in (_numbers(folder / "cpu.max"), version_1):
            if len(quota) == 2:  # "max" and -1 are not read as numbers
                counts.append(math.ceil(quota[0] / quota[1]))
    return max(min(counts), 1)


def untouched(shape: Sequence[int], dtype: DTypeLike, *, huge_pages: bool = False) -> NDArray[Any]:
    """Page-aligned zeros that take memory only where they are written."""
    count = math.prod(shape)
    size = max(count * np.dtype(dtype).itemsize, 1)
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot map {size / 2**20:.0f} MiB") from error
    with contextlib.suppress(AttributeError, OSError):  # advice that only some kernels take
        memory.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(memory, dtype, count).reshape(shape)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, since any of them may hold the limit."""
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            relative = Path(path.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _text(file: Path) -> str:
    try:
        return file.read_text()
    except OSError:
        return ""


def _numbers(file: Path) -> list[int]:
    return [int(word) for word in _text(file).split() if word.isdigit()]


def _field(file: Path, name: str) -> int:
    lines = (line.split() for line in _text(file).splitlines())
    return next((int(words[1]) for words in lines if words[:1] == [name]), 0)
