"""One gateway with default settings, in front of four scripted replicas."""

import asyncio
import io
import json

import aiohttp
import psutil
import pytest
import pytest_asyncio
from aiohttp import web

from llm_core.contracts import stream_resume
from tests.support.gateway import (
    CHAT_PATH,
    DONE_EVENT,
    USAGE,
    abort_connection,
    begin_stream,
    encode_text_event,
    hang_forever,
    parse_events,
    read_error,
    respond_as_replica,
    respond_with_error,
    run_gateway_with_backends,
    wait_until,
)
from tests.support.servers import build_user_messages

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def gateway_and_backends():
    async with run_gateway_with_backends(4) as processes:
        yield processes


@pytest_asyncio.fixture(loop_scope="module")
async def gateway(gateway_and_backends):
    gateway, *backends = gateway_and_backends
    for backend in backends:
        backend.reset()
    await gateway.wait_for_metric("replicas_ready", 4)
    yield gateway
    await gateway.wait_for_metric("demand", 0)


@pytest.fixture
def backends(gateway_and_backends):
    return gateway_and_backends[1:]


def set_handlers(backends, *handlers):
    """Use `handlers` in order, whichever backend receives the request. The last one repeats."""
    remaining = list(handlers)

    async def handle_request(request, body):
        return await (remaining.pop(0) if len(remaining) > 1 else remaining[0])(request, body)

    for backend in backends:
        backend.handler = handle_request


def get_request_counts(backends):
    return sorted(len(backend.bodies) for backend in backends)


def build_resumable_handler(*events, resume_digest="digest", final_handler=abort_connection):
    """Stream `events` like a runtime, then run `final_handler` once `proceed` is set."""
    metadata = json.dumps({"id": "one", "created": 1, "prompt_tokens": 7, "seal": resume_digest})

    async def handle_request(request, body):
        headers = {stream_resume.STREAM_METADATA_HEADER: metadata}
        response = await begin_stream(request, *events, headers=headers)
        if final_handler:
            await handle_request.proceed.wait()
            await final_handler(request, body)
        return response

    handle_request.proceed = asyncio.Event()
    return handle_request


async def test_request_and_response_are_forwarded_unchanged(gateway, backends):
    body = {"model": "anything", "messages": build_user_messages("你好"), "unknown": [1.5, None]}
    headers = {"Authorization": "Bearer for-the-replica", "X-Request-Id": "7", "Cookie": "a=b"}
    response = await gateway.http.post(CHAT_PATH, json=body, headers=headers)
    assert await response.json() == {"choices": [{"text": "abc"}], "usage": USAGE}
    (backend,) = [backend for backend in backends if backend.bodies]
    assert backend.bodies == [body]
    assert [backend.headers[0].get(name) for name in headers] == [
        "Bearer for-the-replica",
        "7",
        None,
    ]


@pytest.mark.parametrize("padding", [0, 2**20])
@pytest.mark.parametrize("template", [b"%b", b"\xef\xbb\xbf%b\r\n"])
async def test_gateway_overrides_client_resume_and_sends_usage_only_on_request(
    gateway, backends, padding, template
):
    options = {"resume": {"token_ids": [1]}, "include_usage": False, "client_option": 1}
    body = {
        "messages": build_user_messages("x" * padding),
        "stream": True,
        "stream_options": options,
    }
    response = await gateway.http.post(
        CHAT_PATH, data=io.BytesIO(template % json.dumps(body).encode())
    )
    assert (
        await response.read()
        == encode_text_event("a") + encode_text_event("b") + encode_text_event("c") + DONE_EVENT
    )
    expected_options = {"resume": None, "include_usage": True, "progress": True, "client_option": 1}
    assert [received_body for replica in backends for received_body in replica.bodies] == [
        body | {"stream_options": expected_options}
    ]

    response = await gateway.post_chat(stream=True, stream_options={"include_usage": True})
    assert parse_events(await response.read())[-1]["usage"] == USAGE


async def test_events_are_not_buffered_and_client_disconnect_aborts_upstream(gateway, backends):
    async def stall_after_first_event(request, body):
        await begin_stream(request, encode_text_event("a"))
        await hang_forever(request, body)

    set_handlers(backends, stall_after_first_event)
    disconnect_count = await gateway.get_metric("requests_total", status="499")
    response = await gateway.post_chat(stream=True)
    assert await response.content.readuntil(b"\n\n") == encode_text_event("a")
    response.close()
    await wait_until(lambda: not any(backend.in_flight_count for backend in backends))
    await gateway.wait_for_metric("requests_total", disconnect_count + 1, status="499")


