"""What people do to a chat page: click twice, reload, paste, scroll, mistype."""

import json
import random
import re

import pytest
from playwright.async_api import expect

from slotserve.backends import Capability
from slotserve.sampling import TokenLogprobs
from tests.support.http import CHAT, HI, until
from tests.support.scripted import Scripted

from .visits import END, PHONE, Stepped

pytestmark = pytest.mark.asyncio(loop_scope="module")

CODE = 'if a < b:\n\n    print("<b>**no**</b>")'
MARKDOWN = f"""## Steps
Use `a_b`, **not *this* one**, as 2 * 3 * 4 and 2*3*4 [are](http://x) <u>text</u>.

3. First
   - inner
4. Second

   ~~~
   ls
   ~~~

```python
{CODE}
```
> Quoted

| a | b |
|---|---|
| 1 | `2` |

---
```
unclosed"""


class Undecided(Scripted):
    """Has 20 alternatives to each token."""

    async def step(self, batch, slots):
        results = await super().step(batch, slots)
        for result in results:
            result.logprobs[:] = [TokenLogprobs(-1.0, tuple((token, -4.0) for token in range(1000, 1020)))]
        return results


async def test_the_history_is_what_the_log_shows_however_the_buttons_are_pressed(visit, real_model):
    backend = Stepped(real_model, f"One two{END}")
    async with visit(backend) as here:
        box, button = here.control("Message"), lambda name: here.page.get_by_role("button", name=name)
        await box.fill("First")
        await button("Send").dblclick()
        backend.allow(1)
        await expect(here.last(".answer")).to_have_text("One")
        await box.fill("Half typ")
        await button("Stop").dblclick()
        await expect(box).to_have_value("Half typ")

        await here.ask("Unanswered", wait=False)
        await until(lambda: len(here.sent) == 2)
        await box.fill("More")
        await here.press("Stop")
        await expect(box).to_have_value("Unanswered\nMore")
        backend.allow(100)
        await box.press("Enter")
        await expect(here.page.locator(".user, .answer")).to_have_text(["First", "One", "Unanswered More", "One two"])
    assert here.said == [["First"], ["First", "One", "Unanswered"], ["First", "One", "Unanswered\nMore"]]


async def test_the_tab_keeps_the_chat_and_clear_can_be_undone(visit, real_model):
    backend = Stepped(real_model, f"One two{END}")
    async with visit(backend, served_model_alias=["other"], refusals=("net::ERR_",)) as here:
        page, shown = here.page, here.page.locator(".user, .answer")
        typed = {"System prompt": "Be brief.", "Temperature": "0.5", "Message": "A draft"}
        await page.get_by_label("Model").select_option("other")
        await here.ask("Count", wait=False)
        backend.allow(1)
        await expect(shown).to_have_text(["Count", "One"])
        for label, value in typed.items():
            await here.control(label).fill(value)
        await page.reload()  # in mid-reply
        backend.allow(100)
        await expect(shown).to_have_text(["Count", "One"])
        await expect(here.last(".token")).to_have_text(["One"])
        await expect(here.last(".note")).to_contain_text("stopped")
        for label, value in (typed | {"Model": "other"}).items():
            await expect(here.control(label)).to_have_value(value)
        await expect(page.get_by_label("Temperature slider")).to_have_value("0.5")

        await page.get_by_role("button", name="Clear").dblclick()
        await page.goto(f"{page.url}health")
        await page.go_back()
        await expect(here.control("Message")).to_have_value("A draft")
        await expect(shown).to_have_count(0)
        await here.press("Undo")
        await here.ask("Again")
    assert (here.said[-1], here.sent[-1]["model"]) == (["Be brief.", "Count", "One", "Again"], "other")


