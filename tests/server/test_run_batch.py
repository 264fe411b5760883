"""`slotserve run-batch`, from a file of requests to a file of replies."""

import asyncio
import fcntl
import json
import random
import signal
import sys

import pytest

from slotserve.backends import BackendError, StartupError
from slotserve.backends.cpu.backend import CpuBackend
from slotserve.server.api import replies
from slotserve.server.batch import command
from slotserve.server.batch.lines import read_lines
from slotserve.server.batch.routes import URLS, Routes
from slotserve.server.batch.rows import Output, error_row
from slotserve.server.settings import BatchSettings
from tests.support.http import CHAT, COMPLETIONS, HI, serving
from tests.support.processes import run_command

SMALL = {"threads": 1, "kv_cache_tokens": 1024, "max_num_seqs": 4}
# The command, killed outright when it has written half of its 21st row.
KILLED = """
import os, signal
from slotserve.server.batch.rows import Output
from slotserve.server.cli import main

def write(self, row, usual=Output.write):
    if self.rows == 20:
        usual(self, row._replace(data=row.data[:100]))
        os.kill(os.getpid(), signal.SIGKILL)
    usual(self, row)

Output.write = write
main()
"""


def line(custom_id, url=COMPLETIONS, **body):
    body = body or {"prompt": f"Hi {custom_id}", "max_tokens": 4, "seed": 1}
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False)


def rows_in(file):
    return [json.loads(row) for row in file.read_bytes().splitlines()]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


@pytest.fixture
def run(plain_model, files):
    async def run(lines, *more, **settings):
        files[0].write_bytes("\n".join(lines).encode(errors="surrogateescape"))
        common = {"model": plain_model, "backend": "cpu", "input_file": files[0], "output_file": files[1], **SMALL}
        await command.run([BatchSettings(**common | one) for one in (settings, *more)])
        return rows_in(files[1])

    return run


async def test_each_row_is_what_the_route_answers(run, plain_model):
    sampled = {"max_tokens": 6, "seed": 2}
    requests = [
        (CHAT, "choices", {"messages": HI, "logprobs": True, **sampled}),
        (COMPLETIONS, "choices", {"prompt": "é\n", "n": 8, "logprobs": 20, "max_tokens": 40, "seed": 2}),  # a long one
        ("/v1/messages", "content", {"messages": HI, "max_tokens": 6, "temperature": 0}),
        ("/tokenize", "tokens", {"prompt": "Hi"}),
    ]
    lines = [line(str(index), url, **body) for index, (url, _, body) in enumerate(requests)]
    vector = {"model": "vectors", "input": "Hi"}
    embedder = {"served_model_name": "vectors", "task": "embed"}
    *rows, embedded = await run([*lines, line("e", "/v1/embeddings", **vector)], embedder)
    async with serving(plain_model, **SMALL) as api:
        for row, (url, field, body) in zip(rows, requests, strict=True):
            assert (row["error"], row["response"]["status_code"]) == (None, 200)
            assert row["response"]["body"][field] == (await api.post(url, **body))[field]
    async with serving(plain_model, **SMALL, **embedder) as api:
        assert embedded["response"]["body"] == await api.post("/v1/embeddings", **vector)


async def test_a_bad_line_gets_a_row_of_its_own(run):
    bad = [
        ("{", None, "invalid_json_line"),
        (line('cut "off"')[:-9], 'cut "off"', "invalid_json_line"),
        (line(-1, temperature=float("nan")), -1, "invalid_json_line"),
        ('{"custom_id": 12', None, "invalid_json_line"),
        ("[1]", None, "invalid_request"),
        ('{"custom_id": "\udcff"}', None, "invalid_json_line"),
        ('{"url": "/tokenize", "body": {}}', None, "invalid_request"),
        ('{"custom_id": "a", "url": "/tokenize"}', "a", "invalid_request"),
        (line("b").replace("POST", "GET"), "b", "invalid_request"),
        (line("c", "/v1/load_lora_adapter"), "c", "invalid_url"),
        (line("d", prompt="Hi", stream=True), "d", "invalid_request"),
        (line("e", prompt="x" * 90_000), "e", "line_too_long"),
        (line("f", prompt="x" * 10_000), "f", "line_too_long"),
        (line("g", prompt="Hi", model="other"), "g", "model_not_found"),
        (line("h", prompt="Hi", temperature=-1), "h", "invalid_request_error"),
        (line("i", "/v1/messages", messages=[]), "i", "invalid_request_error"),
        ('{"custom_id": "j", "url": "/tokenize", "body": 3}', "j", "invalid_request_error"),
        (line(0), 0, "duplicate_custom_id"),
    ]
    lines = [one for index, (text, _, _) in enumerate(bad) for one in (line(index), text)]
    rows = await run(lines, max_body_bytes=10_000)
    assert [(row["custom_id"], row["error"]) for row in rows[::2]] == [(index, None) for index in range(len(bad))]
    assert [(row["custom_id"], row["error"]["code"]) for row in rows[1::2]] == [one[1:] for one in bad]
    assert [row["error"]["line"] for row in rows[1::2]] == list(range(2, len(lines) + 1, 2))


