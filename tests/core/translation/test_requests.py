"""The chat requests that Responses and Messages requests become."""

import json

import pytest

from llm_core.errors import RequestError
from llm_core.translation.routes import TRANSLATED_ROUTES
from llm_core.translation.signed_reasoning import encode_signed_reasoning
from tests.support.protocol_clients import (
    COUNT_TOKENS_PATH,
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_request,
    validate_request,
)

IMAGE_URL = "data:image/png;base64,AAAA"
IMAGE_PART = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
ANTHROPIC_IMAGE = {
    "type": "image",
    "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
FUNCTION = {"type": "function", "name": "look", "parameters": SCHEMA, "strict": False}
CHAT_TOOL = {"type": "function", "function": {"name": "look", "parameters": SCHEMA}}
CACHE_HINT = {"cache_control": {"type": "ephemeral"}}
EXPECTED_TOOL_LOOP = [
    {"role": "system", "content": "Be brief.\nBe kind."},
    {"role": "user", "content": [{"type": "text", "text": "Where?"}, IMAGE_PART]},
    {
        "role": "assistant",
        "content": "Looking.",
        "reasoning_content": "Hm.",
        "tool_calls": [
            {"id": call_id, "type": "function", "function": {"name": "look", "arguments": "{}"}}
            for call_id in "ab"
        ],
    },
    {"role": "tool", "content": "", "tool_call_id": "a"},
    {"role": "tool", "content": "Error:\nblurry", "tool_call_id": "b"},
    {"role": "user", "content": [IMAGE_PART, {"type": "text", "text": "Well?"}]},
]


def translate(path, **fields):
    data = json.dumps(build_request(path, **fields), indent=1).encode()
    return json.loads(TRANSLATED_ROUTES[path].translate_request(data)[0])


def build_text(text, **fields):
    return {"type": "text", "text": text, **fields}


def test_responses_tool_loop_becomes_chat_messages():
    image = {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"}
    items = [
        {"role": "developer", "content": "Be kind."},
        {"role": "user", "content": [{"type": "input_text", "text": "Where?"}, image]},
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"role": "assistant", "content": "Looking."},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call", "call_id": "b", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": [image]},
        {"type": "function_call_output", "call_id": "b", "output": "Error:\nblurry"},
        {"role": "user", "content": "Well?"},
    ]
    fields = {"input": items, "instructions": "Be brief.", "tools": [FUNCTION]}
    fields |= {"store": True, "prompt_cache_key": "k", "include": ["reasoning.encrypted_content"]}
    validate_request(RESPONSES_PATH, build_request(RESPONSES_PATH, **fields))
    expected = {"model": "main", "max_tokens": 50, "tools": [CHAT_TOOL]}
    assert translate(RESPONSES_PATH, **fields) == expected | {"messages": EXPECTED_TOOL_LOOP}


def test_messages_tool_loop_becomes_chat_messages():
    assistant_blocks = [
        {"type": "thinking", "thinking": "Hm.", "signature": "s"},
        {"type": "redacted_thinking", "data": "opaque"},
        build_text("Looking."),
        *({"type": "tool_use", "id": call_id, "name": "look", "input": {}} for call_id in "ab"),
    ]
    results = [
        {"type": "tool_result", "tool_use_id": "a", "content": [ANTHROPIC_IMAGE]},
        build_text("Well?", **CACHE_HINT),
        {"type": "tool_result", "tool_use_id": "b", "content": "blurry", "is_error": True},
    ]
    fields = {
        "system": [
            build_text("x-anthropic-billing-header: cc_version=2; cch=1f;"),
            build_text("Be brief."),
            build_text("Be kind.", **CACHE_HINT),
        ],
        "messages": [
            {"role": "user", "content": [build_text("Where?"), ANTHROPIC_IMAGE]},
            {"role": "assistant", "content": assistant_blocks},
            {"role": "user", "content": results},
        ],
        "tools": [{"name": "look", "input_schema": SCHEMA, "defer_loading": True, **CACHE_HINT}],
        "thinking": {"type": "adaptive"},
        "metadata": {"user_id": "u"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
    }
    validate_request(MESSAGES_PATH, build_request(MESSAGES_PATH, **fields))
    expected = {"model": "main", "max_tokens": 50, "tools": [CHAT_TOOL]}
    assert translate(MESSAGES_PATH, **fields) == expected | {"messages": EXPECTED_TOOL_LOOP}


def test_text_documents_and_search_results_become_text():
    blocks = [
        {"type": "document", "title": "T", "source": {"type": "text", "data": "body"}},
        {"type": "search_result", "title": "S", "source": "url", "content": [build_text("hit")]},
    ]
    assert translate(MESSAGES_PATH, text=blocks)["messages"][0]["content"] == "T\nbody\nS\nurl\nhit"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"reasoning_effort": "low"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 32000}}, {"reasoning_effort": "high"}),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, {"thinking_budget_hint": 2000}),
        ({"output_config": {"effort": "medium"}}, {"reasoning_effort": "medium"}),
        ({"top_k": 5, "top_p": 0.5, "seed": 1}, {"top_k": 5, "top_p": 0.5, "seed": 1}),
        ({"cache_salt": "s"}, {"cache_salt": "s"}),
        (
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ),
        (
            {"tool_choice": {"type": "tool", "name": "look"}},
            {"tool_choice": {"type": "function", "function": {"name": "look"}}},
        ),
    ],
    ids=str,
)
def test_messages_field_reaches_chat_request(fields, expected):
    chat = translate(MESSAGES_PATH, tools=[{"name": "look", "input_schema": SCHEMA}], **fields)
    assert expected.items() <= chat.items()


