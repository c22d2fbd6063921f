"""The page in Chromium: it keeps the user's work, and reports failures and delays."""

import asyncio
import io
import json
import re
import sys

import pytest
from aiohttp import web
from PIL import Image
from playwright.async_api import expect

from llm_core.openai.tasks import build_wrong_task_error
from tests.playground.page_actions import (
    PHONE,
    enter_api_key,
    get_button,
    get_responses,
    run_command,
    select_model,
    send_and_wait,
    submit_message,
)
from tests.support.gateway import (
    DONE_EVENT,
    FakeBackend,
    begin_stream,
    encode_event,
    encode_text_event,
    hang_forever,
    respond_as_replica,
    respond_with_error,
    wait_until,
)
from tests.support.playground import create_playground, respond_with_chunks
from tests.support.servers import build_user_messages

pytestmark = pytest.mark.asyncio(loop_scope="module")

LONG_TEXT = "So far. " * 20  # longer than the moderator's buffer


async def respond_with_model_name(request, body):
    return await respond_with_chunks(f"I am {body['model']}")(request, body)


def get_reply_texts(page):
    return get_responses(page).locator(".body > .markdown")


async def export_chat(page):
    async with page.expect_download() as download:
        await get_button(page, "Export").click()
    return (await (await download.value).path()).read_text()


async def test_reload_keeps_chat_draft_settings_and_model_for_the_tab(harness, open_page):
    harness.models.handler = respond_with_chunks({"reasoning": "Hmm."}, "**Yes**")
    page = await open_page(harness.url)
    await select_model(page, "beta")
    await page.get_by_label("System prompt").fill("Be brief.")
    await page.get_by_label("Top P").fill("0.5")
    await send_and_wait(page, "One")
    harness.models.handler = respond_with_chunks(LONG_TEXT, asyncio.Event())
    await submit_message(page, "Two")
    await expect(get_responses(page).last).to_contain_text("So far.")
    await page.locator("#message").fill("Draft")
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    image_file = {"name": "a", "mimeType": "image/png", "buffer": file.getvalue()}
    await page.locator("#files").set_input_files(image_file)
    await expect(get_button(page, "Remove the image")).to_be_visible()

    await page.reload()
    await expect(get_reply_texts(page)).to_have_text(["Yes", LONG_TEXT])
    await expect(get_responses(page).last.get_by_role("alert")).to_have_text("The reply broke off.")
    await expect(page.locator("#message")).to_have_value("Draft")
    await get_button(page, "Remove the image").click()
    assert await export_chat(page) == (
        "## System prompt\n\nBe brief.\n\n## You\n\nOne\n\n## beta\n\n> Hmm.\n\n**Yes**\n\n"
        f"## You\n\nTwo\n\n## beta\n\n{LONG_TEXT.strip()}\n"
    )
    harness.models.reset()
    await send_and_wait(page, "Three")
    [body] = harness.models.bodies
    contents = [message["content"] for message in body["messages"]]
    assert contents == ["Be brief.", "One", "**Yes**", "Two", LONG_TEXT.strip(), "Three"]
    assert (body["model"], body["top_p"]) == ("beta", 0.5)
    assert await page.evaluate("localStorage.length") == 0


async def test_page_warns_when_chat_exceeds_storage_quota(harness, open_page):
    page = await open_page(harness.url)
    await page.evaluate("sessionStorage.filler = 'x'.repeat(5 * 2 ** 20 - 1000)")
    await send_and_wait(page, "x " * 1000)
    await expect(page.locator("#toast")).to_contain_text("a reload would lose it")
    async with page.expect_event("dialog") as dialog:
        await page.evaluate("setTimeout(() => location.reload())")
    assert (await dialog.value).type == "beforeunload"
    await (await dialog.value).dismiss()
    await expect(get_reply_texts(page)).to_have_text(["abc"])


