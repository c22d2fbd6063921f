"""Checks Responses and Messages traffic against the official SDKs' types and accumulators."""

import functools
import json
from collections.abc import Iterator

import anthropic
import openai
import pydantic
from anthropic.lib.streaming._messages import accumulate_event
from openai.lib.streaming.responses import ResponseStreamState
from openai.types import responses

RESPONSES_PATH, MESSAGES_PATH = "/v1/responses", "/v1/messages"
COUNT_TOKENS_PATH = f"{MESSAGES_PATH}/count_tokens"

_get_adapter = functools.cache(pydantic.TypeAdapter)
_REQUEST_TYPES = {
    RESPONSES_PATH: responses.response_create_params.ResponseCreateParamsNonStreaming,
    MESSAGES_PATH: anthropic.types.message_create_params.MessageCreateParamsNonStreaming,
}


def build_request(path, text="Hi", max_tokens=50, **fields):
    if path == RESPONSES_PATH:
        return {"model": "main", "input": text, "max_output_tokens": max_tokens, **fields}
    messages = [{"role": "user", "content": text}]
    return {"model": "main", "messages": messages, "max_tokens": max_tokens, **fields}


def add_tool_results(body, result, output):
    """Return the request that follows `body` once the tools that `result` calls have run."""
    if isinstance(result, responses.Response):
        outputs = [
            {"type": "function_call_output", "call_id": item.call_id, "output": output}
            for item in result.output
            if item.type == "function_call"
        ]
        history = [{"role": "user", "content": body["input"]}, *result.to_dict()["output"]]
        return body | {"input": history + outputs}
    outputs = [
        {"type": "tool_result", "tool_use_id": block.id, "content": output}
        for block in result.content
        if block.type == "tool_use"
    ]
    turn = {"role": "assistant", "content": result.to_dict()["content"]}
    return body | {"messages": [*body["messages"], turn, {"role": "user", "content": outputs}]}


def validate_request(path, body):
    _consume_iterators(_get_adapter(_REQUEST_TYPES[path]).validate_python(body))


def _consume_iterators(value):
    """pydantic validates the items of an `Iterable` field only as they are read."""
    if isinstance(value, dict | list | Iterator):
        for item in value.values() if isinstance(value, dict) else value:
            _consume_iterators(item)


def split_named_events(stream):
    *blocks, rest = stream.decode().split("\n\n")
    assert rest == ""
    events = []
    for block in blocks:
        name_line, data_line = block.split("\n")
        events.append(json.loads(data_line.removeprefix("data: ")))
        assert name_line == f"event: {events[-1]['type']}"
    return events


def parse_result(path, content, *, is_stream):
    """Return the SDK's `Response` or `Message` in a body or a complete stream."""
    if path == RESPONSES_PATH:
        if is_stream:
            return parse_responses_stream(content)[-1].response
        return responses.Response.model_validate_json(content, strict=True)
    if is_stream:
        return _parse_messages_stream(content)
    return anthropic.types.Message.model_validate_json(content, strict=True)


def summarize_result(result):
    """Return the text, prompt tokens and completion tokens of a `Response` or `Message`."""
    usage = result.usage
    if isinstance(result, responses.Response):
        return result.output_text, usage.input_tokens, usage.output_tokens
    text = "".join(block.text for block in result.content if block.type == "text")
    return text, usage.input_tokens + usage.cache_read_input_tokens, usage.output_tokens


def parse_responses_stream(stream):
    """Return the events, and assert that the deltas, done events and final response agree."""
    adapter = _get_adapter(responses.ResponseStreamEvent)
    events = [adapter.validate_python(event) for event in split_named_events(stream)]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    state = ResponseStreamState(input_tools=openai.omit, text_format=openai.omit)
    items, open_item, text = [], None, ""
    for event in events:
        state.handle_event(event)
        assert getattr(event, "output_index", len(items)) == len(items)
        if event.type == "response.output_item.added":
            assert open_item is None
            open_item, text = event.item, ""
        elif event.type == "response.output_item.done":
            assert event.item.id == open_item.id
            items.append(event.item)
            open_item = None
        elif hasattr(event, "item_id"):
            assert event.item_id == open_item.id
            text += getattr(event, "delta", "")
            assert all(
                getattr(event, name, text) == text for name in ("text", "arguments", "input")
            )
    assert events[-1].response.output == items
    return events


def _parse_messages_stream(stream):
    adapter = _get_adapter(anthropic.types.RawMessageStreamEvent)
    events = [adapter.validate_python(event) for event in split_named_events(stream)]
    assert [event.type for event in events[-2:]] == ["message_delta", "message_stop"]
    message, open_index, block_count, json_buffers = None, None, 0, {}
    for event in events:
        message = accumulate_event(event=event, current_snapshot=message, json_bufs=json_buffers)
        if event.type == "content_block_start":
            assert (open_index, event.index) == (None, block_count)
            open_index, block_count = event.index, block_count + 1
        assert getattr(event, "index", None) == open_index
        if event.type == "content_block_stop":
            open_index = None
    return anthropic.types.Message.model_validate(message.to_dict())


def parse_error(path, content):
    """Return the type and the message in an error body."""
    if path == RESPONSES_PATH:
        error = openai.types.ErrorObject.model_validate(json.loads(content)["error"])
    else:
        error = anthropic.types.ErrorResponse.model_validate_json(content).error
    return error.type, error.message


def parse_stream_error(path, stream):
    """Return the message of the error that ends a stream."""
    if path == MESSAGES_PATH:
        return parse_error(path, json.dumps(split_named_events(stream)[-1]))[1]
    *_, error, failure = parse_responses_stream(stream)
    assert (error.type, failure.type) == ("error", "response.failed")
    assert failure.response.error.message == error.message
    return error.message
