"""Translation of providers' real response formats, checked with the OpenAI SDK's parser."""

import json

import pytest
from aiohttp import web
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from llm_core.errors import RequestError
from llm_gateway.hosted import call, response_encoder
from tests.gateway.hosted.fake_provider import FORMATS, USAGE, ResponseScript
from tests.support.gateway import DONE_EVENT, encode_event, parse_events

encode_chunk = FORMATS["openai"].encode_chunk
CLAUDE = FORMATS["anthropic"]


@pytest.fixture(params=[True, False], ids=["streaming", "non_streaming"])
def parse_completion(request, create_hosted_model, provider):
    """Return a function that maps a provider's events to the completion that a client parses."""

    async def parse_completion(api_type, events, **fields):
        chat = create_hosted_model(api_type)
        provider.raw_response = events
        if not request.param:
            return ChatCompletion.model_validate(await chat(**fields))
        state = ChatCompletionStreamState()
        for payload in parse_events(await chat(stream=True, **fields)):
            state.handle_chunk(ChatCompletionChunk.model_validate(payload))
        return state.current_completion_snapshot

    return parse_completion


def encode_tool_call(name=None, arguments="", **extra_fields):
    return encode_chunk(
        {"tool_calls": [{"function": {"name": name, "arguments": arguments}, **extra_fields}]}
    )


def build_arguments_delta(text):
    return {"type": "input_json_delta", "partial_json": text}


TOOL_CALLS = {
    "openai": [
        encode_tool_call("weather", index=0, id="a"),
        encode_tool_call("time", "{}", index=1, id="b"),
        encode_tool_call(None, '{"in":', index=0),
        encode_tool_call("", '"Oslo"}', index=0, id=""),
        encode_chunk({}, "tool_calls"),
    ],
    "gemini": [
        encode_tool_call("weather", '{"in":"Oslo"}', id=""),
        encode_tool_call("time", "{}", id=""),
        encode_chunk({}, "stop"),
    ],
    "mistral": [
        encode_tool_call("weather", {"in": "Oslo"}, index=0, id="a"),
        encode_tool_call("time", {}, index=0, id="b"),
        encode_chunk({}, "tool_calls"),
    ],
    "anthropic": [
        *CLAUDE.encode_content_events(ResponseScript(text_chunks=["One moment."])),
        *CLAUDE.encode_block(
            1,
            {"type": "tool_use", "id": "a", "name": "weather", "input": {}},
            *map(build_arguments_delta, ["", '{"in":', '"Oslo"}']),
        ),
        *CLAUDE.encode_block(
            2, {"type": "tool_use", "id": "b", "name": "time"}, build_arguments_delta("")
        ),
        *CLAUDE.encode_final_events(ResponseScript(), {}, "tool_use"),
    ],
}


@pytest.mark.parametrize("api_type", TOOL_CALLS)
async def test_parallel_tool_calls_are_not_merged(parse_completion, api_type):
    (choice,) = (await parse_completion(api_type, TOOL_CALLS[api_type])).choices
    tool_calls = choice.message.tool_calls
    actual = [(item.function.name, json.loads(item.function.arguments)) for item in tool_calls]
    assert actual == [("weather", {"in": "Oslo"}), ("time", {})]
    assert len({item.id for item in tool_calls if item.id}) == 2
    assert choice.finish_reason == "tool_calls"


@pytest.mark.parametrize("api_type", TOOL_CALLS)
async def test_parallel_tool_calls_false_returns_only_first_call(parse_completion, api_type):
    completion = await parse_completion(api_type, TOOL_CALLS[api_type], parallel_tool_calls=False)
    (choice,) = completion.choices
    (tool_call,) = choice.message.tool_calls
    assert tool_call.function.name == "weather"
    assert json.loads(tool_call.function.arguments) == {"in": "Oslo"}
    assert choice.finish_reason == "tool_calls"


async def test_gemini_thought_signature_reaches_client(parse_completion):
    signature = {"google": {"thought_signature": "EjQK"}}
    events = [
        encode_tool_call("time", "{}", id="a"),
        encode_tool_call(extra_content=signature),
        DONE_EVENT,
    ]
    (tool_call,) = (await parse_completion("gemini", events)).choices[0].message.tool_calls
    assert tool_call.extra_content == signature


@pytest.mark.parametrize(
    ("api_type", "events"),
    [
        (
            "nvidia",
            [
                encode_chunk({"reasoning_content": "Hm."}),
                encode_chunk({"content": "Yes."}),
                DONE_EVENT,
            ],
        ),
        (
            "mistral",
            [
                encode_chunk({"content": [{"type": "thinking", "thinking": [{"text": "Hm."}]}]}),
                encode_chunk({"content": [{"type": "text", "text": "Yes."}]}, "stop"),
            ],
        ),
        (
            "anthropic",
            [
                *CLAUDE.encode_content_events(ResponseScript(text_chunks=[])),
                *CLAUDE.encode_block(
                    0, {"type": "thinking"}, {"type": "thinking_delta", "thinking": "Hm."}
                ),
                *CLAUDE.encode_block(1, {"type": "text"}, {"type": "text_delta", "text": "Yes."}),
                *CLAUDE.encode_final_events(ResponseScript(), {}),
            ],
        ),
    ],
)
async def test_reasoning_is_separated_from_content(parse_completion, api_type, events):
    message = (await parse_completion(api_type, events)).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes.")