async def test_unanswered_messages_stay_in_history(harness, open_page):
    page = await open_page(harness.url)
    await expect(page.locator("#message")).to_be_visible()
    await page.context.set_offline(True)
    response = await send_and_wait(page, "My order number is 4711")
    await expect(response.get_by_role("alert")).to_have_text("The server cannot be reached.")
    await page.context.set_offline(False)
    harness.models.handler = respond_with_error(500)
    await send_and_wait(page, "It is late")
    harness.models.handler = hang_forever
    await submit_message(page, "Very late")
    await wait_until(lambda: harness.models.in_flight_count)
    await get_button(page, "Stop").click()
    await expect(get_responses(page).last).to_contain_text("Stopped")

    harness.models.handler = respond_as_replica
    await send_and_wait(page, "Which number?")
    expected = "My order number is 4711\n\nIt is late\n\nVery late\n\nWhich number?"
    assert harness.models.bodies[-1]["messages"] == build_user_messages(expected)


async def test_failed_regenerate_keeps_previous_reply(harness, open_page):
    page = await open_page(harness.url)
    await send_and_wait(page, "Hi")
    harness.models.handler = respond_with_error(500)
    await get_button(page, "Regenerate").click()
    await expect(get_responses(page)).to_contain_text("The earlier reply was kept")
    await expect(get_reply_texts(page)).to_have_text(["abc"])

    harness.models.handler = hang_forever
    for interrupt in (get_button(page, "Stop").click, page.reload):
        await get_button(page, "Regenerate").click()
        await expect(get_responses(page)).to_contain_text("Waiting for the model")
        await interrupt()
        await expect(get_reply_texts(page)).to_have_text(["abc"])


async def test_double_click_on_send_does_not_stop_reply(harness, open_page):
    harness.models.handler = respond_with_chunks(resume_event := asyncio.Event(), "Done")
    page = await open_page(harness.url)
    await page.locator("#message").fill("Hi")
    await get_button(page, "Send").dblclick()
    resume_event.set()
    await expect(get_button(page, "Regenerate")).to_be_visible()
    await expect(get_reply_texts(page)).to_have_text(["Done"])


async def test_new_chat_and_reset_can_be_undone_and_suggestion_keeps_draft(harness, open_page):
    page = await open_page(harness.url)
    await page.locator("#message").fill("Draft")
    await get_button(page, "Write a short poem about the sea.").click()
    await expect(get_button(page, "Regenerate")).to_be_visible()
    await expect(page.locator("#message")).to_have_value("Draft")

    await get_button(page, "New chat").dblclick()
    await expect(get_responses(page)).to_have_count(0)
    await get_button(page, "Undo").click()
    await expect(get_reply_texts(page)).to_have_text(["abc"])

    await page.get_by_label("System prompt").fill("Be brief.")
    await get_button(page, "Reset").click()
    await expect(page.get_by_label("System prompt")).to_have_value("")
    await get_button(page, "Undo").click()
    await expect(page.get_by_label("System prompt")).to_have_value("Be brief.")


async def test_ballot_survives_error_reload_and_double_click(harness, open_page):
    page = await open_page(f"{harness.url}/#arena")
    harness.models.handler = respond_with_chunks("Hello")
    await send_and_wait(page, "One")
    harness.models.handler = respond_with_error(500)
    await expect((await send_and_wait(page, "Two")).get_by_role("alert")).to_be_visible()
    await page.reload()
    assert not re.search("alpha|beta|gamma", await export_chat(page))

    await get_button(page, "Tie").click()
    await get_button(page, "New round").hover()
    await page.mouse.down(click_count=2)
    await page.mouse.up(click_count=2)
    await expect(page.locator(".vote-bar")).to_contain_text("You voted for a tie. A was")
    await expect(get_responses(page).locator("header strong")).to_have_count(4)


async def test_compare_sends_new_model_no_other_models_replies(harness, open_page):
    harness.models.handler = respond_with_model_name
    page = await open_page(f"{harness.url}/#compare")
    await send_and_wait(page, "Who?")
    await select_model(page, "gamma")
    await expect(page.get_by_text("no other model").filter(visible=True)).to_have_count(1)
    await send_and_wait(page, "Sure?")
    histories = {
        body["model"]: [message["content"] for message in body["messages"]]
        for body in harness.models.bodies[2:]
    }
    assert histories == {"gamma": ["Who?\n\nSure?"], "beta": ["Who?", "I am beta", "Sure?"]}


