"""Every provider behind the real gateway, by name and as a fallback."""

import asyncio
import json

import jsonschema
import pytest
import pytest_asyncio

from llm_gateway.hosted.providers import PROVIDERS
from tests.gateway.hosted.claude_tool_loop import CLAUDE_BLOCKS, encode_claude_blocks
from tests.gateway.hosted.fake_provider import (
    API_KEY,
    COMPLETION_TOKENS,
    FORMATS,
    NON_STREAMING_API_TYPES,
    PROMPT_TOKENS,
    STREAMING_API_TYPES,
    USAGE,
    FakeProvider,
)
from tests.support.gateway import GatewayProcess, parse_events, read_error, wait_until
from tests.support.oracles import load_oracle
from tests.support.protocol_clients import (
    MESSAGES_PATH,
    RESPONSES_PATH,
    add_tool_results,
    build_request,
    parse_result,
    summarize_result,
)

pytestmark = pytest.mark.asyncio(loop_scope="module")
for_each_api_type = pytest.mark.parametrize("api_type", FORMATS)
with_and_without_streaming = pytest.mark.parametrize("stream", [True, False])

CLIENT_KEY = "the-clients-own-key"
TEXT = "Grüß dich\n世界"


class HostedGatewayHarness:
    def __init__(self, gateway, provider):
        self.gateway, self.provider = gateway, provider

    async def post_chat(self, api_type, script=None, **fields):
        self.provider.reset(api_type, **script or {})
        if fields.get("stream"):
            fields.setdefault("stream_options", {"include_usage": True})
        return await self.gateway.post_chat(**{"model": api_type, "key": CLIENT_KEY, **fields})


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def harness(tmp_path_factory, closed_port):
    directory = tmp_path_factory.mktemp("hosted")
    async with FakeProvider() as provider:
        (account := directory / "account.json").write_text(provider.create_service_account())
        entries = {api_type: provider.build_entry(api_type) for api_type in FORMATS}
        for api_type in ("vertex", "anthropic_message_vertex"):
            entries[api_type]["api_key_file"] = str(account)
        entries["hidden"] = provider.build_entry("openai", anony_only=True)
        (endpoints_file := directory / "api_endpoints.json").write_text(json.dumps(entries))
        flags = [f"--register-api-endpoint-file={endpoints_file}", f"--api-keys={CLIENT_KEY}"]
        for api_type in FORMATS:
            flags += [f"--backend=down-{api_type}={closed_port}"]
            flags += [f"--fallback=down-{api_type}={api_type}"]
        async with GatewayProcess(*flags) as gateway:
            yield HostedGatewayHarness(gateway, provider)
            assert API_KEY[3:11] not in gateway.log


async def summarize_response(response):
    """Return the text, finish reason and usage of a streaming or non-streaming response."""
    assert response.status == 200, await response.text()
    if response.content_type == "application/json":
        completion = await response.json()
        (choice,) = completion["choices"]
        return choice["message"]["content"], choice["finish_reason"], get_token_counts(completion)
    *chunks, last = parse_events(await response.read())
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    assert choices[0]["delta"]["role"] == "assistant"
    assert not any(choice["finish_reason"] for choice in choices[:-1])
    assert len({chunk["id"] for chunk in (*chunks, last)}) == 1
    text = "".join(choice["delta"].get("content", "") for choice in choices)
    return text, choices[-1]["finish_reason"], get_token_counts(last)


def get_token_counts(completion):
    return {name: completion["usage"][name] for name in USAGE}


async def test_every_registered_api_type_has_fake_format():
    assert FORMATS.keys() == PROVIDERS.keys()


@for_each_api_type
@with_and_without_streaming
async def test_gateway_returns_provider_text_and_counts_usage(harness, api_type, stream):
    async def read_token_counters():
        labels = {"service": api_type, "key": "key-1", "count": "exact"}
        metric_names = ("prompt_tokens_total", "completion_tokens_total")
        return [await harness.gateway.get_metric(name, **labels) for name in metric_names]

    prompt_count, completion_count = await read_token_counters()
    assert await summarize_response(await harness.post_chat(api_type, stream=stream)) == (
        TEXT,
        "stop",
        USAGE,
    )
    assert await read_token_counters() == [
        prompt_count + PROMPT_TOKENS,
        completion_count + COMPLETION_TOKENS,
    ]
    (request,), (body,) = harness.provider.requests, harness.provider.bodies
    assert CLIENT_KEY not in f"{request.raw_headers} {request.url} {body}"
    assert not (api_type in NON_STREAMING_API_TYPES and body.get("stream"))


