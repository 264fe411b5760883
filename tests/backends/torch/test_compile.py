import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.processes import ROOT

SMALLEST_SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89
LAYER = {"attend", "merge", "store_kv", "rotate", "rotate_and_store", "gate", "add_norm"}
EXPERTS = {"route", "group_pairs", "multiply", "combine"}
SAMPLER = {"mask_logits", "penalize", "summarize", "choose"}


def build(cache, script, *arguments):
    """In a process of its own, since Triton cannot both interpret and compile."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(cache)}
    command = [sys.executable, "-m", f"{__package__}.{script}", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("capability", "layout", "fp8"), [("80", "q6_k", False), ("90", "fp8 blocks", True)])
def test_packed_kernels_compile(tmp_path, capability, layout, fp8):
    """Three tilings each, for linear layers and for experts. The script takes other layouts, or them all."""
    report = build(tmp_path, "compile_packed", capability, layout)
    products = [kernel for kernel in report["kernels"] if kernel["name"] == "multiply_packed"]
    assert [(kernel["tensor_cores"], kernel["fp8"]) for kernel in products] == [(True, fp8)] * 6
    assert max(kernel["shared"] for kernel in report["kernels"]) <= SMALLEST_SHARED_MEMORY
    assert report["recompiled"] == 0


def test_recurrent_kernels_compile(tmp_path):
    """The script takes any other capability, and a dtype."""
    report = build(tmp_path, "compile_recurrences", "90")
    kinds = {(kernel["name"], kernel["tensor_cores"]) for kernel in report["kernels"]}
    assert kinds == {("convolve", False), ("scan_token", False), ("invert_chunks", True), ("scan_chunks", True)}
    assert max(kernel["shared"] for kernel in report["kernels"]) <= SMALLEST_SHARED_MEMORY
    assert report["recompiled"] == 0


def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(lambda each: (each, build(tmp_path, "compile_kernels", each)), ["80", "90"]))
    for capability, report in reports:
        kernels = report["kernels"]
        assert {kernel["name"] for kernel in kernels} == LAYER | EXPERTS | SAMPLER
        assert all(kernel["cubin"] and kernel["target"].startswith(f"sm_{capability}") for kernel in kernels)
        assert max(kernel["shared"] for kernel in kernels) <= SMALLEST_SHARED_MEMORY
        # Both of attention's tilings in both 16-bit types, and a latent one. The experts' three for both products,
        # and with biases two activations and the second product.
        assert Counter(kernel["name"] for kernel in kernels if kernel["tensor_cores"]) == {"attend": 5, "multiply": 9}
        assert report["recompiled"] == 0  # no other batch, window or graph may compile while serving
