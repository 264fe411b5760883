"""What the log tells an operator, and what it never holds."""

import json
import logging
import re
from importlib.metadata import version
from urllib.request import HTTPError, urlopen

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slotserve.backends import SlotResult
from slotserve.server.api.errors import ApiError
from slotserve.server.api.request_log import failure_fields
from tests.support.http import CHAT, COMPLETIONS, HI, serving, until
from tests.support.processes import run_command, server_process
from tests.support.scripted import Scripted

TRACE, PARENT = "1f" * 16, "2e" * 8
SECRET = 'it\'s "secret": secret\nsecret'


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": True}}


def request_lines(caplog):
    return [record for record in caplog.records if record.name.endswith("request_log")]


async def test_a_refusal_is_logged_with_its_reason_and_none_of_its_text(plain_model, caplog):
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"$ref": SECRET}}}
    refused = [
        (CHAT, {"model": SECRET}, "model", "the model ... does not exist"),
        (CHAT, {"messages": [{"role": SECRET, "content": SECRET}]}, "messages", "messages[0].role"),
        (CHAT, {"temperature": SECRET}, "temperature", "Expected `float"),
        (CHAT, {"logit_bias": {SECRET: 1}}, "logit_bias", "logit_bias"),
        (CHAT, {"response_format": schema}, "response_format", "response_format"),
        (CHAT, {"structured_outputs": {"regex": f"({SECRET}"}}, "structured_outputs", "cannot be enforced"),
        (CHAT, {"tools": [tool("secret", type="object", properties={"secret": {"type": SECRET}})]}, "tools", "tool"),
        (CHAT, {"tools": [tool("a")], "tool_choice": tool("secret")}, "tool_choice", "which is not in tools"),
        (COMPLETIONS, {"prompt": ["a", SECRET * 50]}, "prompt", "in prompt[1], the prompt has"),
    ]
    async with serving(plain_model, Scripted(plain_model, "a", max_model_len=512), access_log=False) as api:
        caplog.set_level(logging.INFO, "slotserve")
        await api.post(CHAT, messages=HI, max_tokens=1)
        for path, body, *_ in refused:
            await api.session.post(path, json={"messages": HI, **body} if path == CHAT else body)
            await until(lambda: not api.server.state.open_requests)
        await api.session.post(CHAT, data='{"messages": secret')
        await api.session.get("/v1/chat/completion?key=secret")
        await until(lambda: not api.server.state.open_requests)
    *lines, broken, lost = request_lines(caplog)
    for line, (_, _, param, reason) in zip(lines, refused, strict=True):
        assert (line.levelname, line.fields["param"]) == ("WARNING", param)
        assert reason in line.fields["reason"]
    assert broken.message.endswith(' reason="the body is not valid JSON"')
    assert lost.message.endswith(' reason="Not Found" method=GET path=/v1/chat/completion')
    assert "secret" not in caplog.text


async def test_a_stream_that_fails_midway_is_logged_as_an_error(plain_model, caplog):
    class Failing(Scripted):
        async def step(self, batch, slots):
            results = await super().step(batch, slots)
            await until(lambda: len(batch.changed_slots) or has_begun)
            return [SlotResult(results[0].slot, error="bad luck")] if has_begun else results

    has_begun = False
    async with serving(plain_model, Failing(plain_model, "a"), access_log=False) as api:
        response = await api.session.post(COMPLETIONS, json={"prompt": "a", "stream": True})
        has_begun = True
        await response.read()
        await until(lambda: not api.server.state.open_requests)
    (line,) = request_lines(caplog)
    assert (line.levelname, line.fields["status"], line.fields["error"]) == ("ERROR", 200, 500)
    assert line.fields["reason"] == "bad luck"


@given(st.text("x'\"\\: \n", max_size=12), st.integers(0, 400), st.integers(0, 400))
def test_quoted_text_never_reaches_the_reason_however_it_is_cut(text, before, after):
    quoted = repr("x" * before + text + "x" * after)
    reason = failure_fields(ApiError(400, f"the model's tool {quoted} has {quoted}, and no more"))["reason"]
    assert reason.startswith("the model's tool ...")
    assert "x" not in reason


async def test_a_traceparent_is_logged_only_if_it_is_one(plain_model, caplog):
    headers = [f"00-{TRACE}-{PARENT}-01", f"00-{'0' * 32}-{PARENT}-01", f"00-{TRACE}-secret-01"]
    async with serving(plain_model, Scripted(plain_model, "a")) as api:
        caplog.set_level(logging.INFO, "slotserve")
        for header in headers:
            await api.post(COMPLETIONS, prompt="a", max_tokens=1, headers={"traceparent": header})
            await until(lambda: not api.server.state.open_requests)
    endings = [line.message.partition("finish=length")[2] for line in request_lines(caplog)]
    assert endings == [f" trace_id={TRACE} parent_id={PARENT}", "", ""]


async def test_an_embedding_input_that_is_too_long_is_named_by_its_index(plain_model):
    async with serving(plain_model, task="embed", max_model_len=32, threads=1) as api:
        error = await api.error("/v1/embeddings", input=["a", "b", "c " * 40, "d"])
        empty = await api.error("/v1/embeddings", input=[[20], []])
    assert (error["param"], error["code"]) == ("input", "context_length_exceeded")
    assert error["message"].startswith("in input[2], the prompt has")
    assert empty["message"].startswith("in input[1], ")


def test_every_line_is_json_and_the_summary_says_what_runs(plain_model):
    flags = "--threads=1 --max-model-len=96 --kv-cache-dtype float16 --log-format json --trust-remote-code"
    with server_process(plain_model, *flags.split(), "--backend=cpu", "--api-key", "secret") as server:
        with urlopen(f"{server.url}/version") as response:
            assert json.load(response) == {"version": version("slotserve")}
        with pytest.raises(HTTPError):
            urlopen(f"{server.url}/v1/models")
        server.wait_for_log('"status": 401.*\n')
        log = server.log
    note, *entries = map(json.loads, log.splitlines())
    assert (note["level"], note["message"].split()[0]) == ("warning", "--trust-remote-code")
    assert re.fullmatch(r"\d{4}-.*\+00:00", note["time"])
    (summary,) = (entry for entry in entries if entry["message"].startswith("running: version="))
    expected = {"version": version("slotserve"), "revision": "local", "task": "generate", "backend": "cpu"}
    expected |= {"precision": "float16", "context": 96, "threads": 1, "speculative": "ngram", "api_keys": 1}
    expected |= {"weights": "plain", "dtype": "auto"}
    assert summary.items() >= expected.items()
    assert "hermes" in summary["tool_format"]
    assert entries[-1].items() >= {"route": "/v1/models", "status": 401, "code": "invalid_api_key"}.items()
    assert "secret" not in log


def test_the_level_hides_what_is_below_it_and_never_why_the_command_ended():
    done = run_command("serve", "./nothing", "--port=0", "--log-level=ERROR", "--log-format=json", "--swap-space=4")
    (entry,) = map(json.loads, done.stderr.splitlines())
    assert (done.returncode, entry["level"]) == (1, "critical")
    assert "./nothing is not a folder" in entry["message"]