async def test_leaving_asks_first_if_the_chat_cannot_be_kept(visit, real_model):
    async with visit(Scripted(real_model, f"One{END}")) as here:
        await here.press("Clear")  # a browser asks only where somebody has used the page
        await here.page.evaluate("Storage.prototype.setItem = () => { throw new Error('full'); }; 0")
        await here.ask()
        asked = []
        here.page.on("dialog", lambda dialog: asked.append(dialog.type) or dialog.accept())
        await here.page.reload()
    assert asked == ["beforeunload"]


async def test_markdown_is_drawn_alike_whether_it_streams_or_not_and_code_can_be_copied(visit, real_model):
    backend = Stepped(real_model, MARKDOWN + END)
    device = {**PHONE, "permissions": ["clipboard-read", "clipboard-write"]}
    async with visit(backend, device=device) as here:
        await here.ask(wait=False)
        for count in range(3, len(backend.script), 3):
            backend.allow(3)
            await expect(here.last(".note")).to_contain_text(f"{count} tokens")
        backend.allow(3)
        await expect(here.page.locator(".reply[aria-busy=false]")).to_have_count(1)
        drawn = {
            "h3": ["Steps"],
            "> p": ["Use a_b, not this one, as 2 * 3 * 4 and 2*3*4 [are](http://x) <u>text</u>."],
            "p code, td code": ["a_b", "2"],
            "strong em": ["this"],
            "ol[start='3'] > li > p": ["First", "Second"],
            "ol ul li": ["inner"],
            "li pre": ["ls"],
            "> .code pre": [CODE, "unclosed"],
            "blockquote": ["Quoted"],
            "th, td": ["a", "b", "1", "2"],
            "hr": [""],
            "a, b, u": [],
        }
        assert {key: await here.last(".answer").locator(key).all_text_contents() for key in drawn} == drawn
        assert "".join(await here.last("pre").nth(1).locator(".token").all_text_contents()) == CODE
        assert await here.page.evaluate("document.querySelector('#log').scrollWidth") == 360
        for hide_the_api in ("0", "Object.defineProperty(navigator, 'clipboard', {}); 0"):  # as over plain HTTP
            await here.page.evaluate("window.board ??= navigator.clipboard; board.writeText('')")
            await here.page.evaluate(hide_the_api)
            await here.last(".copy").nth(1).click()
            await here.page.wait_for_function("async code => await board.readText() === code", arg=CODE)

        streamed = await here.last(".answer").inner_html()
        await here.page.reload()
        assert await here.last(".answer").inner_html() == re.sub("Copied", "Copy", streamed)
        backend.allow(1000)
        await here.ask()
    assert here.said[1][1] == MARKDOWN


async def test_the_log_follows_until_the_reader_scrolls_up(visit, real_model):
    backend = Stepped(real_model, "word\n")
    async with visit(backend) as here:
        log = here.page.get_by_role("log")

        async def grow(total):
            backend.allow(80)
            await expect(here.last(".note")).to_contain_text(f"{total} tokens")

        await here.ask(wait=False)
        await grow(80)
        await here.control("Message").fill("a\nb\nc\nd\ne")
        await grow(160)
        await expect(here.last(".note")).to_be_in_viewport()
        await log.evaluate("log => new Promise(done => { log.onscroll = () => done(); log.scrollTop = 100; })")
        await grow(240)
        assert await log.evaluate("log => log.scrollTop") == 100
        await here.press("Stop")


@pytest.mark.parametrize("size", [(360, 700), (700, 340)])
async def test_the_tooltip_is_on_screen_and_goes_with_the_keyboard(visit, real_model, size):
    device = {"viewport": dict(zip(("width", "height"), size, strict=True))}
    async with visit(Undecided(real_model, "word\n" * 30 + END), device=device) as here:
        await here.control("Alternatives").fill("20")
        await here.ask()
        tokens, tip = here.last(".token"), here.page.get_by_role("tooltip")
        await tokens.nth(50).click()
        for key in ("Home", "End", *["ArrowLeft"] * 3):  # the text scrolls under the pointer
            await here.page.keyboard.press(key)
            await here.page.evaluate("new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done)))")
            await expect(here.page.locator("[aria-describedby=tip]")).to_be_focused()
            await expect(tip).to_be_in_viewport(ratio=1)
        await expect(tip.locator("li")).to_have_count(21)
        await expect(tip).to_contain_text("before temperature")


