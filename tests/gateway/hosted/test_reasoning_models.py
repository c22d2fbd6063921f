"""Requests are adapted to the parameters and tool history that current models accept."""

import re

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from llm_core.errors import RequestError
from tests.gateway.hosted.claude_tool_loop import CLAUDE, CLAUDE_BLOCKS, encode_claude_blocks
from tests.gateway.hosted.fake_provider import ResponseScript
from tests.support.gateway import parse_events
from tests.support.servers import build_user_messages

SAMPLING = {"temperature": 0.2, "top_p": 0.9, "top_k": 5}
MANUAL_THINKING = {"type": "enabled", "budget_tokens": 8000}
TOOL_RESULTS = [{"role": "tool", "tool_call_id": call_id, "content": "Rain."} for call_id in "ab"]


def select_fields(body, names):
    return {name: body[name] for name in names if name in body}


@pytest.mark.parametrize(
    ("model_name", "fields", "expected_sampling"),
    [
        ("claude-opus-4-7", SAMPLING, {}),
        ("claude-sonnet-5", SAMPLING, {}),
        ("claude-haiku-5-5", {"temperature": 1}, {}),
        ("claude-haiku-4-5-20251001", SAMPLING, {"temperature": 0.2, "top_k": 5}),
        ("claude-sonnet-4-6", {"temperature": 1, "top_p": 0.9}, {"top_p": 0.9}),
        ("claude-sonnet-4-6", SAMPLING | {"thinking": MANUAL_THINKING}, {}),
        ("claude-sonnet-4-20250514", SAMPLING, SAMPLING),
        ("another-vendor", SAMPLING, SAMPLING),
    ],
)
async def test_claude_gets_only_the_sampling_that_its_model_and_api_version_accept(
    create_hosted_model, provider, model_name, fields, expected_sampling
):
    await create_hosted_model("anthropic", model_name=model_name)(**fields)
    assert select_fields(provider.bodies[0], SAMPLING) == expected_sampling
    api_version = provider.requests[0].headers["anthropic-version"]
    assert (api_version == "2023-06-01") == bool(expected_sampling)


async def test_claude_on_vertex_gets_sampling_with_the_earlier_api_version(
    create_hosted_model, provider
):
    await create_hosted_model("anthropic_message_vertex")(temperature=0.2)
    (body,) = provider.bodies
    assert (body["temperature"], body["anthropic_version"]) == (0.2, "vertex-2023-10-16")


@pytest.mark.parametrize(
    ("model_name", "fields", "expected_max_tokens", "expected_effort"),
    [
        ("claude-opus-5-5", {}, 64_000, None),
        ("claude-opus-5-5", {"max_tokens": 256}, 256, "low"),
        ("claude-opus-5-5", {"max_tokens": 256, "reasoning_effort": "high"}, 256, "high"),
        ("claude-opus-5-5", {"reasoning_effort": "minimal"}, 64_000, "low"),
        ("claude-haiku-4-5", {"max_tokens": 256}, 256, None),
        ("claude-3-7-sonnet-20250219", {"thinking": MANUAL_THINKING}, 12_096, None),
    ],
)
async def test_claudes_token_limit_allows_for_thinking(
    create_hosted_model, provider, model_name, fields, expected_max_tokens, expected_effort
):
    await create_hosted_model("anthropic", model_name=model_name)(**fields)
    (body,) = provider.bodies
    assert body["max_tokens"] == expected_max_tokens
    assert body.get("output_config", {}).get("effort") == expected_effort


ADAPTIVE_THINKING = {"type": "adaptive", "display": "summarized"}
PREFILL = [*build_user_messages("Hi"), {"role": "assistant", "content": "{"}]


