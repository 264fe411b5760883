"""The probe, and what importing Paddle does to a process."""

import sys

import pytest

from slotserve.backends.machine import nvidia
from slotserve.backends.paddle import PaddleBackend, install
from tests.support.http import COMPLETIONS, connect
from tests.support.processes import run_command, server_process

INDEX = "https://www.paddlepaddle.org.cn/"

IMPORT = """
import logging, os, sys
from slotserve.backends.paddle import PaddleBackend, install

assert PaddleBackend.probe().usable and "paddle" not in sys.modules
os.environ.pop("OMP_NUM_THREADS", None)
install.import_paddle()
assert "paddle" in sys.modules and "OMP_NUM_THREADS" not in os.environ
assert (logging.root.handlers, logging.root.level) == ([], logging.WARNING)
"""
SERVE = """
import sys
from slotserve.server.cli import main

try:
    sys.exit(main())
finally:
    print("frameworks:", sorted({"paddle", "torch", "transformers"} & set(sys.modules)))
"""


@pytest.mark.parametrize(
    ("installed", "gpus", "usable", "rank", "said"),
    [
        ({}, 1, False, 0, INDEX),
        ({"paddlepaddle": "3.3.1"}, 0, True, 0, "paddlepaddle 3.3.1 on the CPU"),
        ({"paddlepaddle": "3.3.1"}, 1, True, 0, INDEX),
        ({"paddlepaddle-gpu": "2.6.2"}, 1, False, 0, INDEX),
        ({"paddlepaddle-gpu": "3.2.0"}, 0, True, 0, "no NVIDIA GPU"),
        ({"paddlepaddle-gpu": "3.10.0.post126"}, 2, True, 15, "2 NVIDIA GPUs"),
    ],
)
def test_probe(monkeypatch, installed, gpus, usable, rank, said):
    monkeypatch.setattr(install, "_version", installed.get)
    monkeypatch.setattr(nvidia, "gpu_count", lambda: gpus)
    probe = PaddleBackend.probe()
    assert (probe.usable, probe.rank, probe.idle_device) == (usable, rank, False)
    assert said in probe.detail


@pytest.mark.parametrize(
    ("vendor", "flags", "expected"),
    [("AuthenticAMD", "fma avx avx2", True), ("AuthenticAMD", "fma avx", False), ("GenuineIntel", "fma avx2", False)],
)
def test_mkl_is_steered_only_where_that_is_safe_and_needed(tmp_path, vendor, flags, expected):
    cpuinfo = tmp_path / "cpuinfo"
    assert not install._is_amd_with_avx2(cpuinfo)
    cpuinfo.write_text(f"vendor_id\t: {vendor}\nflags\t\t: sse2 {flags}\n")
    assert install._is_amd_with_avx2(cpuinfo) == expected


def test_importing_leaves_the_process_as_it_was():
    result = run_command(command=(sys.executable, "-c", IMPORT))
    assert (result.returncode, result.stderr) == (0, "")


async def test_a_server_needs_no_torch_and_still_ends_cleanly_on_sigterm(tiny_model):
    command, variables = (sys.executable, "-c", SERVE), {"OMP_NUM_THREADS": 4}
    with server_process(tiny_model, "--backend", "paddle", "--threads", 1, command=command, env=variables) as server:
        async with connect(server.url) as api:
            reply = await api.post(COMPLETIONS, prompt="Hello", max_tokens=4, ignore_eos=True)
        server.process.terminate()
        assert server.process.wait(40) == 0, server.log
        assert "frameworks: ['paddle']" in server.log
        assert "OMP_NUM_THREADS" not in server.log
    assert reply["usage"]["completion_tokens"] == 4
