"""The page in Chromium, with fake models, whose output a test can control."""

import ast
import asyncio
import base64
import io
import json
import re
import subprocess

import pytest
from PIL import Image
from playwright.async_api import expect

from tests.playground.page_actions import (
    PHONE,
    enter_api_key,
    get_button,
    get_responses,
    select_model,
    send_and_wait,
    submit_message,
)
from tests.support.gateway import (
    begin_stream,
    encode_text_event,
    respond_with_error,
    wait_until,
)
from tests.support.playground import (
    respond_with_chunks,
)
from tests.support.servers import build_user_messages

pytestmark = pytest.mark.asyncio(loop_scope="module")


async def test_page_runs_and_fetches_nothing_from_malicious_markup(harness, open_page):
    trap_url = f"{harness.models.url}/trap"
    malicious_text = "\n\n".join(
        [
            f'<script src="{trap_url}">window.ran = 1</script>'
            f'<img src="{trap_url}" onerror="ran = 1">',
            f'<iframe src="{trap_url}"></iframe><style>@import "{trap_url}"</style>'
            '<svg onload="ran = 1">',
            "[a](javascript:ran=1) [b](JaVaScRiPt:ran=1) [c](data:text/html,x) <javascript:ran=1>",
            f"[d](//127.0.0.1) [e](playground/models) ![picture]({trap_url})",
            r"$\href{javascript:ran=1}{f}$ $\includegraphics{/trap}$ $\pmb{x} {}^a\ref{b}$",
            "$$\n\\begin{equation}x\\label{message}\\end{equation}\n$$",
            '```"><script>ran = 1</script>\n</code><script>ran = 1</script>\n```',
        ]
    )
    harness.models.handler = respond_with_chunks(
        {"reasoning_content": malicious_text}, malicious_text
    )
    page = await open_page(harness.url)
    await expect(page.locator("#message")).to_be_visible()
    requested_urls = []
    page.on("request", lambda request: requested_urls.append(request.url))
    response = await send_and_wait(page, malicious_text)

    assert await page.locator(".user-message").text_content() == malicious_text
    await expect(response).to_contain_text("</code><script>ran = 1</script>")
    injected_elements = page.locator(".turns :is(script, img, iframe, style, [onload], [id])")
    await expect(injected_elements).to_have_count(0)
    links = await response.locator("a").evaluate_all("links => links.map(link => link.href)")
    assert set(links) == {trap_url}
    assert await page.evaluate("window.ran") is None
    assert [url for url in requested_urls if not url.endswith((".svg", "/models"))] == [
        f"{harness.url}/playground/chat"
    ]
    with pytest.raises(Exception, match="TrustedHTML"):
        await page.evaluate("document.body.innerHTML = '<b>'")


async def test_page_sends_history_and_only_explicit_settings(harness, open_page):
    page = await open_page(harness.url)
    await send_and_wait(page, "One")
    harness.models.handler = respond_with_error(400)
    response = await send_and_wait(page, "Rejected")
    await expect(response).to_contain_text("The model will not see this message")
    harness.models.reset()

    await page.get_by_label("Top P").fill("7")
    await submit_message(page, "Two")
    await expect(page.get_by_label("Top P")).to_be_focused()
    await page.get_by_label("Top P").fill("0.5")
    await send_and_wait(page, "Two")
    [body] = harness.models.bodies
    assert body["messages"] == [
        *build_user_messages("One"),
        {"role": "assistant", "content": "abc"},
        *build_user_messages("Two"),
    ]
    assert (body["top_p"], body.keys() & {"temperature", "max_tokens"}) == (0.5, set())

    await get_button(page, "New chat").click()
    await expect(get_responses(page)).to_have_count(0)


async def test_page_streams_text_and_stop_cancels_upstream_request(harness, open_page):
    harness.models.handler = respond_with_chunks("So far. " * 20, asyncio.Event())
    page = await open_page(harness.url)
    await submit_message(page, "Hi")
    await expect(get_responses(page)).to_contain_text("So far.")
    await get_button(page, "Stop").click()
    await wait_until(lambda: harness.models.in_flight_count == 0)
    await expect(get_responses(page)).to_contain_text(re.compile("So far.*Stopped"))


async def test_page_shows_reasoning_separately_and_omits_it_from_history(harness, open_page):
    page = await open_page(harness.url)
    for chunks in ([{"reasoning": "Hmm."}, "Yes."], ["<think>Hmm.</think>\n\nYes."]):
        harness.models.handler = respond_with_chunks(*chunks)
        response = await send_and_wait(page, "Well?")
        await expect(response.locator("details .markdown")).to_have_text("Hmm.")
        await expect(response.locator(".body > .markdown")).to_have_text("Yes.")
    await send_and_wait(page, "And?")
    assert "Hmm" not in str(harness.models.bodies[-1])


