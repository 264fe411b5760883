"""The kernels' thread pool, with more threads than cores, so that any of them may be absent at any time."""

import os
from pathlib import Path

import numpy as np
import pytest

from slotserve.backends.cpu.library import Library, built_levels
from slotserve.backends.cpu.program import Program


def count_up(threads, additions=200, runs=20):
    """Each addition reads the one before, so a task that is lost, repeated or early changes the total."""
    program, rows = Program(Library(built_levels()[0], threads), 64), np.zeros(1, np.int64)
    total, ones = program.matrix(rows, 2048), program.matrix(rows, 2048)
    ones.data[:] = 1
    for _ in range(additions):
        program.record("combine", total, ones, False, total)
    for count in np.random.default_rng(threads).integers(0, 65, runs):
        rows[0], total.data[:] = count, 0
        program.run()
        assert (total.data[:count] == additions).all()
        assert not total.data[count:].any()
    return program


@pytest.mark.parametrize("threads", [1, 2, 3, 7])
def test_every_task_runs_once_and_in_its_kernels_turn(threads):
    count_up(threads)


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="threads are moved only on Linux")
def test_threads_stay_on_the_processors_that_they_were_given():
    allowed, before = os.sched_getaffinity(0), set(Path("/proc/self/task").iterdir())
    os.sched_setaffinity(0, {min(allowed)})
    try:
        program = count_up(2, runs=3)
        started = set(Path("/proc/self/task").iterdir()) - before
        assert [os.sched_getaffinity(int(thread.name)) for thread in started] == [{min(allowed)}]
        del program
    finally:
        os.sched_setaffinity(0, allowed)
