import pytest

from slotserve.backends.machine import host

GIB = 2**30


def machine(root, cgroup, files):
    for name, text in {"proc/meminfo": "MemAvailable: 8388608 kB", "proc/self/cgroup": cgroup, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(str(text))
    return root


@pytest.mark.parametrize(
    ("cgroup", "files", "free"),
    [
        ("0::/", {"memory.max": "max"}, 8),
        ("0::/", {"memory.max": 4 * GIB, "memory.current": 3 * GIB, "memory.stat": f"inactive_file {GIB}"}, 2),
        ("0::/pod/app", {"pod/app/memory.max": "max", "pod/memory.max": 3 * GIB, "pod/memory.current": 0}, 3),
        ("4:memory:/docker/1", {"memory/memory.limit_in_bytes": 2 * GIB, "memory/memory.usage_in_bytes": GIB}, 1),
    ],
)
def test_free_memory_respects_container_limits(tmp_path, cgroup, files, free):
    root = machine(tmp_path, cgroup, {f"sys/fs/cgroup/{name}": text for name, text in files.items()})
    assert host.free_memory(root) == free * GIB


@pytest.mark.parametrize(("quota", "cores"), [("max 100000", 4), ("150000 100000", 2), ("10000 100000", 1)])
def test_usable_cores_are_physical_and_within_the_quota(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)), raising=False)
    siblings = {
        f"sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list": f"{n % 4},{n % 4 + 4}" for n in range(8)
    }
    assert host.usable_cores(machine(tmp_path, "0::/", {"sys/fs/cgroup/cpu.max": quota, **siblings})) == cores
