import json
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SMALLEST_SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89
LAYER = {"attend", "merge", "store_kv", "rotate", "rotate_and_store", "gate", "add_norm"}
EXPERTS = {"route", "group_pairs", "multiply", "combine"}
SAMPLER = {"mask_logits", "penalize", "summarize", "choose"}


def test_kernels_compile_for_ampere_and_hopper(tmp_path):
    """In processes of their own, since Triton cannot both interpret and compile."""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}

    def build(capability):
        command = [sys.executable, Path(__file__).with_name("compile_kernels.py"), capability]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        return capability, json.loads(done.stdout)

    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(build, ["80", "90"]))
    for capability, report in reports:
        kernels = report["kernels"]
        assert {kernel["name"] for kernel in kernels} == LAYER | EXPERTS | SAMPLER
        assert all(kernel["cubin"] and kernel["target"].startswith(f"sm_{capability}") for kernel in kernels)
        assert max(kernel["shared"] for kernel in kernels) <= SMALLEST_SHARED_MEMORY
        # Both of attention's tilings in both 16-bit types, and the experts' three for both of their products.
        assert Counter(kernel["name"] for kernel in kernels if kernel["tensor_cores"]) == {"attend": 4, "multiply": 6}
        assert report["recompiled"] == 0  # no other batch, window or graph may compile while serving
