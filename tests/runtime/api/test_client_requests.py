"""Requests in the forms that Open WebUI, LangChain, LiteLLM and the AI SDK send."""

import pytest

from tests.support.gateway import GatewayProcess
from tests.support.servers import build_user_messages, find_request_records, wait_until

vllm_only = pytest.mark.parametrize("engine", ["vllm"], scope="module")


def render_prompt(runtime, *messages):
    response = runtime.post("/tokenize", {"messages": [*build_user_messages("Hi"), *messages]})
    assert response.ok, response.text
    return response.json()["prompt"]


@vllm_only
@pytest.mark.parametrize("max_tokens", [32_000, 10**30, 1e9, -1, -2, 0, "inf", None])
def test_max_tokens_without_limit_is_accepted(runtime, max_tokens):
    response = runtime.post_chat("Count: 1, 2,", max_tokens=max_tokens, stop=[" ", ","])
    assert response.json()["choices"][0]["finish_reason"] == "stop", response.text


def test_max_tokens_is_clamped_to_remaining_context(tiny_runtime):
    for max_tokens in (32_000, -1):
        body = {"prompt": [5] * 2028, "max_tokens": max_tokens, "ignore_eos": True}
        response = tiny_runtime.post("/v1/completions", body).json()
        assert response["usage"]["completion_tokens"] == 20


@vllm_only
@pytest.mark.parametrize(
    "message",
    [
        {"content": ["Yes"]},
        {"content": [{"type": "output_text", "text": "Yes", "annotations": []}]},
        {"content": [{"type": "thinking", "thinking": "Hm", "signature": "s"}, "Yes"]},
        {"content": [{"type": "reasoning", "summary": []}, {"type": "input_text", "text": "Yes"}]},
        {"content": [{"type": "redacted_thinking", "data": "AAAA"}, "Yes"]},
        {"content": None, "refusal": "Yes", "audio": None},
        {"content": "Yes", "tool_calls": None, "function_call": None, "thinking_blocks": []},
    ],
)
def test_stored_assistant_message_renders_as_its_text(runtime, message):
    expected = render_prompt(runtime, {"role": "assistant", "content": "Yes"})
    assert render_prompt(runtime, {"role": "assistant", **message}) == expected


@vllm_only
def test_stored_tool_calls_render_alike(runtime):
    function = {"name": "add", "arguments": '{"a": 1}'}
    parsed_function = function | {"arguments": {"a": 1}}
    prompts = {
        render_prompt(runtime, {"role": "assistant", **call}, {"content": "Two", **result})
        for call, result in [
            ({"tool_calls": [{"id": "1", "function": function}]}, {"role": "tool"}),
            ({"tool_calls": [{"function": parsed_function}], "content": []}, {"role": "tool"}),
            ({"function_call": function, "content": None}, {"role": "function", "name": "add"}),
        ]
    }
    (prompt,) = prompts
    assert '{"name": "add", "arguments": {"a": 1}}' in prompt
    assert "Two" in prompt
    assert render_prompt(runtime, {"role": "tool", "content": None})


def test_request_log_has_usage_and_timings_but_no_text(runtime):
    body = {"messages": build_user_messages("A confidential prompt"), "max_tokens": 3, "n": 2}
    response = runtime.post("/v1/chat/completions", body, headers={"X-Request-Id": "logged"})
    assert response.headers["X-Request-Id"] == "logged"
    (record,) = wait_until(lambda: find_request_records(runtime.log, "logged"))
    usage = response.json()["usage"]
    assert (record["status"], record["model"]) == (200, response.json()["model"])
    assert record["prompt_tokens"] == usage["prompt_tokens"]
    assert record["completion_tokens"] == usage["completion_tokens"]
    assert 0 <= record["queue_ms"] < record["first_token_ms"] <= record["duration_ms"]
    assert "confidential" not in runtime.log


@vllm_only
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 16}),
        ("/v1/messages", {"messages": build_user_messages("Hi"), "max_tokens": 3}),
    ],
)
async def test_translated_routes_are_logged_at_each_hop(runtime, path, body):
    async with GatewayProcess(f"--backend=main={runtime.url}") as gateway:
        response = await gateway.http.post(path, json={"model": "main", **body})
        usage, request_id = (await response.json())["usage"], response.headers["X-Request-Id"]
        for server in (gateway, runtime):
            (record,) = wait_until(lambda hop=server: find_request_records(hop.log, request_id))
            assert (record["status"], record["completion_tokens"]) == (200, usage["output_tokens"])
