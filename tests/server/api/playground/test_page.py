import asyncio
import math
import re

import pytest
from playwright.async_api import expect

from slotserve.backends import CacheGroup, Capability
from slotserve.backends.interface import GENERATION
from slotserve.server.api import streaming
from tests.support.http import CHAT, HI, until
from tests.support.scripted import Scripted
from tests.support.templates import THINKING, text_files_with

from .visits import END, PHONE, Stepped

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_a_reply_streams_and_can_be_stopped_continued_and_cleared(visit, real_model):
    backend = Stepped(real_model, f"One two three four{END}")
    async with visit(backend, prefix="/behind/proxy") as here:
        await here.ask("Count", wait=False)
        for shown in ("One", "One two"):
            backend.allow(1)
            await expect(here.last(".answer")).to_have_text(shown)
        await here.press("Stop")
        note = r"^2 tokens · first token in [\d,]+ ms · [\d,.]+ tokens/s · stopped$"
        await expect(here.last(".note")).to_have_text(re.compile(note))
        await until(lambda: not here.api.server.state.open_requests)
        backend.allow(100)
        await here.ask("Again")
        await expect(here.last(".answer")).to_have_text("One two three four")
        await here.press("Clear")
        await expect(here.page.get_by_role("log")).to_be_empty()
        await here.ask("Afresh")
    assert here.said == [["Count"], ["Count", "One two", "Again"], ["Afresh"]]


async def test_only_touched_controls_reach_the_request(visit, real_model):
    typed = {"Temperature": 0, "Top k": 7, "Min p": 0.05, "Repetition penalty": 1.1, "Max tokens": 2, "Seed": 42}
    async with visit(backend := Scripted(real_model, f"One two three{END}")) as here:
        await here.ask()
        await here.control("System prompt").fill("Be brief.")
        for label, value in typed.items():
            await here.control(label).fill(str(value))
        await here.page.get_by_label("Top p slider").press("ArrowLeft")
        await here.ask()
        await expect(here.last(".note")).to_contain_text("reached the token limit")
        await here.control("Seed").fill(str(2**60 + 1))  # JavaScript cannot hold it
        await here.control("Message").fill("Not sent")
        await here.press("Send")
        await expect(here.control("Seed")).to_be_focused()
        await here.press("Use the model's defaults")
        await here.ask()
        name = here.api.server.state.model.name
    untouched, touched, reset = here.sent
    assert untouched.keys() == {"model", "messages", "stream", "stream_options", "logprobs", "top_logprobs"}
    assert (untouched["model"], untouched["messages"], reset.keys()) == (name, HI, untouched.keys())
    wanted = {label.lower().replace(" ", "_"): value for label, value in typed.items()} | {"top_p": 0.99}
    assert {key: touched[key] for key in touched.keys() - untouched.keys()} == wanted
    assert backend.prompts[1].startswith("<|im_start|>system\nBe brief.")


async def test_probabilities_are_the_apis_by_pointer_and_by_keyboard(visit):
    async with visit(kv_cache_tokens=1024) as here:
        await here.control("Temperature").fill("0")
        await here.control("Max tokens").fill("3")
        await here.ask()
        reply = await here.api.post(CHAT, messages=HI, temperature=0, max_tokens=3, logprobs=True, top_logprobs=5)
        scored, tokens, tip = reply["choices"][0]["logprobs"]["content"], here.last(".token"), here.page.locator("#tip")

        async def shows(entry):
            names = [other["token"].replace(" ", "·").replace("\n", "\\n") for other in entry["top_logprobs"]]
            await expect(tip.locator("code")).to_have_text(names)
            await expect(tip.locator(".chosen code")).to_have_text(names[0])
            percents = await tip.locator("li").evaluate_all("rows => rows.map(row => row.lastChild.data)")
            wanted = [100 * math.exp(other["logprob"]) for other in entry["top_logprobs"]]
            assert [float(text.strip("<%")) for text in percents] == pytest.approx(wanted, abs=0.11)

        assert await tokens.all_text_contents() == [entry["token"] for entry in scored]
        colours = await tokens.evaluate_all("spans => spans.map(span => getComputedStyle(span).backgroundColor)")
        opacities = [float(colour.rstrip(")").split(",")[3]) for colour in colours]
        assert opacities == pytest.approx([0.6 * (1 - math.exp(entry["logprob"])) for entry in scored], abs=0.01)
        for key, entry in zip(("Shift+Tab", "ArrowRight", "End"), scored, strict=True):
            await here.page.keyboard.press(key)
            await shows(entry)
        await here.page.keyboard.press("Escape")
        await expect(tip).to_be_hidden()
        await tokens.first.hover()
        await expect(tip).to_be_visible()
        await shows(scored[0])