async def test_client_disconnect_before_first_byte_aborts_upstream(gateway, backends):
    set_handlers(backends, hang_forever)
    request_task = asyncio.create_task(gateway.post_chat())
    await wait_until(lambda: any(backend.in_flight_count for backend in backends))
    request_task.cancel()
    await wait_until(lambda: not any(backend.in_flight_count for backend in backends))
    assert get_request_counts(backends) == [0, 0, 0, 1]


async def test_slow_client_applies_backpressure_to_replica(gateway, backends):
    event, event_count, written = encode_text_event("x" * 2**16), 2048, []

    async def stream_large_response(request, body):
        response = await begin_stream(request)
        for _ in range(event_count):
            await response.write(event)
            written.append(event)
        await response.write(DONE_EVENT)
        return response

    set_handlers(backends, stream_large_response)
    process = psutil.Process(gateway.process.pid)
    initial_rss = process.memory_info().rss
    response = await gateway.post_chat(stream=True)
    written_count = None
    while written_count != (written_count := len(written)):  # noqa: ASYNC110  # until writes stop
        await asyncio.sleep(0.3)
    assert written_count < event_count / 2
    assert process.memory_info().rss - initial_rss < 16 * 2**20
    received = sum([len(data) async for data in response.content.iter_any()])
    assert received == len(event) * event_count + len(DONE_EVENT)


@pytest.mark.parametrize(
    "failure",
    [abort_connection, respond_with_error(500), respond_with_error(503), respond_with_error(429)],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_failure_before_first_byte_is_retried_on_another_replica(
    gateway, backends, failure, stream
):
    set_handlers(backends, failure, respond_as_replica)
    assert await gateway.get_chat_status(stream=stream) == 200
    assert get_request_counts(backends) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("failure", "status", "expected_counts"),
    [
        (abort_connection, 502, [0, 0, 1, 1]),
        (respond_with_error(503, "reply_failed"), 503, [0, 0, 1, 1]),
        (respond_with_error(500), 500, [0, 1, 1, 1]),
        (respond_with_error(429), 429, [0, 1, 1, 1]),
        (respond_with_error(400), 400, [0, 0, 0, 1]),
        (respond_with_error(401), 401, [0, 0, 0, 1]),
    ],
)
async def test_retry_count_is_limited_by_error_type(
    gateway, backends, failure, status, expected_counts
):
    set_handlers(backends, failure)
    response = await gateway.post_chat()
    assert (response.status, get_request_counts(backends)) == (status, expected_counts)
    assert (await response.json())["error"]["message"]


async def test_draining_replicas_do_not_count_toward_retry_limit(gateway, backends):
    async def respond_as_draining(request, body):
        (backend,) = [replica for replica in backends if replica.url.endswith(request.host)]
        backend.probe_status = 503
        return await respond_with_error(503)(request, body)

    set_handlers(
        backends, respond_as_draining, respond_as_draining, respond_as_draining, respond_as_replica
    )
    assert await gateway.get_chat_status() == 200
    assert get_request_counts(backends) == [1, 1, 1, 1]


@pytest.mark.parametrize(("upstream_status", "status"), [(403, 403), (302, 502)])
async def test_non_openai_error_is_converted_to_openai_format(
    gateway, backends, upstream_status, status
):
    async def respond_with_html(request, body):
        return web.Response(
            status=upstream_status, text="<h1>No</h1>", headers={"Location": CHAT_PATH}
        )

    set_handlers(backends, respond_with_html)
    response = await gateway.post_chat()
    assert response.status == status
    message = (await read_error(response))["message"]
    assert message == f"the replica returned status {upstream_status}: <h1>No</h1>"


@pytest.mark.parametrize("is_abrupt", [False, True])
async def test_non_resumable_stream_ends_with_error_event(gateway, backends, is_abrupt):
    headers_received = asyncio.Event()

    async def fail_midway(request, body):
        response = await begin_stream(request, encode_text_event("a"), encode_text_event("b")[:20])
        await headers_received.wait()
        return await abort_connection(request, body) if is_abrupt else response

    set_handlers(backends, fail_midway)
    estimated = await gateway.get_metric("completion_tokens_total", count="estimated")
    response = await gateway.post_chat(stream=True)
    headers_received.set()
    first, last = parse_events(await response.read())
    assert first["choices"][0]["delta"]["content"] == "a"
    assert (last["error"]["type"], last["error"]["code"]) == ("server_error", "replica_failed")
    assert get_request_counts(backends) == [0, 0, 0, 1]
    await gateway.wait_for_metric("completion_tokens_total", estimated + 1, count="estimated")


async def test_truncated_non_streaming_response_closes_connection(gateway, backends):
    headers_received = asyncio.Event()

    async def fail_midway(request, body):
        response = web.StreamResponse()
        await response.prepare(request)
        await response.write(b'{"choices": [')
        await headers_received.wait()
        return await abort_connection(request, body)

    set_handlers(backends, fail_midway)
    response = await gateway.post_chat()
    headers_received.set()
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


