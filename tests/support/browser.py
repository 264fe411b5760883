"""Headless Chromium, driven by Playwright. Run as a module, this installs a browser if the machine has none."""

import os
import shutil
import subprocess
import sys
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
PATIENCE_MS = 30_000

expect.set_options(timeout=PATIENCE_MS)


def installed():
    return next(filter(None, map(shutil.which, NAMES)), None)


@asynccontextmanager
async def chromium():
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=installed(), args=["--disable-gpu"])
        try:
            yield browser
        finally:
            await browser.close()


def install():
    """Debian's package for root, as in a container. Anyone else gets Playwright's own build, in their cache."""
    if os.geteuid() == 0 and shutil.which("apt-get"):
        subprocess.run(["apt-get", "update", "-qq"], check=False)
        command = ["apt-get", "install", "-qq", "--no-install-recommends", "chromium-headless-shell"]
        if subprocess.run(command, env={**os.environ, "DEBIAN_FRONTEND": "noninteractive"}).returncode == 0:
            return
    if subprocess.run([sys.executable, "-m", "playwright", "install", "chromium-headless-shell"]).returncode:
        sys.exit(f"the playground's tests need a browser: put one of {', '.join(NAMES)} on PATH")


if __name__ == "__main__" and not installed():
    install()