async def test_page_removes_flagged_completion_and_reports_interrupted_stream(harness, open_page):
    page = await open_page(harness.url)
    harness.models.handler = respond_with_chunks("Polite. " * 20, "rude")
    await expect((await send_and_wait(page, "Hi")).locator(".body p")).to_have_text(
        ["Blocked by moderation."]
    )

    harness.models.handler = lambda request, _: begin_stream(
        request, encode_text_event("Begun. " * 20)
    )
    response = await send_and_wait(page, "Again")
    await expect(response).to_contain_text("Begun.")
    await expect(response.get_by_role("alert")).to_have_text("The reply broke off.")


async def test_picker_shows_descriptions_and_page_sends_downscaled_image(harness, open_page):
    page = await open_page(harness.url)
    await select_model(page, "Sees <b>pictures</b>.")
    await expect(page.locator(".empty-state:visible")).to_contain_text("Sees <b>pictures</b>.")
    await expect(page.locator(".empty-state a")).to_have_count(0)

    files = page.locator("#files")
    await files.set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"text"})
    await expect(page.get_by_role("alert")).to_contain_text("a.png is not a PNG")
    Image.new("RGB", (3136, 100), "red").save(file := io.BytesIO(), "PNG")
    await files.set_input_files({"name": "b", "mimeType": "image/png", "buffer": file.getvalue()})
    await expect(get_button(page, "Remove the image")).to_be_visible()
    await send_and_wait(page, "What is it?")

    image, text = harness.models.bodies[0]["messages"][0]["content"]
    sent = Image.open(io.BytesIO(base64.b64decode(image["image_url"]["url"].partition(",")[2])))
    assert (sent.size, sent.getpixel((9, 9))[:3]) == ((1568, 50), (255, 0, 0))
    assert text == {"type": "text", "text": "What is it?"}


async def test_page_limits_image_size_and_count(harness, open_page):
    def build_image_file(size):
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
        return {"name": "a", "mimeType": "image/png", "buffer": file.getvalue().ljust(size, b"\0")}

    page = await open_page(harness.url)
    await select_model(page, "Sees <b>pictures</b>.")
    await page.locator("#files").set_input_files(build_image_file(20 * 2**20 + 1))
    await expect(page.get_by_role("alert")).to_contain_text("20")
    await page.locator("#files").set_input_files(
        [build_image_file(20 * 2**20), *[build_image_file(0)] * 40]
    )
    await expect(page.get_by_role("alert")).to_contain_text("4")
    await expect(get_button(page, "Remove the image")).to_have_count(4)


async def test_page_sends_model_api_key_only_to_that_model(harness, open_page):
    async def require_key_for_alpha(request, body):
        is_rejected = body["model"] == "alpha" and "Authorization" not in request.headers
        handler = respond_with_error(401) if is_rejected else respond_with_chunks("Hello")
        return await handler(request, body)

    harness.models.handler = require_key_for_alpha
    page = await open_page(f"{harness.url}/#compare")
    await submit_message(page, "Hi")
    await expect(page.get_by_role("dialog")).to_contain_text("alpha needs a key of its own.")
    await enter_api_key(page, "密钥")
    await expect(get_responses(page).locator(".body p")).to_have_text(["Hello", "Hello"])

    await page.reload()
    harness.models.reset()
    await send_and_wait(page, "Hi")
    calls = zip(harness.models.bodies, harness.models.headers, strict=True)
    keys = {body["model"]: headers.get("Authorization") for body, headers in calls}
    assert keys == {"alpha": "Bearer 密钥", "beta": None}


async def test_compare_view_keeps_separate_history_for_each_model(harness, open_page):
    harness.models.handler = lambda request, body: respond_with_chunks(f"I am {body['model']}")(
        request, body
    )
    page = await open_page(f"{harness.url}/#compare")
    await send_and_wait(page, "Who?")
    await expect(get_responses(page).locator(".body p")).to_have_text(["I am alpha", "I am beta"])
    await send_and_wait(page, "Sure?")
    histories = {
        body["model"]: body["messages"][1]["content"] for body in harness.models.bodies[2:]
    }
    assert histories == {"alpha": "I am alpha", "beta": "I am beta"}


