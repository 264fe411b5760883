import contextlib
import os
from pathlib import Path

from slotserve.backends.torch import TorchBackend
from slotserve.backends.torch.options import TorchOptions

TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
EXPERT = {**TENSOR, "expert_parallel": True}


def on_cpu(kind=TorchBackend, **options):
    return kind(TorchOptions(device="cpu", **options))


def followers(parent=None):
    """The process ids of the ranks that `parent` has started, in order."""
    return [pid for pid in children(parent) if b"backends.torch.parallel" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def children(parent=None):
    found = []
    for task in Path(f"/proc/{parent or os.getpid()}/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # a thread that has just ended
            found += map(int, (task / "children").read_text().split())
    return sorted(found)


def running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def listening_addresses(pid):
    """In the kernel's own hexadecimal."""
    sockets = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            sockets.add(str(descriptor.readlink()))
    rows = [line.split() for table in Path(f"/proc/{pid}/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}