@for_each_api_type
@with_and_without_streaming
async def test_responses_match_openai_schemas(harness, api_type, stream):
    schemas = load_oracle("openai_schemas")["schemas"]
    body = await (await harness.post_chat(api_type, stream=stream)).read()
    schema = schemas["chat_completion_chunk" if stream else "chat_completion"]
    for payload in parse_events(body) if stream else [json.loads(body)]:
        jsonschema.Draft202012Validator(schema).validate(payload)
        assert payload["model"] == api_type


@for_each_api_type
@with_and_without_streaming
async def test_hosted_model_is_fallback_for_service_without_replicas(harness, api_type, stream):
    response = await harness.post_chat(api_type, model=f"down-{api_type}", stream=stream)
    assert response.headers["x-llmservice-fallback"] == api_type
    assert await summarize_response(response) == (TEXT, "stop", USAGE)


@for_each_api_type
@with_and_without_streaming
async def test_empty_completion_succeeds(harness, api_type, stream):
    response = await harness.post_chat(
        api_type, {"text_chunks": (), "is_truncated": True}, stream=stream
    )
    assert await summarize_response(response) == ("", "length", USAGE)


@for_each_api_type
async def test_provider_rate_limit_is_forwarded_and_not_retried(harness, api_type):
    script = {"status": 429, "message": "slow down", "headers": {"Retry-After": "17"}}
    response = await harness.post_chat(api_type, script, stream=True)
    error = await read_error(response)
    assert (response.status, response.headers["Retry-After"]) == (429, "17")
    assert error["code"] == "provider_rate_limited"
    assert error["message"].endswith("slow down")
    assert len(harness.provider.requests) == 1


@for_each_api_type
@pytest.mark.parametrize(
    ("provider_status", "expected_status", "code"),
    [
        (400, 400, None),
        (401, 502, "provider_misconfigured"),
        (403, 502, "provider_misconfigured"),
        (404, 502, "provider_misconfigured"),
        (500, 502, "provider_failed"),
        (529, 503, "provider_unavailable"),
    ],
)
async def test_provider_error_is_mapped_to_status_with_key_redacted(
    harness, api_type, provider_status, expected_status, code
):
    message = f"no good: {API_KEY} ({API_KEY[:12]}...) {API_KEY[:5]}*****{API_KEY[-4:]}"
    response = await harness.post_chat(api_type, {"status": provider_status, "message": message})
    error = await read_error(response)
    assert response.status == expected_status
    assert code in (None, error["code"])
    assert "WWW-Authenticate" not in response.headers
    redacted_message = "no good: [hidden] [hidden] [hidden]"
    if code == "provider_misconfigured":
        assert "no good" not in error["message"]
        cause = f"its provider returned {provider_status}: {redacted_message}"
        assert f"{api_type} cannot be used: {cause}" in harness.gateway.log
    else:
        assert error["message"].endswith(redacted_message)


@for_each_api_type
async def test_provider_redirect_is_not_followed(harness, api_type):
    headers = {"Location": f"{harness.provider.url}/elsewhere?key={API_KEY}"}
    response = await harness.post_chat(api_type, {"status": 307, "headers": headers})
    assert (response.status, len(harness.provider.requests)) == (502, 1)
    assert API_KEY not in f"{response.headers} {await response.text()}"


@pytest.mark.parametrize("api_type", STREAMING_API_TYPES)
@pytest.mark.parametrize("outcome", ["error", "eof", "hang"])
async def test_mid_stream_failure_ends_stream_with_error_event(harness, api_type, outcome):
    response = await harness.post_chat(
        api_type, {"outcome": outcome, "message": f"oops {API_KEY}"}, stream=True
    )
    body = await response.content.readuntil("世界".encode())
    if outcome == "hang":
        harness.provider.abort_connection()
    body += await response.content.read()
    *chunks, last = parse_events(body)
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == TEXT
    assert last["error"]["code"] == "provider_failed"
    assert API_KEY.encode() not in body


@pytest.mark.parametrize("api_type", STREAMING_API_TYPES)
async def test_error_before_first_delta_returns_502(harness, api_type):
    response = await harness.post_chat(
        api_type, {"text_chunks": (), "outcome": "error"}, stream=True
    )
    assert (response.status, (await read_error(response))["code"]) == (502, "provider_failed")