async def test_page_reports_stalled_stream_until_it_resumes(harness, open_page):
    resume_event = asyncio.Event()
    harness.models.handler = respond_with_chunks(
        LONG_TEXT, resume_event, "More. " * 30, asyncio.Event()
    )
    page = await open_page(harness.url, has_fake_clock=True)
    await submit_message(page, "Hi")
    await expect(get_responses(page)).to_contain_text("So far.")
    await page.clock.fast_forward(15_000)
    await expect(page.get_by_text("Nothing has arrived for")).to_be_visible()
    resume_event.set()
    await expect(page.get_by_text("Nothing has arrived for")).to_be_hidden()


async def test_page_shows_whether_pooled_model_is_loaded(harness, open_page):
    def report_state(is_loaded):
        model_list = {"models": [{"name": "alpha", "is_loaded": is_loaded}]}
        harness.models.get_responses["/playground/models"] = json.dumps(model_list)

    report_state(False)
    harness.models.handler = hang_forever
    page = await open_page(harness.url, has_fake_clock=True)
    badge = page.locator(".picker:visible .badge")
    await expect(badge).to_have_text("not loaded")
    await submit_message(page, "Hi")
    await expect(get_responses(page)).to_contain_text("Loading the model")
    report_state(True)
    await page.clock.fast_forward(5000)
    await expect(badge).to_have_text("loaded")
    await expect(get_responses(page)).to_contain_text("Waiting for the model")


async def test_errors_are_translated_and_show_no_proxy_html(harness, open_page):
    async def respond_as_failed_proxy(*_):
        return web.Response(status=502, text="<html>nginx</html>", content_type="text/html")

    page = await open_page(harness.url, locale="zh-CN")
    for handler, expected in (
        (respond_as_failed_proxy, "服务暂时不可用"),
        (respond_with_error(400, "context_length_exceeded"), "长度上限"),
        (
            respond_with_error(400, build_wrong_task_error("a", "embed", "generate").code),
            "不支持对话",
        ),
        (respond_with_error(422, "constructor"), "无法接受"),
        (respond_with_error(429), "请求过多"),
        (respond_with_error(500), "服务器出错"),
    ):
        harness.models.handler = handler
        await expect((await send_and_wait(page, "你好")).get_by_role("alert")).to_contain_text(
            expected
        )
    await expect(get_responses(page).first.locator(".error")).to_contain_text("Bad Gateway")
    assert "<html>" not in await page.locator(".turns").first.text_content()


async def test_model_key_and_concurrency_limit_work_on_gateway_with_keys(open_page, tmp_path):
    release_event = asyncio.Event()

    async def require_own_key(request, body):
        if request.headers.get("Authorization") != "Bearer own":
            return await respond_with_error(401)(request, body)
        return await respond_with_model_name(request, body)

    async with create_playground(tmp_path) as harness, FakeBackend() as keyed_backend:
        keyed_backend.handler = require_own_key
        harness.models.handler = respond_with_chunks(release_event, "Hello")
        flags = f"--backend=keyed={keyed_backend.url}", "--concurrent-requests=1"
        async with harness.run_gateway(*flags, "--api-keys=sesame"):
            page = await open_page(f"{harness.url}/#compare")
            await enter_api_key(page, "sesame")
            await submit_message(page, "Hi")
            await expect(page.get_by_text("Waiting for the other reply")).to_be_visible()
            release_event.set()
            await expect(get_reply_texts(page)).to_have_text(["Hello", "Hello"])

            await select_model(page, "keyed")
            await submit_message(page, "Who?")
            await expect(page.get_by_role("dialog")).to_contain_text("keyed needs a key")
            await enter_api_key(page, "own")
            expected_texts = ["Hello", "Hello", "I am keyed", "Hello"]
            await expect(get_reply_texts(page)).to_have_text(expected_texts)
            assert not any("Authorization" in headers for headers in harness.models.headers)
            assert not re.search("sesame|own", await export_chat(page))

            await get_button(get_responses(page).nth(2), "Prompt and code").click()
            for language, command in (("curl", ["sh", "-c"]), ("Python", [sys.executable, "-c"])):
                await get_button(page, language).click()
                program = await page.get_by_role("dialog").locator("pre").text_content()
                keys = {"OPENAI_API_KEY": "sesame", "MODEL_API_KEY": "own"}
                assert "I am keyed" in await run_command(*command, program, **keys)
            await page.keyboard.press("Escape")

            await get_button(page, "Forget my keys").click()
            assert not re.search(
                "sesame|own", await page.evaluate("JSON.stringify(sessionStorage)")
            )
            await expect(get_reply_texts(page)).to_have_text(expected_texts)
            await get_button(page, "Undo").click()
            await expect(await send_and_wait(page, "Again")).to_contain_text("Hello")
            assert await page.evaluate("localStorage.length") == 0


