"""Each invalid request gets a specific error, and does not affect the server."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.servers import build_user_messages, wait_until

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
TOOL = {"type": "function", "function": {"name": "f"}}
EXPENSIVE_SCHEMA = {"type": "object", "minProperties": 500, "maxProperties": 900}
EXPENSIVE_SCHEMA["properties"] = {f"p{n}": {"type": "integer"} for n in range(1000)}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def build_schema_fields(value):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": value}}}


def build_nested_schema(depth):
    return {"type": "array", "items": build_nested_schema(depth - 1)} if depth else {}


@pytest.fixture(autouse=True)
def _assert_server_healthy(runtime):
    yield
    assert runtime.get_chat_content(max_tokens=1)
    runtime.wait_until_idle()


def parse_error(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert isinstance(error["code"], str | None)
    return error


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": []}, "messages"),
        ({"messages": "hello"}, "messages"),
        ({"messages": [{"role": "wizard", "content": "hi"}]}, "messages[0].role"),
        ({"messages": [{"content": "hi"}]}, "messages[0].role"),
        (
            {"messages": build_user_messages([{"type": "input_audio"}])},
            "messages[0].content[0].type",
        ),
        ({"messages": build_user_messages([IMAGE])}, "messages"),
        ({"temperature": 2.1}, "temperature"),
        ({"temperature": "nan"}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"top_k": 10**30}, "top_k"),
        ({"seed": 2**63}, "seed"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"max_tokens": "nan"}, "max_tokens"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens"),
        ({"allowed_token_ids": [2], "min_tokens": 1}, "allowed_token_ids"),
        ({"allowed_token_ids": [5], "guided_regex": "a"}, "allowed_token_ids"),
        ({"bad_words": ["1" * 200 + word for word in "abc"]}, "bad_words"),
        ({"n": 10**9}, "n"),
        ({"presence_penalty": -3}, "presence_penalty"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": ""}, "stop"),
        ({"stop": ["a", ""]}, "stop[1]"),
        ({"stop": ["a"] * 65}, "stop"),
        ({"logit_bias": {"49152": 1}}, "logit_bias"),
        ({"logit_bias": {"-1": 1}}, "logit_bias"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "top_logprobs"),
        ({"tools": [TOOL]}, "tools"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"min_p": 1.1}, "min_p"),
        ({"min_tokens": 13}, "min_tokens"),
        ({"stop_token_ids": [49152]}, "stop_token_ids"),
        ({"use_beam_search": True, "n": 11}, "n"),
        ({"use_beam_search": True, "length_penalty": 1e9}, "length_penalty"),
        ({"use_beam_search": True, "guided_regex": "a"}, "use_beam_search"),
        ({"use_beam_search": True, "bad_words": ["cat"]}, "bad_words"),
        ({"use_beam_search": True, "logit_bias": {"5": 1}}, "logit_bias"),
        ({"use_beam_search": True, "repetition_penalty": 2}, "repetition_penalty"),
        ({"use_beam_search": True, "allowed_token_ids": [*range(257)]}, "allowed_token_ids"),
        ({"logprob_token_ids": [5]}, "logprob_token_ids"),
        ({"logprob_token_ids": [49152], "logprobs": True}, "logprob_token_ids"),
        ({"logprob_token_ids": [*range(257)], "logprobs": True}, "logprob_token_ids"),
        ({"prompt_logprobs": 21}, "prompt_logprobs"),
        ({"prompt_logprobs": 1, "stream": True}, "prompt_logprobs"),
        ({"bad_words": ["cat"] * 100}, "bad_words"),
        ({"chat_template": "{{ messages }}"}, "chat_template"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"guided_regex": "\0"}, "guided_regex"),
        ({"guided_regex": "a", "guided_choice": ["b"]}, "guided_choice"),
        ({"guided_json": {"type": "spaceship"}}, "guided_json"),
        ({"structured_outputs": {"grammar": "root ::= missing"}}, "structured_outputs.grammar"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"modalities": ["audio"]}, "modalities[0]"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (build_schema_fields(build_nested_schema(80)), "response_format.json_schema.schema"),
        (build_schema_fields({"description": "x" * 2**20}), "response_format.json_schema.schema"),
        (
            build_schema_fields({"properties": dict.fromkeys(map(str, range(1001)), True)}),
            "response_format.json_schema.schema",
        ),
        (build_schema_fields(EXPENSIVE_SCHEMA), "response_format"),
        (build_schema_fields({"type": "spaceship"}), "response_format"),
        (build_schema_fields({"type": "string", "format": []}), "response_format"),
        (build_schema_fields({"$ref": "#/nowhere"}), "response_format"),
        (
            build_schema_fields({"type": "string", "pattern": "("}) | {"stream": True},
            "response_format",
        ),
        (build_schema_fields({}) | {"ignore_eos": True}, "ignore_eos"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_chat_error_names_invalid_field(runtime, fields, param):
    assert parse_error(runtime.post_chat(**fields))["param"] == param


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        (COMPLETIONS, {}, "prompt"),
        (COMPLETIONS, {"prompt": ""}, "prompt"),
        (COMPLETIONS, {"prompt": [[]]}, "prompt"),
        (COMPLETIONS, {"prompt": [49152]}, "prompt"),
        (COMPLETIONS, {"prompt": [-1]}, "prompt"),
        (COMPLETIONS, {"prompt": [10**30]}, "prompt"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt"),
        (COMPLETIONS, {"prompt": ["a"] * 17, "n": 128}, "prompt"),
        (COMPLETIONS, {"prompt": "a", "suffix": "b"}, "suffix"),
        (COMPLETIONS, {"prompt": "a", "best_of": 3}, "best_of"),
        ("/v1/embeddings", {"input": "a"}, "model"),
        (COMPLETIONS, {"prompt": "a", "allowed_token_ids": [49152]}, "allowed_token_ids"),
        ("/tokenize", {}, "prompt"),
        ("/tokenize", {"prompt": "a", "return_token_strs": True}, "return_token_strs"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_other_endpoint_error_names_invalid_field(runtime, path, body, param):
    assert parse_error(runtime.post(path, body))["param"] == param


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"[]",
        b'{"messages": [',
        b'{"messages": [{"role": "user", "content": "\xff"}]}',
        rb'{"messages": [{"role": "user", "content": "\ud83d"}]}',
        rb'{"messages": [{"role": "user", "content": "a\ude42 and more"}]}',
        b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}',
        b'{"messages": [{"role": "user", "content": "a"}], "top_p": 1e999}',
        b'{"messages": [{"role": "user", "content": "a"}], "seed": ' + b"9" * 10_000 + b"}",
        b'{"other": ' + b"[" * 1_000_000,
    ],
    ids=lambda value: str(value[-24:]),
)
def test_malformed_json_body_is_rejected(runtime, data):
    parse_error(runtime.post(CHAT, data=data))


@pytest.mark.parametrize("engine", ["vllm"], scope="module")
def test_schema_with_deeply_nested_pattern_compiles(runtime):
    pattern = "(" * 500_000 + "a" + ")" * 500_000
    assert (
        runtime.get_chat_content(**build_schema_fields({"type": "string", "pattern": pattern}))
        == '"a"'
    )


def test_body_with_bom_and_crlf_is_accepted(runtime):
    body = json.dumps({"messages": build_user_messages("Hi"), "max_tokens": 1}, indent=2)
    body = body.replace("\n", "\r\n")
    assert runtime.post(CHAT, data=body.encode("utf-8-sig")).ok


def test_context_length_error_reports_prompt_length_and_limit(runtime):
    error = parse_error(runtime.post(COMPLETIONS, {"prompt": [5] * 8192}))
    # LiteLLM matches both phrases, and LangChain the first.
    assert "prompt is too long: 8192 tokens > 8191 maximum" in error["message"]
    assert "This model's maximum context length is 8192 tokens" in error["message"]
    assert error["code"] == "context_length_exceeded"
    assert "9030 tokens" in parse_error(runtime.post_chat(" cat" * 9000))["message"]
    assert "characters" in parse_error(runtime.post_chat("cat " * 8_000_000))["message"]


def test_body_over_32_mib_is_rejected_with_or_without_content_length(runtime):
    megabyte = b" " * 2**20
    parse_error(runtime.post(CHAT, data=megabyte * 32 + b"1"), 413)
    parse_error(runtime.post(CHAT, data=(megabyte for _ in range(33))), 413)


def test_unknown_route_and_method_return_openai_errors(runtime):
    assert CHAT in parse_error(runtime.post("/chat/completions", {}), 404)["message"]
    parse_error(runtime.get(CHAT), 405)


def test_bad_requests_do_not_affect_running_request(runtime):
    expected = runtime.get_chat_content(max_tokens=40)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(runtime.get_chat_content, max_tokens=40)
        wait_until(lambda: runtime.get_metric("requests_running") or running.done())
        parse_error(runtime.post_chat(**build_schema_fields({"type": "spaceship"})))
        parse_error(runtime.post_chat("cat " * 60_000))
    assert running.result() == expected
