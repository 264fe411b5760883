"""A slow load says how far it has come."""

import io
import logging
from itertools import count
from types import SimpleNamespace

import pytest

from slotserve.backends import LoadConfig
from slotserve.backends.cpu import CpuBackend
from slotserve.backends.model import progress


@pytest.fixture(autouse=True)
def _logged(caplog):
    caplog.set_level(logging.INFO, progress.logger.name)


def every_call_takes(monkeypatch, seconds):
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=count(0, seconds).__next__))
    monkeypatch.setattr(progress, "os", SimpleNamespace(isatty=lambda _: False))


def test_a_log_gets_a_line_every_few_seconds_and_none_for_a_quick_load(monkeypatch, caplog):
    every_call_takes(monkeypatch, 2)
    assert list(progress.with_progress("ab")) == ["a", "b"]
    assert list(progress.with_progress(range(7))) == list(range(7))
    assert caplog.messages == ["loading weights: 3 of 7 layers in 6 s", "loading weights: 6 of 7 layers in 12 s"]


def test_a_terminal_gets_a_bar_unless_the_log_is_quiet(monkeypatch, caplog):
    monkeypatch.setattr(progress, "os", SimpleNamespace(isatty=lambda _: True, get_terminal_size=lambda _: (80, 24)))
    monkeypatch.setattr(progress, "_SECONDS_BEFORE_A_BAR", 0)
    for level in (logging.INFO, logging.WARNING):
        caplog.set_level(level, progress.logger.name)
        monkeypatch.setattr("sys.stderr", terminal := io.StringIO())
        assert list(progress.with_progress("abc")) == ["a", "b", "c"]
        assert ("0/3" in terminal.getvalue()) == (level == logging.INFO)


async def test_a_backend_reports_its_layers(plain_model, monkeypatch, caplog):
    every_call_takes(monkeypatch, 60)
    backend = CpuBackend()
    await backend.load(LoadConfig(model=plain_model, kv_cache_tokens=256))
    await backend.close()
    assert any(message.startswith("loading weights: 1 of") for message in caplog.messages)