async def test_on_a_phone_split_characters_are_whole_and_nothing_overflows(visit, real_model):
    text = "Crab 🦀 鱻龘 " + "w" * 90
    async with visit(Scripted(real_model, text + END), device=PHONE) as here:
        await here.ask("x" * 200)
        assert "".join(await here.last(".token").all_text_contents()) == text
        await here.last(".token").filter(has_text="🦀").tap()
        tip = here.page.get_by_role("tooltip")
        await expect(tip).to_be_in_viewport(ratio=1)
        parts = await tip.locator("code").all_text_contents()
        assert len(parts) > 1
        assert bytes.fromhex("".join(parts).replace("bytes", "")).decode().strip() == "🦀"
        widths = "[document.documentElement.scrollWidth, document.querySelector('#log').scrollWidth]"
        assert await here.page.evaluate(widths) == [360, 360]


@pytest.mark.parametrize("control_tokens", [True, False])
async def test_reasoning_is_shown_apart_and_not_sent_back(visit, tmp_path, real_model, control_tokens):
    files = text_files_with(tmp_path, real_model, THINKING, control_tokens=control_tokens)
    async with visit(Scripted(files, f"<think>\nIs 3 < 4? Yes.</think>\n\nFour.{END}"), model=files) as here:
        await here.ask()
        for part, text in ((".thoughts", "Is 3 < 4? Yes."), (".answer", "Four.")):
            await expect(here.last(part)).to_be_visible()
            assert await here.last(part).text_content() == text
            assert "".join(await here.last(f"{part} .token").all_text_contents()) == text
        await here.ask()
    assert here.sent[1]["messages"][1] == {"role": "assistant", "content": "Four."}


async def test_markup_stays_text(visit, real_model):
    markup = '<img src=x onerror="document.title=1"><script>document.title=2</script> &amp; <u>u</u>'
    async with visit(Scripted(real_model, markup + END), served_model_name=markup) as here:
        for probabilities in (True, False):
            await here.control("Token probabilities").set_checked(probabilities)
            await here.ask(markup)
        assert await here.page.locator(".user, .answer, option").all_text_contents() == [markup] * 5
        assert await here.page.locator("img, u, main script").count() == 0
        assert await here.page.title() == "slotserve"


async def test_the_policy_blocks_what_the_page_does_not_hold(visit, real_model):
    async with visit(Scripted(real_model, END), refusals=("TrustedHTML", "Content Security Policy")) as here:
        with pytest.raises(Exception, match="TrustedHTML"):
            await here.page.evaluate("document.body.innerHTML = '<u>u</u>'")
        with pytest.raises(Exception, match="Content Security Policy"):
            await here.page.add_style_tag(content="body { display: none }")
        async with here.api.session.get("/") as response:
            policy = response.headers["Content-Security-Policy"]
    assert policy.startswith("default-src 'none'; script-src 'self'; style-src 'self';")


async def test_an_api_key_is_asked_for_and_never_stored(visit, real_model):
    async with visit(Scripted(real_model, f"Welcome{END}"), api_key=("sesame",), refusals=(401,), device=PHONE) as here:
        await expect(here.page.locator("#notice")).to_contain_text("This server needs an API key")
        await here.ask_in_vain("Hi", "Error 401")
        for key, verdict in (("barley", "does not accept this key"), ("sésame", "not accept"), ("sesame", "works")):
            await here.control("API key").fill(key)
            await here.control("API key").press("Enter")
            await here.control("API key").evaluate("field => field.scrollIntoView({block: 'center'})")
            await expect(here.page.locator("#key-state")).to_contain_text(verdict)
            await expect(here.page.locator("#key-state")).to_be_in_viewport(ratio=1)
        await expect(here.page.locator("#notice")).to_be_hidden()
        await expect(here.page.locator("#model")).to_be_visible()
        await here.ask()
        await expect(here.last(".answer")).to_have_text("Welcome")
        assert await here.page.context.storage_state() == {"cookies": [], "origins": []}
        await here.page.reload()
        kept = await here.page.evaluate("JSON.stringify([sessionStorage, location.href])")
        assert "Welcome" in kept
        assert "sesame" not in kept
        await expect(here.control("API key")).to_have_value("")


