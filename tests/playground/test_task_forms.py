"""The forms for embedding, reranking and transcription, on real models behind one gateway."""

import contextlib
import json

import numpy as np
import pytest
import pytest_asyncio
from playwright.async_api import expect

from benchmarks.speech import encode_audio, synthesize_speech
from tests.playground.page_actions import get_button
from tests.support.gateway import GatewayProcess
from tests.support.servers import download_model, start_runtime

pytestmark = pytest.mark.asyncio(loop_scope="module")

MODELS = {
    "e5": "intfloat/e5-small-v2",
    "minilm": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "whisper": "openai/whisper-tiny",
}
TEXTS = ["Cats purr.", "<b>Paris</b> is the capital of France."]


@pytest_asyncio.fixture(loop_scope="module")
async def open_form(open_page):
    """Return a function that starts a model, and opens the page of a gateway in front of it."""
    async with contextlib.AsyncExitStack() as stack:

        async def open_model_form(name):
            runtime = stack.enter_context(
                start_runtime(download_model(MODELS[name]), DTYPE="float32")
            )
            gateway = await stack.enter_async_context(
                GatewayProcess(f"--backend={name}={runtime.url}")
            )
            await gateway.wait_for_metric("replicas_ready", 1)
            return runtime, await open_page(gateway.url)

        yield open_model_form


async def test_embedding_form_shows_vectors_then_reports_stopped_runtime(open_form):
    runtime, page = await open_form("e5")
    await page.get_by_label("Texts").fill("\n\n".join(TEXTS))
    await page.reload()
    await get_button(page, "Run").click()
    vectors = json.loads(await page.locator(".result pre").text_content())
    response = runtime.post("/v1/embeddings", {"input": TEXTS}).json()
    expected = [item["embedding"] for item in response["data"]]
    np.testing.assert_allclose(vectors, expected, atol=1e-5)
    expected_cells = [TEXTS[0], "1.000", TEXTS[1], f"{np.dot(*vectors):.3f}"]
    await expect(page.get_by_role("cell")).to_have_text(expected_cells)
    await expect(page.locator("#composer")).to_be_hidden()

    runtime.process.terminate()
    await expect(page.locator(".picker:visible .badge")).to_have_text(["embeddings", "offline"])
    await get_button(page, "Run").click()
    await expect(page.get_by_role("alert")).to_contain_text("This model is offline.")
    await expect(page.get_by_role("cell")).to_have_text(expected_cells)


async def test_rerank_form_orders_documents_by_relevance(open_form):
    _, page = await open_form("minilm")
    await page.get_by_label("Query").fill("What is the capital of France?")
    await page.get_by_label("Documents").fill("\n".join(TEXTS))
    await get_button(page, "Run").click()
    await expect(page.locator(".scores td:first-child")).to_have_text(TEXTS[::-1])


async def test_transcription_form_shows_speech_and_rejects_other_files(open_form):
    _, page = await open_form("whisper")
    speech = encode_audio(synthesize_speech("My brother works in a hospital near the river."))
    for content, selector, expected in (
        (b"not audio", ".error p", "could not accept"),
        (speech, ".transcript pre", "hospital"),
    ):
        audio_file = {"name": "a.wav", "mimeType": "audio/wav", "buffer": content}
        await page.get_by_label("Audio file").set_input_files(audio_file)
        await get_button(page, "Run").click()
        await expect(page.locator(selector)).to_contain_text(expected)
    await expect(page.get_by_role("alert")).to_have_count(0)
