"""Ends the vendor's worker processes where its own shutdown has not."""

import contextlib
import os
import sys
import threading
from typing import Any

_MPI_RANK_VARIABLES = frozenset({"OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"})


def mpi_workers() -> set[Any]:
    """This process's descendants that are MPI ranks, as psutil's processes."""
    import psutil

    workers = set()
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):  # it has ended, or is not ours to read
            if _MPI_RANK_VARIABLES & child.environ().keys():
                workers.add(child)
    return workers


def abandon(workers: set[Any]) -> None:
    """Kill the workers, which frees their GPUs, and keep MPI from waiting for them when this process exits."""
    import psutil

    for worker in workers:
        with contextlib.suppress(psutil.Error):
            worker.kill()
    if "mpi4py" in sys.modules:
        # mpi4py waits in one of these hooks, which run before atexit's, and the newest first.
        threading._register_atexit(_exit_at_once)  # type: ignore[attr-defined]


def _exit_at_once() -> None:
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    os._exit(1)