async def test_choices_log_probabilities_and_cached_tokens_are_kept(parse_completion):
    def encode_token(index, token, reason=None):
        logprobs = {"content": [{"token": token, "logprob": -0.5, "top_logprobs": []}]}
        choice = {"index": index, "delta": {"content": token}, "logprobs": logprobs}
        return encode_event({"choices": [choice | {"finish_reason": reason}]})

    usage = encode_event({"usage": USAGE | {"prompt_tokens_details": {"cached_tokens": 8}}})
    events = [
        encode_token(0, "a"),
        encode_token(1, "x", "length"),
        encode_token(0, "b", "stop"),
        usage,
    ]
    completion = await parse_completion("openai", events)
    actual = [(choice.message.content, choice.finish_reason) for choice in completion.choices]
    assert actual == [("ab", "stop"), ("x", "length")]
    assert [entry.token for entry in completion.choices[0].logprobs.content] == ["a", "b"]
    assert completion.usage.prompt_tokens_details.cached_tokens == 8


@pytest.mark.parametrize(
    ("api_type", "events"),
    [
        (
            "gemini",
            [
                encode_chunk({"content": "So"}),
                encode_chunk(None, "content_filter: PROHIBITED_CONTENT"),
            ],
        ),
        (
            "anthropic",
            CLAUDE.encode_content_events(ResponseScript(["So"]))
            + CLAUDE.encode_final_events(ResponseScript(), {}, "refusal"),
        ),
        (
            "yandexgpt",
            [
                FORMATS["yandexgpt"].encode_line("So", "PARTIAL"),
                FORMATS["yandexgpt"].encode_line("Let us change the subject.", "CONTENT_FILTER"),
            ],
        ),
    ],
)
async def test_filtered_response_has_content_filter_finish_reason(
    parse_completion, api_type, events
):
    (choice,) = (await parse_completion(api_type, events)).choices
    assert (choice.message.content, choice.finish_reason) == ("So", "content_filter")


async def test_sse_parser_accepts_comments_crlf_and_multiline_data(parse_completion):
    stream = ': keep-alive\r\n\r\nevent: message\r\nid: 1\r\ndata:{"choices":\r\n'
    stream += 'data: [{"delta": {"content": "世\u2028界"}}]}\r\n\r\ndata:\n\ndata: [DONE]'
    completion = await parse_completion("openai", [bytes([byte]) for byte in stream.encode()])
    assert (completion.choices[0].message.content, completion.usage) == ("世\u2028界", None)


@pytest.mark.parametrize("api_type", ["openai", "anthropic", "yandexgpt"])
@pytest.mark.parametrize(
    "provider_body",
    [
        b"",
        b"{}",
        b"<html>Sign in</html>",
        b"event: message_start\ndata: {broken\n\n",
        b'event: message_start\ndata: {"type": "message_start", "choices": 7}\n\n',
        b'event: message_start\ndata: {"choices": [{"delta": {"content": "\xff"}}]}\n\n',
    ],
)
@pytest.mark.parametrize("content_type", ["application/json", "text/event-stream"])
async def test_malformed_provider_response_returns_502(
    create_hosted_model, provider, api_type, provider_body, content_type
):
    chat = create_hosted_model(api_type)
    provider.raw_response = web.Response(body=provider_body, content_type=content_type)
    with pytest.raises(RequestError) as raised:
        await chat()
    assert (raised.value.status, raised.value.code) == (502, "provider_failed")


@pytest.mark.parametrize(
    ("api_type", "status", "body", "expected_status", "code"),
    [
        (
            "gemini",
            400,
            [{"error": {"message": "API key not valid."}}],
            502,
            "provider_misconfigured",
        ),
        ("openai", 429, {"error": {"code": "insufficient_quota"}}, 502, "provider_misconfigured"),
        (
            "openai",
            400,
            {"error": {"code": "context_length_exceeded"}},
            400,
            "context_length_exceeded",
        ),
        ("mistral", 422, {"detail": [{"loc": ["body", "top_p"], "msg": "too high"}]}, 400, None),
        ("openai", 200, {"error": {"code": 429, "message": "wait"}}, 429, "provider_rate_limited"),
    ],
)
async def test_provider_error_body_determines_status_and_code(
    create_hosted_model, provider, api_type, status, body, expected_status, code
):
    chat = create_hosted_model(api_type)
    provider.raw_response = web.json_response(body, status=status)
    with pytest.raises(RequestError) as raised:
        await chat()
    assert (raised.value.status, raised.value.code) == (expected_status, code)


async def test_claude_overloaded_event_returns_503(parse_completion):
    overloaded = CLAUDE.encode_typed_event(
        "error", error={"type": "overloaded_error", "message": "Overloaded"}
    )
    with pytest.raises(RequestError, match="is unavailable: Overloaded") as raised:
        await parse_completion("anthropic", [overloaded])
    assert raised.value.status == 503


@pytest.mark.parametrize("api_type", ["openai", "anthropic"])
async def test_unreachable_provider_returns_502(create_hosted_model, closed_port, api_type):
    with pytest.raises(RequestError, match="cannot be reached") as raised:
        await create_hosted_model(api_type, api_base=f"http://{closed_port}")()
    assert raised.value.status == 502


@pytest.mark.parametrize(
    "provider_body",
    [
        [b"data: " + b"x" * 5000],
        [b"data: x\n"] * 2000,
        [encode_chunk({"content": "x" * 500})] * 10,
        b" " * 5000,
    ],
    ids=["line", "event", "events", "object"],
)
async def test_buffered_response_over_size_limit_is_rejected(
    create_hosted_model, provider, monkeypatch, provider_body
):
    for module in (call, response_encoder):
        monkeypatch.setattr(module, "MAX_RESPONSE_BYTES", 4096)
    chat = create_hosted_model("openai")
    provider.raw_response = (
        provider_body if isinstance(provider_body, list) else web.Response(body=provider_body)
    )
    with pytest.raises(RequestError, match="response or event exceeds the limit"):
        await chat()
