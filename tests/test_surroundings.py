"""The server as a process, short of descriptors or address space, held up, or with a log that nobody reads."""

import asyncio
import http.client
import logging
import os
import re
import resource
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from urllib.parse import urlsplit

import pytest

from slotserve.backends import SlotResult
from slotserve.server import logs
from tests.support.http import COMPLETIONS, connect, serving
from tests.support.processes import COMMAND, environment, run_command, server_process
from tests.support.scripted import Scripted

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce these limits alike")


def get(connection, path):
    connection.request("GET", path)
    with connection.getresponse() as response:
        response.read()
        return response.status


def test_a_log_that_nobody_reads_stops_neither_requests_nor_sigterm(plain_model):
    line = [*COMMAND, "serve", plain_model, "--port", "0", "--backend", "cpu"]
    with subprocess.Popen(line, env=environment(), stderr=subprocess.PIPE, text=True) as process:
        try:
            address = next(match[1] for text in process.stderr if (match := re.search(r"ready: .*//(.*)/v1", text)))
            with closing(http.client.HTTPConnection(address, timeout=30)) as connection:
                assert {get(connection, "/v1/models") for _ in range(2000)} == {200}
            process.terminate()
            assert process.wait(30) == 0
        finally:
            process.kill()


def test_dropped_lines_are_counted(monkeypatch):
    monkeypatch.setattr(logs, "MAX_UNWRITTEN_LINES", 5)
    reading, writing = os.pipe()
    handler = logs.BackgroundHandler(writing)
    for _ in range(100):
        handler.emit(logging.makeLogRecord({"msg": "x" * 100_000}))
    with os.fdopen(reading) as log:
        kept = [log.readline() for _ in range(5)]
        handler.emit(logging.makeLogRecord({"msg": "last"}))
        kept += iter(log.readline, "last\n")
    os.close(writing)
    assert kept[-1] == f"{101 - len(kept)} lines were dropped, as the log was not read\n"


@linux_only
def test_running_out_of_descriptors_is_logged_and_passes(plain_model):
    with server_process(plain_model, "--backend", "cpu") as server, ExitStack() as stack:
        address = urlsplit(server.url)
        first = stack.enter_context(closing(http.client.HTTPConnection(address.netloc, timeout=30)))
        assert get(first, "/livez") == 200
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (40, 40))
        with ExitStack() as others:
            for _ in range(60):
                others.enter_context(socket.create_connection((address.hostname, address.port)))
            server.wait_for_log("no file descriptors are left", seconds=30)
            assert [get(first, path) for path in ("/", "/openapi.json", "/metrics", "/health")] == [200] * 4
            first.request("POST", COMPLETIONS, '{"prompt": "a", "guided_regex": "a"}')
            with first.getresponse() as response:
                assert (response.status, b"Too many open files" in response.read()) == (503, True)
        assert "Traceback" not in server.log


@linux_only
async def test_the_server_fits_a_modest_address_space(plain_model):
    limited = ("bash", "-c", 'ulimit -v 1500000 && exec "$@"', "bash", *COMMAND)
    with server_process(plain_model, "--backend", "cpu", "--threads", 2, command=limited) as server:
        async with connect(server.url) as api:
            reply = await api.post(COMPLETIONS, prompt="a", guided_regex="[0-9]{3}")
    assert reply["choices"][0]["text"].isdigit()


@linux_only
def test_too_little_address_space_is_one_line(plain_model):
    limited = ("bash", "-c", 'ulimit -v 1500000 && exec "$@"', "bash", *COMMAND)
    for flags in (["--kv-cache-tokens", 10**7], ["--max-num-batched-tokens", 10**7]):
        result = run_command("serve", plain_model, "--port", 0, "--backend", "cpu", *flags, command=limited)
        assert (result.returncode, "Traceback" in result.stderr) == (1, False), result.stderr
        assert result.stderr.splitlines()[-1].startswith("slotserve: ")


@pytest.mark.parametrize("cache_groups", [{}, {"cache_groups": ()}])
async def test_a_held_loop_is_not_a_stuck_backend(plain_model, cache_groups):
    class Interrupted(Scripted):
        async def step(self, batch, slots):
            if not self.rows:
                asyncio.get_running_loop().call_soon(time.sleep, 1.2)
            results = await super().step(batch, slots)
            self.steps = getattr(self, "steps", 0) + 1
            return [] if cache_groups and self.steps == 1 else results or [SlotResult(batch.slots.item(0), [9])]

    async with serving(plain_model, Interrupted(plain_model, "a", delay=0.01, **cache_groups), stall_timeout=1) as api:
        await api.post(COMPLETIONS, prompt="a", max_tokens=3)
        assert api.server.state.failure is None
