"""Headless Chromium, restricted to loopback."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright

EXECUTABLE_PATH = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


@asynccontextmanager
async def open_page(**options):
    """`page.errors` collects script errors and the URLs of blocked non-loopback requests."""
    async with async_playwright() as playwright:
        arguments = ["--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = await playwright.chromium.launch(executable_path=EXECUTABLE_PATH, args=arguments)
        page = await browser.new_page(**{"viewport": {"width": 1100, "height": 800}, "locale": "en-GB", **options})
        page.set_default_timeout(20_000)
        page.errors = []
        page.on("pageerror", page.errors.append)
        page.on(
            "request", lambda request: request.url.startswith("http://127.0.0.1:") or page.errors.append(request.url)
        )
        try:
            yield page
        finally:
            await browser.close()