async def test_page_reports_backend_that_stops_mid_stream(open_page, tmp_path):
    async with create_playground(tmp_path) as harness, FakeBackend() as backend:
        backend.handler = respond_with_chunks("Begun", asyncio.Event())
        async with harness.run_gateway(f"--backend=stopping={backend.url}"):
            page = await open_page(harness.url)
            await select_model(page, "stopping")
            await submit_message(page, "Hi")
            await expect(get_responses(page)).to_contain_text("Begun")
            await backend.stop()
            await expect(page.get_by_role("alert")).to_have_text("The reply broke off.")
            await expect(await send_and_wait(page, "Hi")).to_contain_text("This model is offline.")


async def test_code_block_can_be_scrolled_and_copied_while_streaming(harness, open_page):
    first_line, resume_event = "x" * 300, asyncio.Event()
    harness.models.handler = respond_with_chunks(
        f"```\n{first_line}", resume_event, "\n" + "y" * 300, asyncio.Event()
    )
    page = await open_page(harness.url, permissions=["clipboard-read", "clipboard-write"])
    await submit_message(page, "Hi")
    code = get_responses(page).locator("pre")
    await code.evaluate("code => (code.scrollLeft = 200)")
    await get_button(page.locator(".code"), "Copy").hover()
    await page.mouse.down()
    resume_event.set()
    await expect(code).to_contain_text("y")
    await page.mouse.up()
    await expect(page.locator("#announcer")).to_have_text("Copied")
    assert await page.evaluate("navigator.clipboard.readText()") == f"{first_line}\n{'y' * 300}"
    assert await code.evaluate("code => code.scrollLeft") == 200


async def test_chinese_table_scrolls_on_phone_instead_of_collapsing(harness, open_page):
    row = "|中华人民共和国" * 6
    harness.models.handler = respond_with_chunks(f"{row}\n{'|-' * 6}\n{row}")
    page = await open_page(harness.url, locale="zh-CN", **PHONE)
    await page.locator("#message").fill("表格")
    await get_button(page, "发送").tap()
    assert (await page.get_by_role("cell").first.bounding_box())["height"] < 40
    assert await page.locator("#scroller").evaluate("frame => frame.scrollWidth") == 340


async def test_settings_leave_send_usable_and_escape_only_closes_them(harness, open_page):
    usage = {"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}
    resume_event = asyncio.Event()

    async def respond_with_one_token(request, _):
        response = await begin_stream(request)
        await resume_event.wait()
        await response.write(encode_text_event("a") + encode_event(usage) + DONE_EVENT)
        return response

    harness.models.handler = respond_with_one_token
    page = await open_page(harness.url, viewport={"width": 1024, "height": 768})
    await page.locator("#message").fill("Hi")
    await get_button(page, "Settings").click()
    await get_button(page, "Send").click()
    await wait_until(lambda: harness.models.in_flight_count)
    await page.get_by_label("Top P").press("Escape")
    await expect(page.locator("#settings")).to_be_hidden()
    resume_event.set()
    await expect(page.locator(".metrics span").last).to_have_text("1 token")
