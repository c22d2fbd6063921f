import shutil

import pytest
import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.support.gateway import FakeBackend
from tests.support.playground import build_hosted_entry, create_playground, respond_as_moderator

_TIMEOUT_MILLISECONDS = 120_000
_CHROMIUM_ARGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]
# Animations are slow without a GPU.
_DEFAULT_CONTEXT_OPTIONS = {"locale": "en-US", "reduced_motion": "reduce"}

expect.set_options(timeout=_TIMEOUT_MILLISECONDS)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium on PATH")
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_ARGS)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def open_page(browser):
    """Return a function that opens a page. A script error or a CSP violation fails the test."""
    contexts, page_errors = [], []

    async def open_url(url, *, has_fake_clock=False, **options):
        context = await browser.new_context(**_DEFAULT_CONTEXT_OPTIONS | options)
        contexts.append(context)
        context.set_default_timeout(_TIMEOUT_MILLISECONDS)
        if has_fake_clock:
            await context.clock.install()
        page = await context.new_page()
        page.on("pageerror", lambda error: page_errors.append(error))
        page.on(
            "console", lambda line: "Security Policy" in line.text and page_errors.append(line.text)
        )
        await page.goto(url)
        return page

    yield open_url
    for context in contexts:
        await context.close()
    assert not page_errors


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_harness(tmp_path_factory):
    async with (
        create_playground(tmp_path_factory.mktemp("page")) as harness,
        FakeBackend() as moderator,
    ):
        moderator.handler = respond_as_moderator
        model_info = {"description": "Sees <b>pictures</b>.", "link": "javascript:alert(1)"}
        endpoints = build_hosted_entry(
            harness.models, "gamma", **model_info, **{"vision-arena": True}
        )
        async with harness.run_gateway(f"--moderation-url={moderator.url}", endpoints=endpoints):
            yield harness


@pytest.fixture
def harness(shared_harness):
    shared_harness.models.reset()
    return shared_harness
