"""`make gpu-report`, as far as it can be tried without a GPU."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.support.processes import ROOT

pytest.importorskip("tomllib")

from benchmarks import gpu_report, shapes


def run_report(*arguments):
    command = [sys.executable, "-m", "benchmarks.gpu_report", *arguments]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=480)


@pytest.mark.slow
def test_every_part_runs_in_the_tiny_mode(tmp_path):
    done = run_report(tmp_path, "--tiny")
    assert done.returncode == 0, done.stdout + done.stderr
    summary = (tmp_path / "summary.txt").read_text()
    assert re.findall(r"^(\S+): ok", summary, re.MULTILINE) == ["8b", "tests", "profile", "packed", "30b-a3b"]
    assert len(re.findall(r" [1-9]\d* tokens/s .* prompts of [34]\d,", summary)) == 8
    assert "test_family" in (tmp_path / "tests.log").read_text()
    assert "aten::" in (tmp_path / "profile.log").read_text()
    assert "ready" in (tmp_path / "8b-server.log").read_text()


def test_without_a_gpu_it_says_so_in_one_line(tmp_path):
    done = run_report(tmp_path / "report")
    [line] = (done.stdout + done.stderr).splitlines()
    assert "needs an NVIDIA GPU" in line
    assert done.returncode == 1
    assert not (tmp_path / "report").exists()


def test_it_goes_on_after_a_part_hangs_or_fails(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu_report, "GRACE_SECONDS", 0.2)  # in a background job, the part ignores SIGINT
    parts = [
        gpu_report.Part("hangs", 0.2, ["-c", "import time; time.sleep(600)"]),
        gpu_report.Part("fails", 60, ["-c", "raise SystemExit('the cause')"]),
        gpu_report.Part("passes", 60, ["-c", "print('a figure')"]),
    ]
    assert not gpu_report.write_report("a machine", parts, tmp_path, dict(os.environ), time.monotonic())
    summary = (tmp_path / "summary.txt").read_text()
    assert re.search("hangs: OUT OF TIME.*fails: FAILED.*the cause.*passes: ok.*a figure", summary, re.DOTALL)


def test_a_part_that_is_out_of_time_gets_to_report(tmp_path):
    script, log = "import signal, sys; signal.sigwait({signal.SIGINT}); sys.exit('its failures')", tmp_path / "log"
    # The part inherits the mask, so the signal waits for it, however slowly it starts.
    usual = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        assert gpu_report.run(["-S", "-c", script], 0, log, dict(os.environ)) == "OUT OF TIME"
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, usual)
    assert log.read_text() == "its failures\n"


def test_the_shapes_have_as_many_weights_as_the_real_models():
    real = {"135m": 134_515_008, "8b": 8_030_261_248, "30b-a3b": 30_532_122_624, "0.8b-hybrid": 752_393_024}
    assert {name: shapes.weight_count(shapes.SHAPES[name]) for name in real} == real


def test_the_limits_come_to_under_nine_minutes(tmp_path):
    assert sum(part.seconds for part in gpu_report.plan(tmp_path, tiny=False)) + gpu_report.GRACE_SECONDS < 540