async def test_a_full_queue_only_delays_and_lines_are_read_as_rows_are_written(run, files, monkeypatch):
    ahead = []

    async def post(self, url, body, usual=Routes.post):
        ahead.append(json.loads(body)["seed"] - files[1].read_bytes().count(b"\n"))
        return await usual(self, url, body)

    monkeypatch.setattr(Routes, "post", post)
    monkeypatch.setattr(command, "MAX_AHEAD", 5)
    rows = await run([line(index, prompt="Hi", max_tokens=2, n=3, seed=index) for index in range(20)], max_queue=1)
    assert [row["response"]["status_code"] for row in rows] == [200] * 20
    assert 0 < max(ahead) <= 6


async def test_a_failed_backend_leaves_its_lines_for_the_next_run(run, files, monkeypatch):
    async def step(*_):
        await asyncio.sleep(0)
        raise BackendError("the device is gone")

    lines = [line("a", "/tokenize", prompt="Hi"), line("b"), line("c")]
    with monkeypatch.context() as patch:
        patch.setattr(CpuBackend, "step", step)
        with pytest.raises(BackendError, match=r"the device is gone.*again"):
            await run(lines)
    assert [(row["custom_id"], row["error"]) for row in await run(lines)] == [(name, None) for name in "abc"]


async def test_a_failed_step_costs_no_row(run, monkeypatch):
    failures = [MemoryError()] * 2

    async def step(*arguments, usual=CpuBackend.step):
        if failures:
            raise failures.pop()
        return await usual(*arguments)

    monkeypatch.setattr(CpuBackend, "step", step)
    lines = [line(index) for index in range(24)]
    assert [row["error"] for row in await run(lines[:4])] == [None] * 4
    failures += [MemoryError()] * 100
    with pytest.raises(BackendError, match="steps in a row"):
        await run(lines)
    failures.clear()
    assert [row["error"] for row in await run(lines)] == [None] * 24


async def test_a_reply_that_breaks_off_gets_an_error_row(run, monkeypatch):
    def pieces(_):
        yield b'{"data": [' + b"0," * replies.CHUNK_BYTES
        raise ValueError

    monkeypatch.setattr(replies, "pieces_of", pieces)
    (row,) = await run([line("a", "/v1/embeddings", input="Hi")], task="embed")
    assert (row["response"]["status_code"], row["error"]["code"]) == (500, "server_error")


async def test_a_missing_input_leaves_no_output(run, files):
    with pytest.raises(StartupError, match="cannot read"):
        await run([], input_file=files[0].with_name("absent"))
    assert not files[1].exists()


def test_killed_halfway_and_run_again_it_has_each_row_once(plain_model, files):
    source, output = files
    source.write_text("".join(line(f"row-{index}") + "\n" for index in range(40)))
    arguments = ("run-batch", plain_model, "-i", source, "-o", output, "--backend", "cpu", "--threads", 1)
    assert run_command(*arguments, command=(sys.executable, "-c", KILLED)).returncode == -signal.SIGKILL
    whole, _, torn = output.read_bytes().rpartition(b"\n")
    assert (whole.count(b"\n"), len(torn)) == (19, 100)
    done = run_command(*arguments)
    assert done.returncode == 0, done.stderr
    assert "40/40" in done.stderr
    assert output.read_bytes().startswith(whole)
    assert [(row["custom_id"], row["error"]) for row in rows_in(output)] == [(f"row-{n}", None) for n in range(40)]


def test_cut_at_any_byte_the_output_is_made_whole(files):
    source, output = files
    source.write_text("x\nx\n\n[]\n")

    def finish():
        written = Output(output)
        for one in written.resume(read_lines(source, "", URLS, 100)) or ():
            written.write(error_row(one))
        written.close()
        return output.read_bytes()

    whole = finish()
    for end in [1, len(whole) - 1, len(whole), *random.Random(0).sample(range(len(whole)), 30)]:
        output.write_bytes(whole[:end] + b"\0" * (end % 3))
        assert finish() == whole


async def test_another_batchs_output_is_refused_and_left_alone(run, files):
    lines = [line("a"), line("b")]
    await run(lines)
    ours = files[1].read_bytes()
    others = [
        (ours, [line("a"), line("b", prompt="Changed")], {}),
        (ours, lines[:1], {}),
        (ours, lines, {"served_model_name": "other"}),
        (ours[:70], lines[1:], {}),
        (b"notes", lines, {}),
        (b"notes\n", lines, {}),
        (lines[0].encode() + b"\n", lines, {}),
    ]
    for held, given, settings in others:
        files[1].write_bytes(held)
        with pytest.raises(StartupError, match="not this batch's output"):
            await run(given, **settings)
        assert files[1].read_bytes() == held
    files[1].write_bytes(ours)
    with files[1].open() as other_run:
        fcntl.flock(other_run, fcntl.LOCK_EX)
        with pytest.raises(StartupError, match="another run-batch"):
            await run(lines)
    await run(lines, backend="absent")  # with nothing left to do, nothing is loaded
    assert files[1].read_bytes() == ours


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n\r\n"), ("utf-8", " \r")])
def test_a_file_reads_the_same_however_it_was_saved(files, encoding, newline):
    def read(data):
        files[0].write_bytes(data)
        return [(one.row_id, one.custom_id, one.body, one.error) for one in read_lines(files[0], "", URLS, 999)]

    lines = [line("é"), line("a\u2028b")]
    plain = read("\n".join(lines).encode())
    assert [one[1] for one in plain] == ["é", "a\u2028b"]
    assert read((newline.join(lines) + newline).encode(encoding)) == plain