def test_token_count_omits_tools_that_prompt_omits():
    tools = [{"name": "look", "input_schema": SCHEMA}]
    assert translate(COUNT_TOKENS_PATH, tools=tools)["tools"] == [CHAT_TOOL]
    assert "tools" not in translate(COUNT_TOKENS_PATH, tools=tools, tool_choice={"type": "none"})


def test_responses_tools_become_functions():
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "x"'}
    tools = [
        FUNCTION,
        {"type": "web_search"},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "namespace", "name": "maps", "description": "Maps.", "tools": [FUNCTION]},
    ]
    loaded = {"type": "tool_search_output", "call_id": "s", "tools": [FUNCTION | {"name": "found"}]}
    chat = translate(RESPONSES_PATH, text=[loaded], tools=tools)
    functions = {tool["function"]["name"]: tool["function"] for tool in chat["tools"]}
    assert [*functions] == ["look", "patch", "maps__look", "found"]
    assert functions["patch"]["description"].endswith('start: "x"')
    assert functions["maps__look"]["description"] == "Maps."

    allowed = [{"type": "function", "name": "look"}]
    choice = {"type": "allowed_tools", "mode": "required", "tools": allowed}
    chat = translate(RESPONSES_PATH, tools=tools, tool_choice=choice)
    assert (chat["tools"], chat["tool_choice"]) == ([CHAT_TOOL], "required")


PDF = {"type": "document", "source": {"type": "base64", "media_type": "a/pdf", "data": ""}}
COLLIDING_TOOLS = [FUNCTION, {"type": "custom", "name": "look"}]


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        (RESPONSES_PATH, {"conversation": "c"}, "conversation"),
        (RESPONSES_PATH, {"background": True}, "background"),
        (RESPONSES_PATH, {"top_logprobs": 2}, "top_logprobs"),
        (RESPONSES_PATH, {"include": ["message.output_text.logprobs"]}, "include"),
        (RESPONSES_PATH, {"n": 2}, "n"),
        (RESPONSES_PATH, {"input": []}, "input"),
        (RESPONSES_PATH, {"input": [{"type": "item_reference", "id": "i"}]}, "input[0]"),
        (
            RESPONSES_PATH,
            {"input": [{"role": "user", "content": [{"type": "input_file"}]}]},
            "input[0].content[0].type",
        ),
        (RESPONSES_PATH, {"tools": [{"type": "web_search"}]}, "tools[0]"),
        (RESPONSES_PATH, {"tools": [FUNCTION, {"type": "mcp"}]}, "tools[1]"),
        (RESPONSES_PATH, {"tools": COLLIDING_TOOLS}, "tools[1]"),
        (RESPONSES_PATH, {"tool_choice": {"type": "function", "name": "x"}}, "tool_choice"),
        (RESPONSES_PATH, {"tool_choice": "required"}, "tools"),
        (MESSAGES_PATH, {"mcp_servers": [{}]}, "mcp_servers"),
        (MESSAGES_PATH, {"tools": [{"type": "web_search_20250305", "name": "w"}]}, "tools[0]"),
        (MESSAGES_PATH, {"context_management": {"edits": [{"type": "c"}]}}, "context_management"),
        (MESSAGES_PATH, {"text": [PDF]}, "messages[0]"),
        (MESSAGES_PATH, {"text": [{"type": "thinking", "thinking": "t"}]}, "messages[0]"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_unsupported_input_is_rejected_by_name(path, fields, param):
    with pytest.raises(RequestError) as caught:
        translate(path, **fields)
    assert (caught.value.status, caught.value.param) == (400, param)
    assert param in str(caught.value)


@pytest.mark.parametrize("path", TRANSLATED_ROUTES)
@pytest.mark.parametrize(
    ("value", "status"),
    [(b"[" * 150_000 + b"]" * 150_000, 400), (b"[" + b"0," * 200_000 + b"0]", 413)],
    ids=["depth", "count"],
)
def test_oversized_structure_is_rejected(path, value, status):
    data = b'{"input":"a","messages":[],"tools":[{"name":"a","x":%b}]}' % value
    with pytest.raises(RequestError) as caught:
        TRANSLATED_ROUTES[path].translate_request(data)
    assert caught.value.status == status


def test_messages_request_that_warms_the_cache_is_not_unlimited():
    assert translate(MESSAGES_PATH, max_tokens=0)["max_tokens"] == 1


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (encode_signed_reasoning("a", {"google": "x"}), {"google": "x"}),
        (encode_signed_reasoning("removed", {"google": "x"}), None),
        (encode_signed_reasoning("a", {"google": "x"})[:-4], None),
        ("llmservice:é", None),
        ("llmservice:/w==", None),
        ("EmwKAhgB", None),
    ],
)
def test_only_intact_signed_reasoning_is_restored(data, expected):
    call = {"type": "tool_use", "id": "a", "name": "look", "input": {}}
    turn = {"role": "assistant", "content": [call, {"type": "redacted_thinking", "data": data}]}
    (message,) = translate(MESSAGES_PATH, messages=[turn])["messages"]
    assert message["tool_calls"][0].get("extra_content") == expected
