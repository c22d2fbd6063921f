"""Rerank and transcription requests, through a gateway with keys, aliases and a public port."""

import asyncio
import json

import aiohttp
import pytest
import pytest_asyncio
from aiohttp import web

from benchmarks.servers import find_free_port
from llm_core.openai.multipart import MultipartForm
from tests.support.gateway import (
    DONE_EVENT,
    USAGE,
    abort_connection,
    begin_stream,
    encode_event,
    read_error,
    run_gateway_with_backends,
    wait_until,
)
from tests.support.servers import find_request_records

pytestmark = pytest.mark.asyncio(loop_scope="module")

PATH = "/v1/audio/transcriptions"
HEADERS = {"Authorization": "Bearer secret"}
AUDIO = bytes(range(256)) * 4096  # larger than a body that is sent in one piece


@pytest.fixture(scope="module")
def public_port():
    return find_free_port()


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def processes(tmp_path_factory, public_port):
    keys = tmp_path_factory.mktemp("keys")
    (keys / "staff").write_text("secret")
    flags = f"--api-keys-dir={keys}", "--alias=whisper-1=main", f"--public-port={public_port}"
    async with run_gateway_with_backends(2, *flags) as processes:
        yield processes


@pytest.fixture
def gateway(processes):
    return processes[0]


@pytest.fixture
def backends(processes):
    for backend in processes[1:]:
        backend.reset()
        backend.handler = respond_with_transcript
    return processes[1:]


async def respond_with_transcript(request, body):
    return web.Response(text="Hello.\n", headers={"x-llmservice-usage": json.dumps(USAGE)})


async def post_audio(gateway, model, headers=HEADERS):
    form = aiohttp.FormData()
    form.add_field("file", AUDIO, filename="a.wav")
    form.add_field("model", model)  # after the file, so that the whole body must be searched
    return await gateway.http.post(PATH, data=form, headers=headers)


async def test_upload_is_routed_by_its_model_field_and_metered(gateway, backends):
    tokens_before = await gateway.get_metric("prompt_tokens_total")
    assert await (await post_audio(gateway, "whisper-1")).text() == "Hello.\n"
    (backend,) = (backend for backend in backends if backend.bodies)
    form = MultipartForm(backend.bodies[0])
    assert (form.get_file("file"), form.get_text("model")) == (AUDIO, "main")
    assert backend.headers[0]["content-type"] == form.content_type
    await gateway.wait_for_metric("prompt_tokens_total", tokens_before + USAGE["prompt_tokens"])


async def test_streamed_transcript_is_logged_with_usage_and_first_token(gateway, backends):
    stream = encode_event({"type": "transcript.text.done", "text": "Hello.", "usage": USAGE})
    for backend in backends:
        backend.handler = lambda request, body: begin_stream(request, stream, DONE_EVENT)
    response = await post_audio(gateway, "main")
    assert await response.read() == stream + DONE_EVENT
    request_id = response.headers["x-request-id"]
    await wait_until(lambda: find_request_records(gateway.log, request_id))
    (record,) = find_request_records(gateway.log, request_id)
    assert record["completion_tokens"] == USAGE["completion_tokens"]
    assert record["first_token_ms"] <= record["duration_ms"]


async def test_upload_needs_a_key_and_a_known_model(gateway, backends):
    assert (await post_audio(gateway, "main", headers={})).status == 401
    error = await read_error(await post_audio(gateway, "other"))
    assert error["code"] == "model_not_found"
    assert not any(backend.bodies for backend in backends)


async def test_upload_is_sent_again_after_a_replica_fails(gateway, backends):
    handlers = iter([abort_connection, respond_with_transcript])
    for backend in backends:
        backend.handler = lambda request, body: next(handlers)(request, body)
    assert (await post_audio(gateway, "main")).status == 200
    first, second = (body for backend in backends for body in backend.bodies)
    assert first == second


async def test_upload_waits_for_a_replica(gateway, backends):
    for backend in backends:
        backend.probe_status = 503
    await gateway.wait_for_metric("replicas_ready", 0, service="main")
    response = asyncio.create_task(post_audio(gateway, "main"))
    await gateway.wait_for_metric("requests_waiting", 1, service="main")
    for backend in backends:
        backend.probe_status = 200
    assert (await response).status == 200
    await gateway.wait_for_metric("replicas_ready", 2, service="main")


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank", "/rerank", "/score", "/detokenize"])
async def test_public_port_strips_an_ingress_prefix(backends, public_port, path):
    async def respond_with_path(request, body):
        return web.Response(text=request.path)

    for backend in backends:
        backend.handler = respond_with_path
    url = f"http://127.0.0.1:{public_port}/team/rerank{path}"
    async with aiohttp.request("POST", url, json={"model": "main"}, headers=HEADERS) as response:
        assert await response.text() == path
