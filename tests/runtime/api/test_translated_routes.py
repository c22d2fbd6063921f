"""Responses and Messages give the chat route's completion, on both engines."""

import json
import re

import pytest

from tests.support.generated_models import write_generated_model
from tests.support.protocol_clients import (
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_request,
    parse_error,
    parse_result,
    parse_stream_error,
    summarize_result,
)
from tests.support.servers import get_engine_processes, start_runtime

for_each_path = pytest.mark.parametrize("path", [RESPONSES_PATH, MESSAGES_PATH])
SYSTEM, QUESTION = "Answer briefly.", "What is the capital of France?"
SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


def fetch_result(runtime, path, stream=False, **fields):
    body = build_request(path, QUESTION, model="content-writer", temperature=0, **fields)
    response = runtime.post(path, body | {"stream": stream})
    assert response.ok, response.text
    return summarize_result(parse_result(path, response.content, is_stream=stream))


def test_completion_and_usage_equal_those_of_chat(runtime):
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": QUESTION}]
    chat = runtime.post_chat(messages=messages, max_tokens=5).json()
    expected = (chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"], 5)
    for path, name in [(RESPONSES_PATH, "instructions"), (MESSAGES_PATH, "system")]:
        for stream in (True, False):
            assert fetch_result(runtime, path, stream, max_tokens=5, **{name: SYSTEM}) == expected


def test_final_assistant_message_is_continued(runtime):
    messages = [
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    assert fetch_result(runtime, MESSAGES_PATH, messages=messages, max_tokens=1)[0] == " Paris"


@pytest.mark.parametrize("engine", ["vllm"])
@for_each_path
def test_output_format_constrains_completion(runtime, path):
    output_format = {"format": {"type": "json_schema", "name": "city", "schema": SCHEMA}}
    body = build_request(path, model="content-writer")
    body["text" if path == RESPONSES_PATH else "output_config"] = output_format
    result = parse_result(path, runtime.post(path, body).content, is_stream=False)
    assert json.loads(summarize_result(result)[0]) == {"city": "Paris"}


@for_each_path
def test_long_prompt_gets_error_status_even_when_streaming(runtime, path):
    response = runtime.post(path, build_request(path, "a " * 9000, model=None, stream=True))
    error_type, message = parse_error(path, response.content)
    assert (response.status_code, error_type) == (400, "invalid_request_error")
    assert re.match(r"prompt is too long: \d+ tokens > \d+ maximum", message)


def test_engine_failure_ends_stream_with_protocols_error(tmp_path):
    with start_runtime(write_generated_model(tmp_path, max_position_embeddings=8192)) as server:
        fields = {"max_tokens": 8000, "ignore_eos": True, "stream": True}
        responses = {
            path: server.post(path, build_request(path, **fields), stream=True)
            for path in (RESPONSES_PATH, MESSAGES_PATH)
        }
        (engine_process,) = get_engine_processes(server)
        engine_process.kill()
        for path, response in responses.items():
            assert response.status_code == 200
            assert "engine" in parse_stream_error(path, response.content)