@for_each_api_type
@with_and_without_streaming
async def test_client_disconnect_aborts_provider_request(harness, api_type, stream):
    async def read_until_cancelled():
        async with await harness.post_chat(
            api_type, {"outcome": "hang"}, stream=stream
        ) as response:
            await response.read()

    harness.provider.reset()
    read_task = asyncio.create_task(read_until_cancelled())
    await wait_until(lambda: harness.provider.in_flight_bodies)
    read_task.cancel()
    await wait_until(lambda: not harness.provider.in_flight_bodies)
    assert len(harness.provider.requests) == 1


@for_each_api_type
async def test_unsupported_field_is_rejected_before_provider_request(harness, api_type):
    response = await harness.post_chat(api_type, web_search_options={"search_context_size": "low"})
    assert (response.status, (await read_error(response))["param"]) == (400, "web_search_options")
    assert not harness.provider.requests


async def test_stream_omits_usage_without_include_usage(harness):
    response = await harness.post_chat("anthropic", stream=True, stream_options=None)
    assert all("usage" not in chunk for chunk in parse_events(await response.read()))


async def test_invalid_gateway_key_causes_no_provider_request(harness):
    assert (await harness.post_chat("openai", key="wrong")).status == 401
    assert not harness.provider.requests


async def test_anony_only_model_is_neither_listed_nor_served(harness):
    headers = {"Authorization": f"Bearer {CLIENT_KEY}"}
    model_list = await (await harness.gateway.http.get("/v1/models", headers=headers)).json()
    names = {model["id"] for model in model_list["data"]}
    assert {name for name in names if not name.startswith("down-")} == FORMATS.keys()
    assert (await harness.post_chat("openai", model="hidden")).status == 404


@for_each_api_type
@with_and_without_streaming
@pytest.mark.parametrize("path", [RESPONSES_PATH, MESSAGES_PATH])
async def test_translated_route_is_served_by_hosted_fallback(harness, path, api_type, stream):
    harness.provider.reset(api_type)
    body = build_request(path, model=f"down-{api_type}", stream=stream)
    response = await harness.gateway.http.post(path, json=body, headers={"x-api-key": CLIENT_KEY})
    result = parse_result(path, await response.read(), is_stream=stream)
    assert summarize_result(result) == (TEXT, PROMPT_TOKENS, COMPLETION_TOKENS)
    assert response.headers["x-llmservice-fallback"] == api_type


AGENT_FIELDS = {
    RESPONSES_PATH: {
        "tools": [{"type": "function", "name": "read"}],
        "parallel_tool_calls": False,
        "reasoning": {"effort": "medium", "summary": "auto"},
    },
    MESSAGES_PATH: {
        "tools": [{"name": "read", "input_schema": {"type": "object"}}],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "thinking": {"type": "enabled", "budget_tokens": 2000},
    },
}


@for_each_api_type
@pytest.mark.parametrize("path", AGENT_FIELDS)
async def test_agent_request_is_served_by_hosted_fallback(harness, path, api_type):
    harness.provider.reset(api_type)
    body = build_request(path, model=f"down-{api_type}", **AGENT_FIELDS[path])
    if api_type == "yandexgpt":  # it has no tools
        del body["tools"]
    response = await harness.gateway.http.post(path, json=body, headers={"x-api-key": CLIENT_KEY})
    assert summarize_result(parse_result(path, await response.read(), is_stream=False))[0] == TEXT
    (provider_body,) = harness.provider.bodies
    assert "thinking_budget_hint" not in provider_body
    if supported_fields := PROVIDERS[api_type].fields:
        assert (
            provider_body.keys() & {"parallel_tool_calls", "reasoning_effort"} <= supported_fields
        )


@with_and_without_streaming
@pytest.mark.parametrize("path", [RESPONSES_PATH, MESSAGES_PATH])
async def test_translated_tool_loop_returns_signed_thinking_to_claude(harness, path, stream):
    async def post(body):
        response = await harness.gateway.http.post(
            path, json=body, headers={"x-api-key": CLIENT_KEY}
        )
        return parse_result(path, await response.read(), is_stream=stream)

    harness.provider.reset("anthropic")
    harness.provider.raw_response = encode_claude_blocks()
    body = build_request(path, model="down-anthropic", stream=stream)
    result = await post(body)
    harness.provider.reset("anthropic")
    assert summarize_result(await post(add_tool_results(body, result, "Rain.")))[0] == TEXT
    _, turn, tool_results = harness.provider.bodies[0]["messages"]
    assert turn == {"role": "assistant", "content": CLAUDE_BLOCKS}
    assert [block["tool_use_id"] for block in tool_results["content"]] == ["a", "b"]