async def test_a_refusal_is_shown_and_the_message_can_be_sent_again(visit, real_model):
    capabilities = GENERATION - {Capability.LOGPROBS, Capability.TOP_LOGPROBS}
    async with visit(Scripted(real_model, f"Plain{END}", capabilities=capabilities), refusals=(400,)) as here:
        await here.ask_in_vain("Hi", "does not support logprobs. Turn off token probabilities")
        await here.control("Token probabilities").uncheck()
        await here.press("Send")
        await expect(here.last(".answer")).to_have_text("Plain")
        await expect(here.last(".token")).to_have_count(0)
    assert here.sent[1]["messages"] == HI


@pytest.mark.parametrize(
    ("fault", "message"), [("backend", "the backend raised"), ("connection", "The connection closed")]
)
async def test_a_failure_mid_stream_is_shown_under_the_text_so_far(visit, real_model, monkeypatch, fault, message):
    backend, transports, respond = Stepped(real_model, "One two three"), [], streaming.respond
    monkeypatch.setattr(
        streaming, "respond", lambda http, *rest: transports.append(http.transport) or respond(http, *rest)
    )
    async with visit(backend, refusals=("net::ERR_",)) as here:
        await here.ask(wait=False)
        backend.allow(1)
        await expect(here.last(".answer")).to_have_text("One")
        if fault == "backend":
            backend.fault = RuntimeError("the device fell off")
            backend.allow(1)
        else:
            transports[0].abort()
        await expect(here.last(".error")).to_contain_text(message)
        await expect(here.last(".answer")).to_have_text("One")
        await expect(here.page.get_by_role("button", name="Send")).to_be_enabled()


async def test_the_plots_follow_other_clients_load(visit, real_model):
    backend = Stepped(real_model, "word", max_num_seqs=2, max_model_len=256, cache_groups=(CacheGroup(40_000),))
    async with visit(backend, refusals=("ERR_INTERNET_DISCONNECTED", 503)) as here:
        page = here.page
        await expect(page.locator("figure b")).to_have_text(["0", "0", "0", "0%"])
        load = asyncio.gather(*(here.api.post(CHAT, messages=HI, max_tokens=20) for _ in range(5)))
        await until(lambda: len(here.api.scheduler.running) + len(here.api.scheduler.waiting) == 5)
        backend.allow(4)
        await until(lambda: backend.begun == 5)
        usage = here.api.scheduler.cache.usage
        assert usage > 0
        await expect(page.locator("#queue b, #cache b")).to_have_text(["2", "3", f"{100 * usage:.2g}%"])
        top = float((await page.locator("#cache .top").text_content()).rstrip("%")) / 100
        assert 0.4 <= usage / top <= 1  # however large the cache is
        assert await page.locator("#throughput .line[d]").evaluate("line => line.getBBox().height") > 0
        ends = "lines => lines.map(line => 1 - line.getPointAtLength(line.getTotalLength()).y)"
        heights = await page.locator(".line[d]").evaluate_all(ends)  # earlier points depend on when the page polled
        assert heights[1:] == pytest.approx([2 / 5, 3 / 5, usage / top], abs=0.001)  # the queue's axis ends at 5
        backend.allow(100)
        await load
        await expect(page.locator("#queue b")).to_have_text(["0", "0"])
        here.api.server.state.draining = True
        await expect(page.get_by_role("status")).to_have_text("Shutting down")
        await page.reload()
        await expect(page.get_by_role("status")).to_have_text("Shutting down")
        here.api.server.state.model.failure = "the device fell off"
        await expect(page.get_by_role("status")).to_have_text("Failed")
        await page.context.set_offline(True)
        await expect(page.get_by_role("status")).to_have_text("Unreachable")
        await expect(page.locator("figure b")).to_have_text(["\N{EN DASH}"] * 4)
