"""Runs the GPU tests, the benchmarks and a profile in under nine minutes, and writes a folder of reports.

It needs no network and no install: it runs the checkout, with any wheels that `make gpu-wheels` has fetched.
"""

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import tomllib

ROOT = Path(__file__).resolve().parents[1]
WHEELS = ROOT / "build/gpu-wheels"
LINES_QUOTED = 12  # of each part's log, in the summary
GRACE_SECONDS = 12  # for a part that is out of time to report. pytest first gives its workers ten

_DESCRIBE_GPU = """
import torch, triton
assert torch.cuda.is_available(), "torch sees no GPU"
print(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, torch {torch.__version__}, "
      f"CUDA {torch.version.cuda}, Triton {triton.__version__}")
"""


class Part(NamedTuple):
    name: str
    seconds: float  # it may also use what the parts before it have left
    arguments: list[str]  # of Python


def plan(folder: Path, tiny: bool) -> list[Part]:
    trial = ["--tiny"] if tiny else []

    def benchmark(shape: str, seconds: float, repeats: int, workloads: str) -> Part:
        flags = ["--mode=default", f"--repeats={repeats}", f"--server-log={folder / shape}-server.log", *trial]
        return Part(shape, seconds, ["-m", "benchmarks.gpu", shape, *flags, "--workload", *workloads.split()])

    # What is left out needs no GPU, or else a download.
    left_out = [f"--ignore=tests/backends/torch/{name}" for name in ("parallel", "test_compile.py", "test_portable.py")]
    tests = ["-m", "pytest", "tests/backends/torch", *left_out, "-k", "not real_model", "-p", "no:cacheprovider"]
    tests += ["-v", "--tb=short", f"--numprocesses={min(os.cpu_count() or 1, 12)}"]
    return [
        benchmark("8b", 130, 2, "single 256-clients 256-clients-sampled single-sampled long"),
        Part("tests", 140, [*tests, "--collect-only"] if tiny else tests),
        Part("profile", 55, ["-m", "benchmarks.gpu_profile", "8b", "30b-a3b", *trial]),
        Part("packed", 35, ["-m", "benchmarks.gpu_packed", *trial]),
        benchmark("30b-a3b", 165, 1, "single 256-clients 256-clients-sampled"),
    ]


def make_site(site: Path) -> None:
    """Makes `site` a folder from which Python can import this checkout and the wheels, and find the backends."""
    if wheels := sorted(WHEELS.glob("*.whl")):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", site, *wheels], check=False)  # if they are needed, the parts will say so
    (site / "slotserve").mkdir()
    for package in ("server", "backends", "sampling"):
        (site / "slotserve" / package).symlink_to(ROOT / package)
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    metadata = site / f"slotserve-{project['version']}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: slotserve\nVersion: {project['version']}\n")
    backends = "".join(f"{name} = {place}\n" for name, place in project["entry-points"]["slotserve.backends"].items())
    (metadata / "entry_points.txt").write_text(f"[slotserve.backends]\n{backends}")


def run(arguments: list[str], seconds: float, log: Path, environment: dict[str, str]) -> str:
    """Runs Python, interrupts it after that long, and says how it ended. Nothing that it starts is left running."""
    command = [sys.executable, *arguments]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        return "ok" if process.wait(seconds) == 0 else "FAILED"
    except subprocess.TimeoutExpired:
        # pytest prints its failures only at the end, and the other parts print where they were.
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
        return "OUT OF TIME"
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def write_report(machine: str, parts: list[Part], folder: Path, environment: dict[str, str], start: float) -> bool:
    """Runs every part, whatever became of the others, and tells whether all went well."""
    outcomes = []
    deadline = start
    with (folder / "summary.txt").open("w") as summary:

        def say(*lines: str) -> None:
            for stream in (sys.stdout, summary):
                print(*lines, sep="\n", file=stream, flush=True)

        say(machine)
        for part in parts:
            deadline += part.seconds
            began = time.monotonic()
            log = folder / f"{part.name}.log"
            server_log = folder / f"{part.name}-server.log"
            server_log.unlink(missing_ok=True)
            outcomes.append(run(part.arguments, deadline - began, log, environment))
            say(f"\n{part.name}: {outcomes[-1]}, in {time.monotonic() - began:.0f} s", *_lines(log)[-LINES_QUOTED:])
            # A figure means little if a kernel or a graph fell back.
            if warnings := [line for line in _lines(server_log) if "WARNING" in line]:
                say(*warnings)
    return set(outcomes) == {"ok"}


def _lines(log: Path) -> list[str]:
    return log.read_text(errors="replace").splitlines() if log.exists() else []


def describe_gpu() -> str:
    found = subprocess.run([sys.executable, "-c", _DESCRIBE_GPU], capture_output=True, text=True)
    if found.returncode:
        cause = found.stderr.strip().rpartition("\n")[2].removeprefix("AssertionError: ")
        sys.exit(f"no report, because it needs an NVIDIA GPU with torch and Triton: {cause}")
    return found.stdout.strip()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny", action="store_true", help="try every part out on the CPU; the figures mean nothing")
    flags = parser.parse_args()
    start = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))  # so that the part in hand is stopped too
    signal.signal(signal.SIGINT, signal.default_int_handler)  # or the parts of a background job would ignore it
    machine = "a trial on the CPU, with tiny models" if flags.tiny else describe_gpu()
    folder = flags.folder.resolve()
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as site:
        make_site(Path(site))
        path = os.pathsep.join(filter(None, (site, os.environ.get("PYTHONPATH"))))
        environment = {**os.environ, "PYTHONPATH": path, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1"}
        passed = write_report(machine, plan(folder, flags.tiny), folder, environment, start)
    print(f"\nThe report is in {folder}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
