"""A signal ends a download, and the next start finishes it."""

import signal
import subprocess

import pytest

from tests.support.processes import COMMAND, environment, server_process

from .repositories import NAME, sharded

FLAGS = ("--backend", "cpu", "--threads", "1", "--kv-cache-tokens", "256")


@pytest.fixture
def stalling(hub, plain):
    hub.push(NAME, sharded(plain, "a.safetensors", "b.safetensors"))
    hub.stalling.add("b.safetensors")
    return hub


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_serve(stalling, tmp_path, number):
    # With such patience, a process that waited for its download would outlast the test.
    with server_process(NAME, *FLAGS, env={"HF_HUB_DOWNLOAD_TIMEOUT": 600}, ready=False) as server:
        assert stalling.stalled.wait(60), server.log
        server.process.send_signal(number)
        assert server.process.wait(20) == 0
        assert "Traceback" not in server.log
    assert list(tmp_path.rglob("*.incomplete"))
    stalling.stalling.clear()
    with server_process(NAME, *FLAGS) as server:
        assert f"is at commit {stalling.refs[NAME, 'main']}" in server.log
    assert not list(tmp_path.rglob("*.incomplete"))


def test_verify(stalling, tmp_path):
    env = environment({"HF_HUB_DOWNLOAD_TIMEOUT": 600})
    # A shell starts a background job with SIGINT ignored, and children inherit that unless it has a handler here.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*COMMAND, "verify", NAME, *FLAGS], env=env, cwd=tmp_path)
    signal.signal(signal.SIGINT, usual)
    with process:
        try:
            assert stalling.stalled.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130
        finally:
            process.kill()
