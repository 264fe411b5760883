"""Images over HTTP, from the official clients. What is fetched comes from servers on loopback, started here."""

import asyncio
import base64
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from urllib.parse import quote

import pytest
import pytest_asyncio
from aiohttp import web
from aiohttp.test_utils import TestServer
from PIL import ExifTags, Image

from slotserve.server import ServeSettings
from slotserve.server.service.images import decoding, fetching, limits
from slotserve.server.service.images.urls import allowed_url
from tests.support.http import CHAT, HI, serving, until
from tests.support.image_files import asking, blank_png, data_url, saved
from tests.support.vision import picture, save_tiny_vision

pytestmark = pytest.mark.asyncio(loop_scope="module")
slow = pytest.mark.slow

FIRST, SECOND = picture(0, 50, 30), picture(1, 30, 50)
PNG = saved(FIRST)
URL = data_url(PNG)
GREEDY = {"max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seeing")
    return folder, save_tiny_vision(folder, "idefics3")


@asynccontextmanager
async def image_host():
    async def answer(http):
        host.asked.append(http.path)
        if "aiohttp" in http.headers["User-Agent"]:  # as public hosts refuse a library's own
            raise web.HTTPForbidden
        if "to" in http.query:
            raise web.HTTPFound(http.query["to"])
        if http.path == "/circle":
            raise web.HTTPFound("circle")
        if http.path in ("/long", "/stalled"):
            await (response := web.StreamResponse()).prepare(http)
            await response.write(PNG + bytes(20_000 if http.path == "/long" else 0))
            await leaving.wait()
            return response
        return web.Response(body=PNG, status=200 if http.path == "/a.png" else 404)

    app, leaving = web.Application(), asyncio.Event()
    app.router.add_get("/{name}", answer)
    async with TestServer(app, host="127.0.0.1") as host:
        host.asked, host.name = [], f"127.0.0.1:{host.port}"
        try:
            yield host
        finally:
            leaving.set()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def host():
    async with image_host() as host:
        yield host


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def api(seeing, host):
    settings = {"allowed_media_domains": [host.name], "limit_mm_per_prompt": {"image": 5}, "kv_cache_tokens": 4096}
    async with serving(seeing[0], threads=1, **settings) as api:
        yield api


async def seen(api, *urls):
    """The reply's logprobs, which differ if any pixel does."""
    reply = await api.post(CHAT, messages=asking(*urls), logprobs=True, **GREEDY)
    return reply["choices"][0]["logprobs"]


async def refusal(api, *urls):
    error = await api.error(CHAT, messages=asking(*urls), **GREEDY)
    assert error["param"] == "messages"
    return error["message"]


@pytest.fixture
def prompts(api, monkeypatch):
    """For each request that is run, its tokens and the digests of its images."""
    engine, runs = api.server.state.model.engine, []
    submit = engine.submit

    def record(jobs):
        runs.append((list(jobs[0].prompt), [span.digest for span in jobs[0].images]))
        return submit(jobs)

    monkeypatch.setattr(engine, "submit", record)
    return runs


def in_each_api(*pieces):
    """The content for chat, responses and messages."""
    for text_type, image in (
        ("text", lambda url: {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}),
        ("input_text", lambda url: {"type": "input_image", "image_url": url, "detail": "auto"}),
        ("text", lambda url: {"type": "image", "source": anthropic_source(url)}),
    ):
        yield [image(piece) if ":" in piece else {"type": text_type, "text": piece} for piece in pieces]


def anthropic_source(url):
    if url.startswith("data:"):
        return {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    return {"type": "url", "url": url}


async def ask_each_api(api, chat, responses, messages):
    """Returns the count of tokens that Anthropic's API gives."""
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI

    url, named = api.server.url, {"model": api.server.state.model.name}
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="-") as openai:
        await openai.chat.completions.create(messages=chat, max_tokens=1, **named)
        await openai.responses.create(input=responses, max_output_tokens=1, **named)
    async with AsyncAnthropic(base_url=url, api_key="-") as anthropic:
        await anthropic.messages.create(messages=messages, max_tokens=1, **named)
        return (await anthropic.messages.count_tokens(messages=messages, **named)).input_tokens