@pytest.mark.parametrize(
    ("model_name", "fields", "expected_effort", "expected_thinking"),
    [
        ("claude-sonnet-4-6", {}, "low", ADAPTIVE_THINKING),
        ("claude-sonnet-4-6", {"reasoning_effort": "none"}, "low", None),
        ("claude-sonnet-4-6", {"tool_choice": "required"}, "low", None),
        ("claude-sonnet-4-6", {"thinking": MANUAL_THINKING}, "low", MANUAL_THINKING),
        ("claude-opus-4-5@20251101", {}, "low", MANUAL_THINKING | {"budget_tokens": 4096}),
        ("claude-haiku-4-5", {"max_tokens": 3000}, None, MANUAL_THINKING | {"budget_tokens": 1500}),
        ("claude-haiku-4-5", {"max_tokens": 2000}, None, None),
        (
            "claude-haiku-4-5",
            {"thinking_budget_hint": 2000},
            None,
            MANUAL_THINKING | {"budget_tokens": 2000},
        ),
        ("claude-haiku-4-5", {"reasoning_effort": "none"}, None, None),
        ("claude-haiku-4-5", {"messages": PREFILL, "continue_final_message": True}, None, None),
        ("claude-3-5-haiku", {}, None, None),
        ("another-vendor", {}, "low", None),
    ],
)
async def test_reasoning_effort_enables_thinking_in_the_form_that_claude_accepts(
    create_hosted_model, provider, model_name, fields, expected_effort, expected_thinking
):
    chat = create_hosted_model("anthropic", model_name=model_name)
    await chat(**{"reasoning_effort": "low"} | fields)
    (body,) = provider.bodies
    assert body.get("output_config", {}).get("effort") == expected_effort
    assert body.get("thinking") == expected_thinking


async def test_claudes_thinking_tokens_are_reported(create_hosted_model, provider):
    chat = create_hosted_model("anthropic")
    usage = {"output_tokens": 9, "output_tokens_details": {"thinking_tokens": 7}}
    final_event = CLAUDE.encode_typed_event(
        "message_delta", delta={"stop_reason": "end_turn"}, usage=usage
    )
    provider.raw_response = [*CLAUDE.encode_content_events(ResponseScript()), final_event]
    assert (await chat())["usage"]["completion_tokens_details"] == {"reasoning_tokens": 7}


async def request_tool_calls(chat, provider, *, stream=False):
    """Return the assistant message that a client gets for CLAUDE_BLOCKS."""
    provider.raw_response = encode_claude_blocks()
    response = await chat(stream=stream)
    provider.reset("anthropic")
    if not stream:
        return response["choices"][0]["message"]
    state = ChatCompletionStreamState()
    for payload in parse_events(response):
        state.handle_chunk(ChatCompletionChunk.model_validate(payload))
    return state.current_completion_snapshot.choices[0].message.model_dump()


def get_block_types(body):
    return [block["type"] for block in body["messages"][1]["content"]]


@pytest.mark.parametrize("stream", [True, False])
async def test_claude_gets_its_thinking_blocks_back_in_order(create_hosted_model, provider, stream):
    message = await request_tool_calls(create_hosted_model("anthropic"), provider, stream=stream)
    chat_via_other_router = create_hosted_model("anthropic")
    await chat_via_other_router(
        messages=[*build_user_messages("Hi"), message, *TOOL_RESULTS], thinking=MANUAL_THINKING
    )
    (body,) = provider.bodies
    assert body["messages"][1] == {"role": "assistant", "content": CLAUDE_BLOCKS}
    assert body["thinking"] == MANUAL_THINKING


@pytest.mark.parametrize("change", ["dropped_record", "edited_text", "finished_loop"])
async def test_claude_gets_no_unusable_thinking_blocks(create_hosted_model, provider, change):
    chat = create_hosted_model("anthropic")
    message = await request_tool_calls(chat, provider)
    messages = [*build_user_messages("Hi"), message, *TOOL_RESULTS]
    if change == "dropped_record":
        del message["tool_calls"][0]["extra_content"]
    elif change == "edited_text":
        message["content"] = "Wait."
    else:
        messages += [{"role": "assistant", "content": "Rain."}, *build_user_messages("Thanks.")]
    await chat(messages=messages, thinking=MANUAL_THINKING)
    (body,) = provider.bodies
    assert get_block_types(body) == ["text", "tool_use", "tool_use"]
    assert ("thinking" in body) == (change == "finished_loop")


async def test_rejected_thinking_blocks_are_removed_and_retried_once(create_hosted_model, provider):
    chat = create_hosted_model("anthropic")
    messages = [
        *build_user_messages("Edited."),
        await request_tool_calls(chat, provider),
        *TOOL_RESULTS,
    ]
    error = {"message": "messages.1.content.0: Invalid `signature` in `thinking` block."}
    provider.validate = lambda body: "thinking" in get_block_types(body) and error
    assert (await chat(messages=messages))["choices"][0]["finish_reason"] == "stop"
    assert ["thinking" in get_block_types(body) for body in provider.bodies] == [True, False]

    provider.validate = lambda body: error
    with pytest.raises(RequestError, match="Invalid `signature`"):
        await chat(messages=messages)
    assert len(provider.bodies) == 4


