import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.async_api import expect

from tests.support.image_files import data_url, saved
from tests.support.scripted import Scripted
from tests.support.vision import picture, save_tiny_vision

from .visits import END

pytestmark = pytest.mark.asyncio(loop_scope="module")

PNG = saved(picture(0, 50, 30))
HAND_OVER = """(place, [kind, name, text]) => {
  const data = new DataTransfer();
  data.items.add(new File([Uint8Array.from(atob(text), (byte) => byte.charCodeAt())], name, { type: "image/png" }));
  const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
  place.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
}"""


async def hand_over(here, kind, data, name="a.png"):
    await here.control("Message").evaluate(HAND_OVER, [kind, name, base64.b64encode(data).decode()])


async def test_images_are_pasted_dropped_or_chosen_and_stay_in_the_history(visit, tmp_path):
    save_tiny_vision(tmp_path, "idefics3")
    noise = Image.fromarray(np.random.default_rng(0).integers(256, size=(100, 3000, 3), dtype=np.uint8))
    async with visit(model=tmp_path, threads=1, kv_cache_tokens=2048, limit_mm_per_prompt={"image": 3}) as here:
        page, attached = here.page, here.page.locator("#attachments img")
        await here.control("Max tokens").fill("2")
        await hand_over(here, "drop", b"words", "notes.txt")
        await expect(page.locator("#refusal")).to_contain_text("notes.txt is not a PNG")
        await hand_over(here, "paste", saved(picture(1, 9, 9)))
        await hand_over(here, "drop", PNG)
        async with page.expect_file_chooser() as choosing:
            await here.press("Image")
        await (await choosing.value).set_files({"name": "wide.png", "mimeType": "image/png", "buffer": saved(noise)})
        await expect(attached).to_have_count(3)
        await hand_over(here, "paste", PNG)
        await expect(page.locator("#refusal")).to_contain_text("no more images than 3")
        await page.get_by_role("button", name="Remove image 1").dblclick()
        await here.ask("What?")
        await page.reload()
        await expect(page.locator(".user img")).to_have_count(2)
        await expect(attached).to_have_count(0)
        await here.ask("And?")
    small, large, text = here.said[0][0]
    assert (small["image_url"]["url"], text["text"], here.said[1][0]) == (data_url(PNG), "What?", here.said[0][0])
    assert Image.open(io.BytesIO(base64.b64decode(large["image_url"]["url"].partition(",")[2]))).size == (2048, 68)


async def test_the_page_goes_by_the_chosen_model(visit, real_model):
    async with visit(Scripted(real_model, f"One{END}"), served_model_name=["chat", "tuned"]) as here:
        page, choice = here.page, here.page.get_by_label("Model", exact=True)

        async def with_other_models(route):
            chat, tuned = (await (await route.fetch()).json())["data"]
            others = [{**chat, "id": f"for {task}", "task": task} for task in ("embed", "score", "classify")]
            await route.fulfill(json={"data": [*others, chat, {**tuned, "parent": "chat"}]})

        await page.route("**/v1/models", with_other_models)
        await page.reload()
        await expect(choice).to_have_value("chat")
        await hand_over(here, "paste", PNG)
        await expect(page.locator("#refusal")).to_have_text("chat does not read images.")
        await here.ask()
        for task, path in {"embed": "/v1/embeddings", "score": "/v1/rerank", "classify": "/classify"}.items():
            await choice.select_option(f"for {task}")
            await expect(page.locator("#purpose pre")).to_contain_text(f"{here.api.server.url}{path}")
            await expect(page.get_by_role("log")).to_be_hidden()
        await choice.select_option(label="tuned (adapter)")
        await here.ask()
    assert [(body["model"], len(body["messages"])) for body in here.sent] == [("chat", 1), ("tuned", 3)]
