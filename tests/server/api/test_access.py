"""Pages in a browser, host names, and requests that are not quite HTTP."""

import asyncio
import logging

import pytest

from tests.support.http import COMPLETIONS, raw_connection, serving
from tests.support.scripted import Scripted

OTHER = "https://other.example"
BODY = '{"prompt": "a", "max_tokens": 1}'


async def status(api, headers, path=COMPLETIONS, method="POST"):
    async with api.session.request(method, path, data=BODY, headers=headers) as response:
        return response.status


async def test_a_page_from_another_site_cannot_post(plain_model, tmp_path):
    async with serving(plain_model, Scripted(plain_model, "a"), lora_dir=tmp_path) as api:
        for headers, expected in [
            ({}, 200),
            ({"Origin": OTHER}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": api.server.url + "0"}, 403),
            ({"Origin": OTHER, "Sec-Fetch-Site": "cross-site", "Host": "other.example"}, 403),
            ({"Origin": OTHER, "Sec-Fetch-Site": "same-site"}, 403),
            ({"Origin": api.server.url}, 200),
            # The playground, behind proxies that rewrite Host.
            ({"Origin": OTHER, "Sec-Fetch-Site": "same-origin"}, 200),
            ({"Origin": OTHER, "X-Forwarded-Host": "other.example"}, 200),
            ({"Origin": OTHER, "X-Requested-With": "playground"}, 200),
        ]:
            assert await status(api, headers) == expected, headers
        assert await status(api, {"Origin": OTHER}, "/v1/load_lora_adapter") == 403
        assert await status(api, {"Sec-Fetch-Site": "cross-site"}, "/", "GET") == 200, "a link leads to the playground"


@pytest.mark.parametrize("allowed", [OTHER, "*"])
async def test_unless_its_origin_is_allowed(plain_model, allowed):
    async with serving(plain_model, Scripted(plain_model, "a"), allowed_origins=[allowed]) as api:
        assert await status(api, {"Origin": OTHER, "Sec-Fetch-Site": "cross-site"}) == 200


async def test_allowed_hosts_shut_out_other_names_but_not_probes(plain_model):
    async with serving(plain_model, Scripted(plain_model, "a"), allowed_hosts=["LLM.example", "::1", "a:1"]) as api:
        hosts = {"llm.example": 200, "llm.EXAMPLE:8000": 200, "[::1]:80": 200, "a:1": 200, "a:2": 403, "[": 403}
        for host, expected in {**hosts, "llm.example.other.example": 403}.items():
            assert await status(api, {"Host": host}) == expected, host
        assert [await status(api, {}, path, "GET") for path in ("/", "/health", "/livez")] == [403, 200, 200]


async def test_a_key_given_as_one_string_is_one_key(plain_model):
    async with serving(plain_model, Scripted(plain_model, "a"), api_key="secret") as api:
        assert [await status(api, {"Authorization": f"Bearer {key}"}) for key in ("s", "secret")] == [401, 200]


@pytest.mark.parametrize(
    "parts",
    [
        [b"Authorization: Bearer secret\r\r\n\r\n"],
        [b'Transfer-Encoding: chunked\r\n\r\n{"prompt": "secret"}\r\n'],
        [b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n", b'"prompt": "secret"}\r\n'],
        [b"X-Api-Key: secret" + b"a" * 9000 + b"\r\n\r\n"],
    ],
    ids=["header", "chunk", "later chunk", "long header"],
)
async def test_malformed_http_is_logged_without_its_bytes(plain_model, caplog, parts):
    async with serving(plain_model, Scripted(plain_model, "a"), client_timeout=1) as api:
        caplog.clear()
        caplog.set_level(logging.INFO)
        async with raw_connection(api) as (reader, writer):
            writer.write(b"POST /v1/completions HTTP/1.1\r\nHost: x\r\n")
            for part in parts:
                writer.write(part)
                await asyncio.sleep(0.05)
            assert (await reader.readline()).split()[1] in (b"400", b"408")
    assert 1 <= len(caplog.text.splitlines()) <= 2
    assert "secret" not in caplog.text


@pytest.mark.parametrize("path", [b"/v1/completions", b"/nowhere", b"/health", b"/%0A"])
async def test_expect_gets_a_go_ahead_or_a_417(plain_model, path):
    async with serving(plain_model, Scripted(plain_model, "a")) as api:
        for value, expected in ((b"\xff", b"417"), (b"100-Continue", b"100")):
            async with raw_connection(api) as (reader, writer):
                writer.write(b"POST %b HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\nExpect: %b\r\n\r\n" % (path, value))
                assert (await reader.readline()).split()[1] == expected
        response = await api.session.get(COMPLETIONS)
        assert (response.status, response.headers["Allow"]) == (405, "POST")