def validate_like_a_reasoning_model(body):
    codes = {"temperature": "unsupported_value"}
    for name in ("max_tokens", "temperature", "top_p", "logit_bias"):
        if name in body:
            code = codes.get(name, "unsupported_parameter")
            return {"message": f"Unsupported: '{name}'", "param": name, "code": code}
    if "tools" in body and body.get("reasoning_effort") != "none":
        message = "To use function tools, use /v1/responses or set reasoning_effort to 'none'."
        return {"message": message, "param": "reasoning_effort", "code": None}
    return None


async def test_openai_reasoning_model_under_any_name_accepts_an_ordinary_request(
    create_hosted_model, provider
):
    chat = create_hosted_model("openai", recommended_config={"temperature": 0.7})
    provider.validate = validate_like_a_reasoning_model
    tools = [{"type": "function", "function": {"name": "weather"}}]
    assert (await chat(max_tokens=9, top_p=0.9, tools=tools))["choices"]
    expected_fields = {"max_completion_tokens": 9, "tools": tools, "reasoning_effort": "none"}
    assert (
        provider.bodies[-1]
        == {"model": "theirs", "messages": build_user_messages("Hi")} | expected_fields
    )

    await chat(tools=tools, reasoning_effort="high")
    assert provider.bodies[-1]["reasoning_effort"] == "none"

    with pytest.raises(RequestError) as raised:
        await chat(tools=tools, logit_bias={"1": 5})
    assert (raised.value.status, raised.value.param) == (400, "logit_bias")


@pytest.mark.parametrize("has_param", [True, False])
@pytest.mark.parametrize("name", ["parallel_tool_calls", "reasoning_effort"])
async def test_optional_field_that_the_model_rejects_is_omitted(
    create_hosted_model, provider, name, has_param
):
    chat = create_hosted_model("openai")
    error = {"message": f"Unrecognized argument: {name}", "param": name if has_param else None}
    provider.validate = lambda body: name in body and error
    fields = {"parallel_tool_calls": False, "reasoning_effort": "low"}
    assert (await chat(**fields))["choices"]
    assert fields.keys() - provider.bodies[-1].keys() == {name}


async def test_adaptations_are_bounded(create_hosted_model, provider):
    chat = create_hosted_model("openai")
    provider.validate = lambda body: {"message": "Use 'none'.", "param": "reasoning_effort"}
    with pytest.raises(RequestError, match="Use 'none'"):
        await chat()
    assert len(provider.bodies) == 9


def build_tool_history(**call_fields):
    call = {"id": "toolu_01A", "function": {"name": "weather", "arguments": "{}"}, **call_fields}
    result = {"role": "tool", "tool_call_id": "toolu_01A", "content": "Rain."}
    return [*build_user_messages("Hi"), {"role": "assistant", "tool_calls": [call]}, result]


@pytest.mark.parametrize("api_type", ["gemini", "vertex"])
@pytest.mark.parametrize(
    ("extra_content", "expected_signature"),
    [
        ({"google": {"thought_signature": "EjQK"}}, "EjQK"),
        ({"anthropic": {"content": []}}, "skip_thought_signature_validator"),
        (None, "skip_thought_signature_validator"),
    ],
)
async def test_gemini_gets_a_signature_for_each_tool_step(
    create_hosted_model, provider, api_type, extra_content, expected_signature
):
    await create_hosted_model(api_type)(messages=build_tool_history(extra_content=extra_content))
    (call,) = provider.bodies[0]["messages"][1]["tool_calls"]
    assert call["extra_content"] == {"google": {"thought_signature": expected_signature}}


async def test_mistral_gets_another_models_tool_calls_in_its_own_format(
    create_hosted_model, provider
):
    await create_hosted_model("mistral")(
        messages=build_tool_history(extra_content={"anthropic": {}})
    )
    _, message, result = provider.bodies[0]["messages"]
    (call,) = message["tool_calls"]
    assert call.keys() == {"id", "function"}
    assert re.fullmatch(r"[a-zA-Z0-9]{9}", call["id"])
    assert result["tool_call_id"] == call["id"]
