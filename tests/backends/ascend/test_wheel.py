"""The real torch-npu wheel, in processes of its own. Placeholders stand in for CANN's libraries."""

import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.support.checkpoints import save_tiny, settings_for

from .conftest import FUSABLE, FUSABLE_EXPERTS, save_encoder
from .standin import SCHEMAS
from .test_packed import CHECKPOINTS

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torch-npu is built for Linux only")

ROOT = Path(__file__).parents[3]
EMPTY_LIBRARIES = ["hccl", "acl_op_compiler", "acl_tdt_channel", "ge_runner", "graph", "atb"]
VENDOR_SYMBOL = re.compile(r" U ((?:acl|rt[A-Z]|Msprof|Hccl|_ZN3atb|_ZN2ge)\w+)$", re.MULTILINE)


def run(*command, **environment):
    result = subprocess.run(
        command, cwd=ROOT, env={**os.environ, **environment}, capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr[-4000:]
    return result


@pytest.fixture(scope="module")
def wheel():
    """Kept under build/ between runs. It must stay out of the test environment, where it would break `import torch`."""
    version = torch.__version__.partition("+")[0]
    folder = ROOT / "build" / f"torch-npu-{version}-{sys.implementation.cache_tag}-{platform.machine()}"
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            target = Path(scratch, "wheel")
            run(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", target, f"torch-npu=={version}")
            target.rename(folder)
    return folder


@pytest.fixture
def placeholders(wheel, tmp_path):
    """Every function of CANN that the wheel links to, returning zero."""
    symbols = set(VENDOR_SYMBOL.findall(run("nm", "-D", "-u", *wheel.glob("torch_npu/**/*.so")).stdout))
    functions = [f"long {symbol}(void) {{ return 0; }}" for symbol in sorted(symbols - {"aclGetRecentErrMsg"})]
    functions.append('const char *aclGetRecentErrMsg(void) { return ""; }')
    for name, source in {"ascendcl": "\n".join(functions), **dict.fromkeys(EMPTY_LIBRARIES, "")}.items():
        (tmp_path / f"{name}.c").write_text(source)
        run("cc", "-shared", "-fPIC", "-o", tmp_path / f"lib{name}.so", tmp_path / f"{name}.c")
    return tmp_path


def test_schemas_and_calls_are_the_wheels(wheel, placeholders, fusable, tmp_path):
    save_tiny(half_turned := tmp_path / "model", "phi3", dtype="float16", partial_rotary_factor=0.5, **FUSABLE)
    save_tiny(sparse := tmp_path / "sparse", "qwen3_moe", dtype="float16", **FUSABLE_EXPERTS)
    save_tiny(sinks := tmp_path / "sinks", "gpt_oss", dtype="float16", **settings_for("gpt_oss", "npu"))
    save_tiny(hybrid := tmp_path / "hybrid", "qwen3_5_text", dtype="bfloat16", **settings_for("qwen3_5_text", "npu"))
    save_encoder(encoder := tmp_path / "encoder")
    packed = [CHECKPOINTS[name](tmp_path / name).folder for name in ("modelslim", "dynamic experts", "awq experts")]
    result = run(
        *(sys.executable, "-m", "tests.backends.ascend.on_the_wheel", fusable[0], half_turned, sparse, encoder),
        *(*packed, hybrid),
        sinks,
        PYTHONPATH=str(wheel),
        LD_LIBRARY_PATH=str(placeholders),
        TORCH_DEVICE_BACKEND_AUTOLOAD="0",
        OMP_NUM_THREADS="1",
    )
    assert re.findall(r".*(?:instead|without them).*", result.stderr) == [
        f"this NPU has no fused attention for {option}, so the portable operator runs instead"  # the 310P
        for option in ("bidirectional attention", "a sliding window", "learned sinks")
    ]
    assert set(json.loads(result.stdout.splitlines()[-1])) == set(SCHEMAS)


def test_without_cann(wheel, fusable, tmp_path):
    (tmp_path / "davinci0").touch()
    code = (
        "import pathlib, sys; from slotserve.backends.ascend import vendor; from slotserve.server.cli import main;"
        f"vendor.DEVICE_FILES = pathlib.Path({str(tmp_path)!r}); sys.exit(main())"
    )
    result = subprocess.run(
        [sys.executable, "-c", code, "verify", fusable[0], "--backend", "ascend"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(wheel), "LD_LIBRARY_PATH": ""},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert re.search(r"cannot find CANN \(libhccl.so\); install the CANN toolkit.*set_env.sh`$", result.stderr)
