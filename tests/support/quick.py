"""`pytest --quick`, which `make check` runs: the tests that need no download, tensor framework or browser.

A test is left out if it is in one of the folders or uses one of the fixtures below, is marked `slow`, or imports a
hidden package in test code. The rest run with those packages hidden, no hub and no package index. So any other way to
reach them is a failure, whatever this machine has installed or cached.
"""

import os
import runpy
import tempfile
from pathlib import Path

import pytest

TESTS = Path(__file__).parents[1]
HIDING = Path(__file__).parent / "hiding"
SLOW_FOLDERS = (
    *("backends/ascend", "backends/paddle", "backends/torch", "backends/trtllm"),
    *("clients", "deploy", "server/api/playground"),
)
SLOW_FIXTURES = {"real_model", "wheel"}  # and so any fixture that is built on them


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only the tests that need no download, framework or browser")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: left out of `make check`")
    if not config.getoption("quick"):
        return
    patch, empty_cache = pytest.MonkeyPatch(), tempfile.TemporaryDirectory()
    config.add_cleanup(patch.undo)
    config.add_cleanup(empty_cache.cleanup)
    patch.setenv("HF_HUB_CACHE", empty_cache.name)
    patch.setenv("HF_HUB_OFFLINE", "1")
    patch.setenv("PIP_NO_INDEX", "1")
    patch.setenv("PYTHONPATH", str(HIDING), prepend=os.pathsep)
    config.pluginmanager.register(_Selection(runpy.run_path(str(HIDING / "sitecustomize.py"))["HIDDEN"]))


class _Selection:
    def __init__(self, hidden):
        self._hidden = hidden

    def pytest_ignore_collect(self, collection_path):
        return any(collection_path.match(f"tests/{folder}") for folder in SLOW_FOLDERS) or None

    def pytest_collection_modifyitems(self, config, items):
        slow = {item for item in items if item.get_closest_marker("slow") or SLOW_FIXTURES & {*item.fixturenames}}
        config.hook.pytest_deselected(items=list(slow))
        items[:] = [item for item in items if item not in slow]

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector):
        report = yield
        if report.failed:
            self._skip_if_it_needs_more(report, report.call.excinfo.value, collector.path)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if report.failed and call.excinfo:
            self._skip_if_it_needs_more(report, call.excinfo.value, item.path)
        return report

    def _skip_if_it_needs_more(self, report, error, path):
        while error.__cause__:  # pytest wraps what a test file or a conftest raises on import
            error = error.__cause__
        if isinstance(error, ModuleNotFoundError) and (package := _package(error)) in self._hidden:
            importer = Path(pytest.ExceptionInfo.from_exception(error).traceback[-1].path)
            if importer.is_relative_to(TESTS):
                report.outcome = "skipped"
                report.longrepr = (str(path), 0, f"needs {package}, so only `make test` runs it")


def _package(error):
    return (error.name or "").partition(".")[0]