async def test_each_refusal_has_a_next_step(visit, real_model):
    backend = Stepped(real_model, "word", max_model_len=64, max_num_seqs=1)
    async with visit(backend, refusals=(400, 429), max_queue=1) as here:
        await here.control("Message").fill("Hi")
        for label, value, advice in (("Seed", "1.5", "a whole number, or leave"), ("Top p", "2", "from 0 to 1")):
            await here.control(label).fill(value)
            await here.press("Send")
            await expect(here.page.locator("label:has(:focus) .error")).to_contain_text(advice)
            await here.control(label).fill("")
            await expect(here.page.locator("label .error")).to_have_count(0)
        assert here.sent == []
        for label, value, advice in (("Repetition penalty", "0", "Change Repetition"), ("Max tokens", "99", "Lower")):
            await here.control(label).fill(value)
            await here.ask_in_vain("Hi", advice)
            await here.control(label).fill("")
        await here.ask_in_vain("word " * 70, re.compile("too long for this model.*Press Clear"))

        body = {"messages": HI, "max_tokens": 2, "stream": True}
        async with here.api.session.post(CHAT, json=body):
            await until(lambda: backend.begun)
            async with here.api.session.post(CHAT, json=body):
                await here.ask_in_vain("Hi", re.compile("429.*Send it again in a moment"))
        backend.allow(1000)
        await until(lambda: not here.api.server.state.open_requests)
        await here.ask()
        await expect(here.last(".note")).to_contain_text("the context is full; press Clear")


async def test_on_a_phone_enter_is_a_new_line(visit, real_model):
    async with visit(Scripted(real_model, f"One{END}"), device=PHONE) as here:
        await here.control("Message").press_sequentially("a\nb")
        await here.page.get_by_role("button", name="Send").tap()
        await expect(here.last(".answer")).to_have_text("One")
    assert here.said == [["a\nb"]]


async def test_an_embedding_model_says_what_it_is_for(visit, real_model):
    backend = Scripted(real_model, END, capabilities=frozenset({Capability.POOLING}))
    async with visit(backend, served_model_name="vectors") as here:
        await expect(here.page.locator("#purpose")).to_contain_text("vectors turns texts into vectors")
        await expect(here.page.locator("#purpose pre")).to_contain_text(f"curl {here.api.server.url}/v1/embeddings")
        await expect(here.control("Message")).to_be_hidden()


async def test_markdown_loses_no_word_and_moves_none(visit, real_model):
    marks = ["\n", "\n", "\n\n", "\r\n", " ", "   ", "- ", "* ", "> ", "# ", "|", "|-|", "*", "**", "`", "\n```\n", "é"]
    rng = random.Random(0)
    texts = ["".join(rng.choices([*marks, *"xwz"], k=40)) for _ in range(1000)] + ["> - " * 3000 + "x", "*x `" * 3000]
    leaves = """async (texts) => {
      const { parse } = await import("./playground/markdown.js");
      const leaves = (tree) => tree.flatMap((node) => (node.tag ? leaves(node.children) : node));
      return JSON.stringify(texts.map((text) => leaves(parse(text))));
    }"""
    async with visit(Scripted(real_model, END)) as here:
        drawn = json.loads(await here.page.evaluate(leaves, texts))
    for text, found in zip(texts, drawn, strict=True):
        assert all(text.startswith(leaf["text"], leaf["at"]) for leaf in found if "at" in leaf), text
        assert re.findall("[xwzé]", "".join(leaf["text"] for leaf in found)) == re.findall("[xwzé]", text), text
