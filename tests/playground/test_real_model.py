"""The page in Chromium, on the real model."""

import re
import sys
from types import SimpleNamespace

import pytest
from playwright.async_api import expect

from tests.gateway.fake_api_server import FakeApiServer, build_endpoint_slice
from tests.playground.page_actions import (
    enter_api_key,
    get_button,
    get_responses,
    run_command,
    send_and_wait,
    submit_message,
)
from tests.support.control_plane import reserve_free_port
from tests.support.gateway import GatewayProcess, parse_events, wait_until
from tests.support.servers import ForkedRuntimeServer, build_user_messages, create_symlink_copy

pytestmark = pytest.mark.asyncio(loop_scope="module")

SPECIAL_CHARACTERS_PROMPT = "Say \"it's\" $HOME `id` \\n 你好 \u2028\nJSON\n'; echo no"


async def set_greedy_sampling(page, tokens):
    await page.get_by_label("Temperature").fill("0")
    await page.get_by_label("Max tokens").fill(str(tokens))


async def test_page_shows_completion_metrics_and_exact_prompt(runtime, open_page):
    page = await open_page(runtime.url)
    await set_greedy_sampling(page, 16)
    await page.get_by_label("System prompt").fill("Be brief.")
    response = await send_and_wait(page, "Describe Paris.")

    await expect(response.locator(".body")).to_contain_text("Paris")
    metrics_pattern = r"[\d.]+ s to first token[\d.]+ tokens/s\d+ tokens"
    await expect(response.locator(".metrics")).to_have_text(re.compile(metrics_pattern))
    await expect(page.get_by_role("navigation")).to_be_hidden()
    await expect(get_button(page, "Add an image")).to_be_hidden()

    await get_button(page, "Prompt and code").click()
    messages = [{"role": "system", "content": "Be brief."}, *build_user_messages("Describe Paris.")]
    prompt = runtime.post("/tokenize", {"messages": messages}).json()["prompt"]
    assert await page.get_by_role("dialog").locator("pre").text_content() == prompt


async def test_escape_aborts_generation_and_regenerate_resends_request(runtime, open_page):
    page = await open_page(runtime.url)
    await set_greedy_sampling(page, 4000)
    await submit_message(page, "Write a very long story about a lighthouse, in twenty chapters.")
    await expect(get_responses(page).locator(".markdown p")).not_to_have_count(0)
    await page.keyboard.press("Escape")
    await expect(get_responses(page)).to_contain_text("Stopped")
    runtime.wait_until_idle()

    await set_greedy_sampling(page, 3)
    await get_button(page, "Regenerate").click()
    await expect(get_responses(page)).to_contain_text("Reached the token limit")
    await expect(get_responses(page)).to_contain_text("3 tokens")


async def test_page_and_copied_snippets_work_with_api_key_and_path_prefix(runtime, open_page):
    port = reserve_free_port()
    flags = [f"--backend=main={runtime.url}", "--api-keys=sesame", f"--public-port={port}"]
    async with GatewayProcess(*flags):
        permissions = ["clipboard-read", "clipboard-write"]
        page = await open_page(f"http://127.0.0.1:{port}/team/smol", permissions=permissions)
        await enter_api_key(page, "wrong")
        await expect(page.get_by_text("That key was refused.")).to_be_visible()
        await enter_api_key(page, "sesame")
        await set_greedy_sampling(page, 4)
        await send_and_wait(page, SPECIAL_CHARACTERS_PROMPT)

        await get_button(page, "Prompt and code").click()
        programs = {}
        for language in ("curl", "Python"):
            await get_button(page, language).click()
            await get_button(page.get_by_role("dialog"), "Copy").click()
            programs[language] = await page.evaluate("navigator.clipboard.readText()")
        assert "sesame" not in str(programs)
        assert f"{port}/team/smol/v1" in programs["curl"]

        expected = runtime.get_chat_content(SPECIAL_CHARACTERS_PROMPT, max_tokens=4)
        key = {"OPENAI_API_KEY": "sesame"}
        assert await run_command(sys.executable, "-c", programs["Python"], **key) == expected
        stream = await run_command("sh", "-c", programs["curl"], **key)
        events = parse_events(stream.encode())
        assert "".join(event["choices"][0]["delta"]["content"] for event in events) == expected


async def test_page_distinguishes_scaled_to_zero_from_failed_pod(runtime, open_page, tmp_path):
    async def expect_badges(*badges):
        await page.clock.fast_forward(5000)
        await expect(page.locator(".picker:visible .badge")).to_have_text(list(badges))

    def put_pod(**conditions):
        pod = SimpleNamespace(host="127.0.0.1", port=int(runtime.url.rpartition(":")[2]))
        endpoint_slice = build_endpoint_slice(pod)
        endpoint_slice["endpoints"][0] |= {"conditions": conditions, "targetRef": {"uid": "1"}}
        api.put(endpoint_slice)

    flags = "--router-for=main", "--pods-service=main-pods", "--lease=main"
    async with FakeApiServer(tmp_path) as api, api.create_gateway(*flags) as router:
        await router.wait_until_ready()
        page = await open_page(router.url, has_fake_clock=True)
        await expect_badges("asleep")
        assert not api.records
        await set_greedy_sampling(page, 12)
        await submit_message(page, "What is the capital of France?")
        await wait_until(lambda: api.records)
        put_pod(ready=False)
        await page.clock.fast_forward(60_000)
        await expect(get_responses(page)).to_contain_text("Waking the model")
        put_pod(ready=True)
        await expect(get_responses(page)).to_contain_text(re.compile("Paris.*tokens", re.DOTALL))
        await expect_badges()

        put_pod(ready=False)
        await router.wait_for_metric("replicas_ready", 0)
        response = await send_and_wait(page, "And of Spain?")
        await expect(response.get_by_role("alert")).to_contain_text("This model is offline.")
        await expect_badges("offline")
        put_pod(ready=False, terminating=True)
        await expect_badges("asleep")


async def test_page_shows_repository_model_as_loaded_after_first_message(
    smollm, open_page, tmp_path
):
    create_symlink_copy(smollm, tmp_path / "smol")
    with ForkedRuntimeServer(["--model-repository", str(tmp_path)], {}) as server:
        server.wait_until_ready()
        page = await open_page(server.url, has_fake_clock=True)
        badge = page.locator(".picker:visible .badge")
        await expect(badge).to_have_text("not loaded")
        await set_greedy_sampling(page, 12)
        await expect(await send_and_wait(page, "What is the capital of France?")).to_contain_text(
            "Paris"
        )
        await page.clock.fast_forward(5000)
        await expect(badge).to_have_text("loaded")