async def test_stream_resume_skips_replicas_that_cannot_resume(gateway, backends):
    failing_handler = build_resumable_handler(
        encode_text_event("a")
        + stream_resume.encode_token_checkpoint([5, 6])
        + encode_text_event("no checkpoint")
    )
    finishing_handler = build_resumable_handler(
        encode_text_event("b") + DONE_EVENT + stream_resume.encode_token_checkpoint([7]),
        final_handler=None,
    )
    set_handlers(
        backends,
        failing_handler,
        respond_with_error(409, "cannot_resume"),
        respond_as_replica,
        finishing_handler,
    )
    response = await gateway.post_chat(stream=True)
    failing_handler.proceed.set()
    assert await response.read() == encode_text_event("a") + encode_text_event("b") + DONE_EVENT
    assert stream_resume.STREAM_METADATA_HEADER not in response.headers
    resumes = [replica.bodies[0]["stream_options"]["resume"] for replica in backends]
    assert [resume["token_ids"] for resume in resumes if resume] == [[5, 6]] * 3


async def test_stream_is_not_resumed_after_second_replica_failure(gateway, backends):
    failing_handler = build_resumable_handler(
        encode_text_event("a") + stream_resume.encode_token_checkpoint([5])
    )
    set_handlers(backends, failing_handler)
    response = await gateway.post_chat(stream=True)
    failing_handler.proceed.set()
    assert parse_events(await response.read())[-1]["error"]["code"] == "replica_failed"
    assert get_request_counts(backends) == [0, 0, 1, 1]


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (b"", "not valid JSON"),
        (b"[]", "Expected `object`"),
        (b'{"model": 1}', "model"),
        (b'{"model": "\xff"}', "UTF-8"),
        (b'{"stream": "yes"}', "stream"),
        (b'{"stream": true, "stream_options": 1}', "stream_options"),
        (b'{"stream": true, "stream_options": {"a": "%b"}}' % (b"x" * 5000), "larger than 4 KiB"),
        (b'{"messages": %b}' % (b"[" * 1_000_000), "nested too deeply"),
    ],
    ids=range(8),
)
async def test_invalid_body_is_rejected_with_cause(gateway, backends, body, expected_message):
    response = await gateway.http.post(CHAT_PATH, data=body)
    assert response.status == 400
    assert expected_message in (await read_error(response))["message"]
    assert get_request_counts(backends) == [0, 0, 0, 0]


@pytest.mark.parametrize("messages", [None, 1, [], [1], [{"role": 1}], [{"content": {}}] * 5000])
async def test_invalid_messages_are_forwarded_for_replica_to_validate(gateway, messages):
    assert await gateway.get_chat_status(messages=messages) == 200


async def test_oversized_body_is_rejected_with_or_without_content_length(gateway):
    async def iter_chunks():
        for _ in range(33):
            yield bytes(2**20)

    for data in (io.BytesIO(bytes(33 * 2**20)), iter_chunks()):
        response = await gateway.http.post(CHAT_PATH, data=data)
        assert (await read_error(response))["code"] == "request_too_large"


async def test_oversized_headers_are_rejected(gateway):
    reader, writer = await asyncio.open_connection(*gateway.url.removeprefix("http://").split(":"))
    writer.write(b"GET /health HTTP/1.1\r\nX: " + b"x" * 2**16)
    assert (await reader.read()).endswith(b"The headers are larger than 64 KiB.")
    writer.close()


async def test_model_list_and_unknown_routes_are_handled_locally(gateway, backends):
    model_list = await (await gateway.http.get("/v1/models")).json()
    assert [model["id"] for model in model_list["data"]] == ["main"]
    assert await (await gateway.http.get("/v1/models/main")).json() == model_list["data"][0]
    for method, path, status in [("POST", "/v1/load_lora_adapter", 404), ("GET", CHAT_PATH, 405)]:
        response = await gateway.http.request(method, path, json={})
        assert response.status == status
        assert (await read_error(response))["message"].startswith(f"there is no {method} {path}")
    assert get_request_counts(backends) == [0, 0, 0, 0]


async def test_each_conversation_is_routed_to_one_replica(gateway, backends):
    for index in range(24):
        messages = build_user_messages(f"Conversation {index}")
        for _ in range(3):
            assert await gateway.get_chat_status(messages=messages) == 200
            messages += [{"role": "assistant", "content": "Yes?"}, *build_user_messages("Go on")]
    conversations = [
        {body["messages"][0]["content"] for body in replica.bodies} for replica in backends
    ]
    assert sum(map(len, conversations)) == 24
    assert sum(map(bool, conversations)) > 1
