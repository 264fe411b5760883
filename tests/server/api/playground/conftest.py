"""The page at /, in headless Chromium. Every test also fails on a console error or a request to anywhere else."""

from contextlib import asynccontextmanager

import pytest
import pytest_asyncio
from playwright.async_api import expect

from tests.support.browser import chromium
from tests.support.http import serving

from .visits import Stepped, Visit


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, real_model):
    @asynccontextmanager
    async def visit(backend=None, *, model=real_model, refusals=(), prefix="", device=None, **settings):
        """`refusals` are the failed requests that the test expects, which Chromium logs whatever the page does."""
        async with serving(model, backend, **settings) as api, await browser.new_context(**device or {}) as context:
            page, base, logged, requests = await context.new_page(), f"{api.server.url}{prefix}/", [], []
            here = Visit(page, api)
            page.on("console", lambda line: line.type in ("error", "warning") and logged.append(line.text))
            page.on("pageerror", lambda error: logged.append(str(error)))
            page.on("request", lambda request: requests.append(request.url))
            page.on("request", lambda request: request.post_data and here.sent.append(request.post_data_json))
            if prefix:
                await page.route(f"{base}**", lambda route: route.continue_(url=route.request.url.replace(prefix, "")))
            await page.goto(base)
            await expect(page.locator("#model:visible, #notice:visible")).to_have_count(1)
            try:
                yield here
            finally:
                if isinstance(backend, Stepped):
                    backend.allow(1000)
        assert [line for line in logged if not any(str(refusal) in line for refusal in refusals)] == []
        assert [url for url in requests if not url.startswith(base)] == []

    return visit
