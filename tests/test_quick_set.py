"""What `make check` runs, leaves out and fails."""

import re
import shutil
import subprocess
import sys

from tests.support.processes import ROOT

CASES = """
import subprocess, sys
import pytest

@pytest.fixture
def real_model(): raise AssertionError

@pytest.fixture
def built_on_it(real_model): pass

def test_plain(): pass
def test_fixture(built_on_it): pass

@pytest.mark.slow
def test_marked(): raise AssertionError

def test_own_import(): import torch.nn
def test_misspelt_import(): import troch
def test_import_by_the_product(): import slotserve.backends.torch.ops
def test_import_by_a_child(): subprocess.run([sys.executable, "-c", "import torch"], check=True)

def test_offline():
    from huggingface_hub import constants, scan_cache_dir
    assert constants.HF_HUB_OFFLINE and not scan_cache_dir().repos
"""


def test_only_a_tests_own_needs_leave_it_out(tmp_path):
    tests = tmp_path / "tests"
    shutil.copytree(ROOT / "tests/support", tests / "support")
    files = {
        "__init__.py": "",
        "conftest.py": 'pytest_plugins = ["tests.support.quick"]',
        "test_cases.py": CASES,
        "test_whole_file.py": "import transformers\ndef test_in_file(): pass",
        "backends/torch/test_vendor.py": "def test_in_folder(): pass",
    }
    for name, text in files.items():
        (tests / name).parent.mkdir(parents=True, exist_ok=True)
        (tests / name).write_text(text)
    command = [sys.executable, "-m", "pytest", "tests", "--quick", "--verbose", "--tb=no"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120).stdout
    assert dict(re.findall(r"^\S+::test_(\w+) ([A-Z]+)", output, re.M)) == {
        "plain": "PASSED",
        "offline": "PASSED",
        "own_import": "SKIPPED",
        "misspelt_import": "FAILED",
        "import_by_the_product": "FAILED",
        "import_by_a_child": "FAILED",
    }, output
    assert "2 skipped, 2 deselected" in output
