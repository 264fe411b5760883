import asyncio
import re
from dataclasses import dataclass, field

from playwright.async_api import Page, expect

from tests.support.http import Api
from tests.support.scripted import Scripted

END = "<|im_end|>"
PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


class Stepped(Scripted):
    """Takes a step only when the test allows one."""

    def __init__(self, model, text, **limits):
        super().__init__(model, text, **limits)
        self.permits, self.begun, self.fault = asyncio.Semaphore(0), 0, None

    def allow(self, steps):
        for _ in range(steps):
            self.permits.release()

    async def step(self, batch, slots):
        self.begun += 1
        await self.permits.acquire()
        if self.fault:
            raise self.fault
        return await super().step(batch, slots)


@dataclass
class Visit:
    page: Page
    api: Api
    sent: list = field(default_factory=list)  # the body of each chat request

    def last(self, selector):
        return self.page.locator(".reply").last.locator(selector)

    def control(self, label):
        return self.page.get_by_label(re.compile(rf"^\s*{label}(?! slider)"))

    async def press(self, name):
        await self.page.get_by_role("button", name=name, exact=True).click()

    async def ask(self, text="Hi", *, wait=True):
        count = await self.page.locator(".reply").count()
        await self.control("Message").fill(text)
        await self.control("Message").press("Control+Enter")
        await expect(self.page.locator(".reply[aria-busy=false]" if wait else ".reply")).to_have_count(count + 1)

    async def ask_in_vain(self, text, refusal):
        await self.control("Message").fill(text)
        await self.press("Send")
        await expect(self.page.locator("#refusal")).to_contain_text(refusal)
        await expect(self.control("Message")).to_have_value(text)

    @property
    def said(self):
        return [[message["content"] for message in body["messages"]] for body in self.sent]