async def test_arena_reveals_models_after_vote_and_updates_leaderboard(harness, open_page):
    harness.models.handler = lambda request, body: respond_with_chunks(body["model"][::-1])(
        request, body
    )
    page = await open_page(f"{harness.url}/#arena")
    await send_and_wait(page, "Who?")
    assert not re.search("alpha|beta|gamma", await page.locator(".blind").inner_html())
    a, b = [text[::-1] for text in await get_responses(page).locator(".body p").all_text_contents()]

    await get_button(page, "B is better").click()
    await expect(page.locator(".vote-bar p")).to_have_text(
        f"You voted that B is better. A was {a}, and B was {b}."
    )
    await expect(get_button(page, "A is better")).to_be_hidden()
    await page.get_by_role("link", name="Leaderboard").click()
    await expect(page.get_by_role("rowheader")).to_have_text([b, a])


async def test_language_and_theme_follow_browser_until_user_selects_them(harness, open_page):
    page = await open_page(harness.url, locale="zh-CN", color_scheme="dark")
    await expect(get_button(page, "发送")).to_be_visible()
    await expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 26)")
    await send_and_wait(page, "你好")
    await get_button(page, "EN").click()
    await expect(get_responses(page)).to_contain_text("3 tokens")
    await get_button(page, "Switch between light and dark").click()

    await page.reload()
    await expect(get_button(page, "Send")).to_be_visible()
    await expect(page.locator("html")).to_have_attribute("lang", "en")
    await expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


async def test_model_selection_and_chat_work_with_keyboard_only(harness, open_page):
    page = await open_page(harness.url)
    await expect(page.locator("#message")).to_be_focused()
    for _ in range(5):  # back past the image button and three suggestions
        await page.keyboard.press("Shift+Tab")
    for key in ("Enter", "ArrowDown", "Enter"):
        await page.keyboard.press(key)
    await expect(page.locator(".picker:focus")).to_have_text("beta")
    for key in [*["Tab"] * 5, "a", "Shift+Enter", "b"]:
        await page.keyboard.press(key)
    await page.locator("#message").dispatch_event("keydown", {"key": "Enter", "isComposing": True})
    await page.keyboard.press("c")
    await page.keyboard.press("Enter")
    await expect(get_responses(page)).to_contain_text("abc")
    assert [(b["model"], b["messages"]) for b in harness.models.bodies] == [
        ("beta", build_user_messages("a\nbc"))
    ]


async def test_page_has_no_horizontal_overflow_on_phone(harness, open_page):
    wide = "x" * 300
    harness.models.handler = respond_with_chunks(
        f"{wide}\n\n```\n{wide}\n```\n\n| {wide} | b |\n|-|-|\n| c | d |"
    )
    page = await open_page(f"{harness.url}/#compare", **PHONE)
    await page.locator("#message").fill(wide)
    await get_button(page, "Send").tap()
    await expect(get_button(page, "Regenerate")).to_be_in_viewport()
    for frame in ("html", "#scroller"):
        assert await page.locator(frame).evaluate("frame => frame.scrollWidth") == 340


async def test_auto_scroll_stops_after_user_scrolls_up(harness, open_page):
    resume_event = asyncio.Event()
    harness.models.handler = respond_with_chunks(
        "Line.\n\n" * 100 + "Middle.\n\n", resume_event, "Line.\n\n" * 100 + "End."
    )
    page = await open_page(harness.url)
    await submit_message(page, "Hi")
    await expect(page.get_by_text("Middle.")).to_be_in_viewport()
    await page.locator("#scroller").evaluate(
        "frame => new Promise(done => { frame.onscrollend = done; frame.scrollTop = 0; })"
    )
    resume_event.set()
    await expect(get_button(page, "Regenerate")).to_be_visible()
    await expect(page.locator(".user-message")).to_be_in_viewport()


async def test_code_snippets_escape_arbitrary_text(harness, open_page, tmp_path):
    text = "'\"$(touch ran) `touch ran` \\ \nJSON\n\x1b\x9b\u202e 😀 $& $1"
    request = {"model": "it's", "messages": build_user_messages(text)}
    base = "http://host/it's$(touch ran)/v1"
    page = await open_page(harness.url)
    curl, python = await page.evaluate(
        """async (args) => {
            const { buildCurlSnippet, buildPythonSnippet } =
                await import("./playground/snippets.js");
            return [buildCurlSnippet(...args), buildPythonSnippet(...args)];
        }""",
        [base, request, 0],
    )
    assert (curl + python).replace("\n", "").isprintable()

    script = f'curl() {{ echo "$2"; cat; }}\n{curl}'
    output = await asyncio.to_thread(subprocess.check_output, ["sh", "-c", script], cwd=tmp_path)
    url, body = output.decode().split("\n", 1)
    assert (url, json.loads(body)) == (f"{base}/chat/completions", request | {"stream": True})
    keywords = [node for node in ast.walk(ast.parse(python)) if isinstance(node, ast.keyword)]
    arguments = {node.arg: ast.literal_eval(node.value) for node in keywords}
    assert arguments.items() >= (request | {"base_url": base}).items()