@slow
async def test_each_api_makes_the_prompt_that_transformers_does(api, seeing, host, prompts):
    contents = in_each_api("Is", f"http://{host.name}/a.png", "like", data_url(saved(SECOND)), "?")
    conversations = [[{"role": "user", "content": content}] for content in contents]
    count = await ask_each_api(api, *conversations)
    expected = seeing[1].inputs(["Is", FIRST, "like", SECOND, "?"])["input_ids"][0].tolist()
    assert (prompts[0][0], count) == (expected, len(expected))
    assert prompts == [prompts[0]] * 3
    assert (await api.post("/tokenize", messages=conversations[0]))["tokens"] == expected
    assert (await api.post(f"{CHAT}/render", messages=conversations[0]))["token_ids"] == expected


def tool_results(*pieces):
    chat, responses, messages = in_each_api(*pieces)
    call = {"name": "look", "arguments": "{}"}
    called = {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]}
    used = {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "look", "input": {}}]}
    output = {"type": "function_call_output", "call_id": "1", "output": responses}
    return (
        [*HI, called, {"role": "tool", "tool_call_id": "1", "content": chat}],
        [*HI, {"type": "function_call", "call_id": "1", **call}, output],
        [*HI, used, {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": messages}]}],
    )


@slow
async def test_a_tools_result_may_hold_an_image(api, prompts):
    await seen(api, URL)
    await ask_each_api(api, *tool_results("The screen", URL))
    (_, digests), *others = prompts
    assert others == [(others[0][0], digests)] * 3


@slow
async def test_however_a_picture_is_saved_and_spelt_the_reply_is_the_same(api):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    on_its_side = saved(FIRST.transpose(Image.Transpose.ROTATE_90), "WEBP", lossless=True, exif=exif)
    head, text = URL.split(",")
    urls = [
        data_url(on_its_side, "jpeg"),
        data_url(saved(FIRST.convert("RGBA"))),
        f"{head.upper()},{base64.encodebytes(PNG).decode()}",
        f"{head},{base64.urlsafe_b64encode(PNG).decode().rstrip('=')}",
        f"data:image/png;name=a.png;base64,{quote(text, safe='')}",
    ]
    clean = await seen(api, URL)
    assert [await seen(api, url) for url in urls] == [clean] * len(urls)
    assert await seen(api, data_url(saved(picture(2, *FIRST.size)))) != clean


@slow
async def test_a_bad_image_is_refused_by_its_number_and_cause(api, tmp_path):
    (tmp_path / "a.png").write_bytes(PNG)
    for url, cause in {
        "": "needs a URL",
        str(tmp_path / "a.png"): "needs a URL",
        (tmp_path / "a.png").as_uri(): "needs a URL",
        URL.partition(",")[2]: "needs a URL",
        "http://[": "has a malformed URL",
        "data:image/svg+xml,<svg/>": "is a data: URL without ;base64",
        "data:image/png;base64,é*": "is not valid base64",
        data_url(b"<svg/>"): "is not a PNG",
        data_url(PNG[:200]): "is a damaged or incomplete PNG",
        data_url(blank_png(10_000, 10_000)): "has 10000 x 10000 pixels",
    }.items():
        assert (await refusal(api, URL, url)).startswith(f"image 2 {cause}"), url
    stored = [{"role": "user", "content": [{"type": "input_image", "file_id": "file-1"}]}]
    assert "stored files are not supported" in (await api.error("/v1/responses", input=stored))["message"]


@slow
async def test_limits_are_checked_before_anything_is_fetched_or_decoded(api, host, monkeypatch):
    monkeypatch.delattr(decoding, "decode")
    host.asked.clear()
    assert "has 6 images, over the limit of 5" in await refusal(api, *[f"http://{host.name}/a.png"] * 6)
    assert "pixels in all" in await refusal(api, *[data_url(blank_png(8000, 8000))] * 5)
    monkeypatch.setattr(limits, "MAX_REQUEST_PIXELS", 2000)
    assert "image 2 makes 3000 pixels in all" in await refusal(api, URL, URL, data_url(b"not opened"))
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", len(PNG) - 1)
    assert "image 2 is larger than the limit" in await refusal(api, f"http://{host.name}/a.png", URL)
    assert host.asked == []


@slow
async def test_only_listed_hosts_are_asked_even_after_a_redirect(api, host):
    listed = f"http://{host.name}"
    assert await seen(api, f"{listed}/moved?to=/a.png") == await seen(api, URL)
    async with image_host() as other:
        unlisted = f"http://{other.name}/a.png"
        for url in (unlisted, f"{listed}/moved?to={unlisted}", f"http://{host.name}@{other.name}/a.png"):
            assert "--allowed-media-domains does not list" in await refusal(api, url)
    assert other.asked == []
    assert "redirects more than 5 times" in await refusal(api, f"{listed}/circle")
    assert "its host answered 404" in await refusal(api, f"{listed}/missing")
    assert "could not be fetched: Client" in await refusal(api, f"https://{host.name}/a.png")  # it speaks no TLS


@slow
async def test_a_download_is_bounded_in_bytes_and_time(api, host, monkeypatch):
    listed = f"http://{host.name}"
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 20_000)
    assert "image 2 is larger than the limit" in await refusal(api, f"{listed}/stalled", f"{listed}/long")
    monkeypatch.setattr(fetching, "MAX_FETCHED_BYTES", 2 * len(PNG))
    assert "downloads past the limit" in await refusal(api, *[f"{listed}/a.png"] * 3)
    monkeypatch.setattr(limits, "MAX_FETCH_SECONDS", 0.05)
    assert "not fetched within the limit" in await refusal(api, f"{listed}/stalled")


@slow
async def test_decoding_waits_for_memory_and_holds_up_no_other_request(api, monkeypatch):
    budget, decode, release = api.server.state.model._images._reader._pixels, decoding.decode, threading.Event()
    url = data_url(saved(picture(3, 800, 800), "JPEG"))
    monkeypatch.setattr(budget, "limit", 800 * 800)
    monkeypatch.setattr(decoding, "decode", lambda file: release.wait(60) and decode(file))
    both = asyncio.gather(seen(api, url), seen(api, url))
    try:
        await until(lambda: budget.waiting)
        await api.post(CHAT, messages=HI, **GREEDY)
        assert budget.used == 800 * 800
    finally:
        release.set()
    first, second = await both
    assert (first, budget.used) == (second, 0)


@slow
async def test_by_default_nothing_is_fetched(seeing, host):
    host.asked.clear()
    async with serving(seeing[0], threads=1, kv_cache_tokens=1024) as api:
        assert "send it as a data: URL" in await refusal(api, f"http://{host.name}/a.png")
    assert host.asked == []


async def test_a_listed_name_matches_whole_and_on_any_port_unless_it_has_one():
    hosts = ServeSettings(allowed_media_domains=["Images.test", "b.test:8443", "bücher.test", "[::1]"])
    hosts = hosts.allowed_media_domains
    for url in ("https://IMAGES.test:9/a", "https://b.test:8443/a", "http://xn--bcher-kva.test/", "http://[::1]:9/"):
        assert allowed_url(url, hosts).is_absolute()
    for url in ("https://b.test/", "https://a.images.test/", "https://images.test.c.test/", "ftp://images.test/"):
        with pytest.raises(limits.ImageError):
            allowed_url(url, hosts)
    for mistake in ("https://images.test", "*.test"):
        with pytest.raises(ValueError, match="must be a host"):
            ServeSettings(allowed_media_domains=[mistake])


async def test_a_model_without_vision_refuses_a_users_image_and_notes_a_tools(plain_model):
    async with serving(plain_model, threads=1) as api:
        routes = [(CHAT, "messages"), ("/v1/responses", "input"), ("/v1/messages", "messages")]
        for (path, field), content, result in zip(routes, in_each_api(URL), tool_results("A", URL), strict=True):
            reply = await api.post(path, status=400, max_tokens=1, **{field: [{"role": "user", "content": content}]})
            assert f"{field} has an image, and this model" in reply["error"]["message"]
            await api.post(path, max_tokens=1, max_output_tokens=1, **{field: result})
        tokens = (await api.post("/tokenize", messages=tool_results("A", URL, "B")[0]))["tokens"]
        prompt = (await api.post("/detokenize", tokens=tokens))["prompt"]
    assert "A\n[Left out: image_url. This model reads only text.]\nB" in prompt


async def test_a_server_does_not_import_pillow_until_a_model_needs_it():
    program = "import sys, slotserve.server.serve; sys.exit('PIL' in sys.modules)"
    await asyncio.to_thread(subprocess.run, [sys.executable, "-c", program], check=True)
