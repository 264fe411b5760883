"""The benchmarks that judge the server, at their smallest. Nothing here depends on speed or on memory."""

import re
import sys

from tests.support.processes import ROOT, run_command


def run_benchmark(name, *arguments):
    result = run_command(*arguments, command=(sys.executable, "-m", f"benchmarks.{name}"), env={"PYTHONPATH": ROOT})
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_a_small_soak_ends_with_every_request_accounted_for_and_every_block_free():
    report = run_benchmark("soak", "--streams", 24, "--rounds", 1, "--time-limit", 150)
    for claim in ("every admitted request ended", "the cache forced preemptions", "vllm:kv_cache_usage_perc is 0"):
        assert re.search(f"^ok +{claim}", report, re.MULTILINE), report


def test_the_overhead_benchmark_gets_every_token_of_the_zero_cost_backend(real_model):
    report = run_benchmark("overhead", real_model, "--streams", 8, "--tokens", 100, "--repeats", 1)
    assert "median over 8 streams" in report
