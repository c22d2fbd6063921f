"""Responses and Messages through a real gateway, whose backends speak only chat completions."""

import asyncio

import aiohttp
import pytest
import pytest_asyncio

from benchmarks.servers import find_free_port
from llm_core.contracts import prefix_query
from llm_core.openai import protocol
from tests.support.gateway import (
    CHAT_PATH,
    DONE_EVENT,
    begin_stream,
    encode_event,
    encode_text_event,
    respond_as_provider,
    respond_with_error,
    run_gateway_with_backends,
    wait_until,
)
from tests.support.protocol_clients import (
    COUNT_TOKENS_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_request,
    parse_error,
    parse_result,
    parse_stream_error,
    summarize_result,
)

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.parametrize("path", [RESPONSES_PATH, MESSAGES_PATH]),
]


class Harness:
    def __init__(self, gateway, backend, public_port):
        self.gateway, self.backend, self.public_port = gateway, backend, public_port

    async def post(self, path, handler=respond_as_provider, key="first", **fields):
        self.backend.reset()
        self.backend.handler = handler
        body = build_request(path, **fields)
        return await self.gateway.http.post(path, json=body, headers={"x-api-key": key})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def harness():
    flags = ["--api-keys=first", f"--public-port={(public_port := find_free_port())}"]
    async with run_gateway_with_backends(1, *flags) as (gateway, backend):
        yield Harness(gateway, backend, public_port)


def respond_with_events(*events):
    async def respond(request, body):
        return await begin_stream(request, *events)

    return respond


@pytest.mark.parametrize("stream", [True, False])
async def test_backend_receives_chat_and_usage_is_counted_by_key(harness, path, stream):
    labels = {"key": "key-1", "count": "exact"}
    token_count = await harness.gateway.get_metric("completion_tokens_total", **labels)

    async def respond_on_chat_route(request, body):
        assert request.path == CHAT_PATH
        return await respond_as_provider(request, body)

    response = await harness.post(path, respond_on_chat_route, stream=stream)
    result = parse_result(path, await response.read(), is_stream=stream)
    assert summarize_result(result) == ("abc", 7, 3)
    assert harness.backend.bodies[0]["messages"] == [{"role": "user", "content": "Hi"}]
    assert not {"authorization", "x-api-key"} & {*map(str.lower, harness.backend.headers[0])}
    await harness.gateway.wait_for_metric("completion_tokens_total", token_count + 3, **labels)


async def test_route_is_served_under_ingress_prefix(harness, path):
    harness.backend.handler = respond_as_provider
    url, body = f"http://127.0.0.1:{harness.public_port}/team/qwen{path}", build_request(path)
    async with aiohttp.request("POST", url, json=body, headers={"x-api-key": "first"}) as response:
        result = parse_result(path, await response.read(), is_stream=False)
    assert summarize_result(result)[0] == "abc"
    async with aiohttp.request("POST", url, json=body) as response:
        assert parse_error(path, await response.read())[0] == "authentication_error"


async def test_prefix_hashes_equal_those_of_same_chat(harness, path):
    text = "A long shared prefix. " * 200
    await (await harness.post(path, text=text)).read()
    assert await harness.gateway.get_chat_status(text, key="first") == 200
    translated, chat = (headers[prefix_query.HEADER] for headers in harness.backend.headers)
    assert translated == chat != ""


@pytest.mark.parametrize(
    ("options", "status", "openai_type", "anthropic_type"),
    [
        ({"key": "wrong"}, 401, "authentication_error", "authentication_error"),
        ({"handler": respond_with_error(404)}, 404, "invalid_request_error", "not_found_error"),
        ({"temperature": "hot"}, 400, "invalid_request_error", "invalid_request_error"),
        ({"handler": respond_with_error(429)}, 429, "rate_limit_error", "rate_limit_error"),
        ({"handler": respond_with_error(503)}, 503, "server_error", "overloaded_error"),
        ({"handler": respond_with_events(DONE_EVENT)}, 503, "server_error", "overloaded_error"),
    ],
    ids=["key", "404", "field", "429", "503", "malformed"],
)
async def test_error_has_protocols_shape(
    harness, path, options, status, openai_type, anthropic_type
):
    response = await harness.post(path, **options)
    assert response.status == status
    assert ("Retry-After" in response.headers) == (status in (429, 503))
    error_type, _ = parse_error(path, await response.read())
    assert error_type == (openai_type if path == RESPONSES_PATH else anthropic_type)


@pytest.mark.parametrize(
    ("last_events", "expected"),
    [
        ([], "ended its stream"),
        ([encode_event({"error": {"message": "engine died"}}), DONE_EVENT], "engine died"),
        ([b"data: {]\n\n", DONE_EVENT], "malformed"),
        ([encode_text_event("x" * 2**20)] * 33, "larger than 32 MiB"),
    ],
    ids=["disconnect", "error event", "malformed", "too large"],
)
async def test_stream_ends_with_protocols_error(harness, path, last_events, expected):
    has_first_event = asyncio.Event()

    async def respond(request, body):
        response = await begin_stream(request, encode_text_event("a"))
        await has_first_event.wait()
        for event in last_events:
            await response.write(event)
        return response

    response = await harness.post(path, respond, stream=True)
    first_events = await response.content.readuntil(b'"a"')
    has_first_event.set()
    assert expected in parse_stream_error(path, first_events + await response.content.read())


async def test_runtime_chunks_in_one_read_keep_every_field(harness, path):
    def encode_chunk(finish_reason=None, **delta):
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return protocol.encode_event({"model": "served", "choices": [choice]})

    chunks = [encode_chunk(content=text) for text in ("a", '"},\n\n', "")]
    chunks += [encode_chunk(content="b", reasoning="Hm."), encode_chunk("length", content="c")]
    handler = respond_with_events(b"".join((*chunks, DONE_EVENT)))
    stream = await (await harness.post(path, handler, stream=True)).read()
    result = parse_result(path, stream, is_stream=True)
    assert (result.model, summarize_result(result)[0]) == ("served", 'a"},\n\nbc')
    assert "Hm." in result.to_json()
    assert getattr(result, "status", None) == "incomplete" or result.stop_reason == "max_tokens"


async def test_events_split_at_any_byte_are_translated(harness, path):
    stream = b": comment\n\n" + encode_text_event("a\n\nb").replace(b"\n", b"\r\n") + DONE_EVENT
    handler = respond_with_events(*(bytes([byte]) for byte in stream))
    response = await harness.post(path, handler, stream=True)
    assert (
        summarize_result(parse_result(path, await response.read(), is_stream=True))[0] == "a\n\nb"
    )


async def test_request_waits_for_first_replica_and_counts_toward_limit(path):
    flags = ["--requests-per-minute=1"]
    async with run_gateway_with_backends(1, *flags) as (gateway, backend):
        backend.probe_status, backend.handler = 503, respond_as_provider
        await gateway.wait_for_metric("replicas_ready", 0)
        pending = asyncio.ensure_future(gateway.http.post(path, json=build_request(path)))
        await gateway.wait_for_metric("demand", 1)

        limited = await gateway.http.post(COUNT_TOKENS_PATH, json=build_request(MESSAGES_PATH))
        assert parse_error(MESSAGES_PATH, await limited.read())[0] == "rate_limit_error"
        backend.probe_status = 200
        await wait_until(pending.done)
        result = parse_result(path, await pending.result().read(), is_stream=False)
        assert summarize_result(result)[0] == "abc"
