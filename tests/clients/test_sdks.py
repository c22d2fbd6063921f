"""The official SDKs' tool loops on a model with known output, directly and through a gateway."""

import json

import anthropic
import openai
import pytest
import pytest_asyncio

from tests.support import protocol_clients
from tests.support.gateway import GatewayProcess
from tests.support.protocol_clients import MESSAGES_PATH, RESPONSES_PATH, build_request
from tests.support.scripted_model import API_KEY, FILE_CONTENT, PATCH, PREAMBLE, REASONING, SUCCESS

SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}}
ARGUMENTS = {"cmd": "cat note.txt", "login": False}
FUNCTION = {"type": "function", "name": "exec_command", "parameters": SCHEMA, "strict": False}
ANTHROPIC_TOOL = {"name": "exec_command", "input_schema": SCHEMA}


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=["runtime", "gateway"])
async def url(request, scripted_runtime):
    if request.param == "runtime":
        yield scripted_runtime.url
        return
    async with GatewayProcess(f"--backend=main={scripted_runtime.url}") as gateway:
        yield gateway.url


@pytest.fixture
def sdks(url):
    options = {"api_key": API_KEY, "max_retries": 0}
    return (
        openai.OpenAI(base_url=f"{url}/v1", **options),
        anthropic.Anthropic(base_url=url, **options),
    )


@pytest.fixture(params=[True, False], ids=["stream", "full"])
def create(request, sdks):
    """A function that sends a request with its SDK, and returns the validated result."""

    def create(path, **fields):
        body = build_request(path, **fields)
        resource = sdks[0].responses if path == RESPONSES_PATH else sdks[1].messages
        with resource.with_streaming_response.create(**body, stream=request.param) as response:
            sent_body = json.loads(response.http_request.content)
            protocol_clients.validate_request(path, sent_body | {"stream": False})
            return protocol_clients.parse_result(path, response.read(), is_stream=request.param)

    return create


@pytest.mark.parametrize("summary", [None, "auto"])
def test_responses_function_call_round_trip(create, summary):
    response = create(RESPONSES_PATH, tools=[FUNCTION], reasoning={"summary": summary})
    reasoning, _, call = response.output
    assert [part.text for part in reasoning.summary or reasoning.content] == [REASONING]
    assert bool(reasoning.summary) == bool(summary)
    assert (response.status, response.output_text) == ("completed", PREAMBLE)
    assert (call.name, json.loads(call.arguments)) == ("exec_command", ARGUMENTS)
    assert response.usage.output_tokens_details.reasoning_tokens == 2
    result = {"type": "function_call_output", "call_id": call.call_id, "output": FILE_CONTENT}
    history = [{"role": "user", "content": "Hi"}, *response.output, result]
    assert create(RESPONSES_PATH, text=history, tools=[FUNCTION]).output_text == SUCCESS


def test_responses_custom_tool_round_trip(create):
    tools = [{"type": "custom", "name": "apply_patch"}]
    (call,) = create(RESPONSES_PATH, tools=tools).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "apply_patch", PATCH)
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": FILE_CONTENT}
    assert create(RESPONSES_PATH, text=[call, result], tools=tools).output_text == SUCCESS


def test_messages_tool_round_trip(create):
    message = create(MESSAGES_PATH, tools=[ANTHROPIC_TOOL])
    thinking, text, call = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == (REASONING, PREAMBLE, "tool_use")
    assert (call.name, call.input) == ("exec_command", ARGUMENTS)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": FILE_CONTENT}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [result]},
    ]
    final = create(MESSAGES_PATH, messages=messages, tools=[ANTHROPIC_TOOL])
    assert ([block.text for block in final.content], final.stop_reason) == ([SUCCESS], "end_turn")


def test_omitted_thinking_has_no_text(create):
    thinking = {"type": "adaptive", "display": "omitted"}
    block = create(MESSAGES_PATH, tools=[ANTHROPIC_TOOL], thinking=thinking).content[0]
    assert (block.type, block.thinking) == ("thinking", "")


def test_messages_reports_matched_stop_sequence(create):
    message = create(MESSAGES_PATH, stop_sequences=["never", "re, 世"])
    assert message.content[0].text == "Hello the"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", "re, 世")


def test_token_limit_is_reported(create):
    response = create(RESPONSES_PATH, max_tokens=1)
    assert (response.status, response.output[0].status) == ("incomplete", "incomplete")
    assert response.incomplete_details.reason == "max_output_tokens"
    assert create(MESSAGES_PATH, max_tokens=1).stop_reason == "max_tokens"


def test_token_count_equals_usage(create, sdks):
    request = build_request(MESSAGES_PATH, "Count these words.")
    count = sdks[1].messages.count_tokens(model="main", messages=request["messages"])
    assert (
        count.input_tokens == protocol_clients.summarize_result(create(MESSAGES_PATH, **request))[1]
    )


def test_wrong_key_raises_each_sdks_error(sdks):
    openai_sdk, anthropic_sdk = (sdk.with_options(api_key="wrong") for sdk in sdks)
    with pytest.raises(openai.AuthenticationError) as caught:
        openai_sdk.responses.create(**build_request(RESPONSES_PATH))
    assert caught.value.code == "invalid_api_key"
    with pytest.raises(anthropic.AuthenticationError) as caught:
        anthropic_sdk.messages.create(**build_request(MESSAGES_PATH))
    error_type, _ = protocol_clients.parse_error(MESSAGES_PATH, caught.value.response.content)
    assert error_type == "authentication_error"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"max_output_tokens": 1.5}, "max_output_tokens"),
        ({"reasoning": {"effort": "x" * 100}}, "reasoning.effort"),
    ],
)
def test_responses_error_names_clients_field(sdks, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        sdks[0].responses.create(**build_request(RESPONSES_PATH, **fields))
    assert caught.value.param == param
    assert caught.value.body["message"].startswith(param)
