"""Streams and responses for completions that the scripted model does not generate."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_core.openai.protocol import encode_json
from llm_core.translation.custom_input import CustomInputDecoder
from llm_core.translation.routes import TRANSLATED_ROUTES
from llm_core.translation.writer import TokenUsage
from tests.support.protocol_clients import (
    MESSAGES_PATH,
    RESPONSES_PATH,
    build_request,
    parse_result,
    summarize_result,
)

for_each_path = pytest.mark.parametrize("path", [RESPONSES_PATH, MESSAGES_PATH])


def write_result(path, deltas, **fields):
    """Write texts and tool call tuples, and return the result that both response forms give."""
    data = json.dumps(build_request(path, **fields), indent=1).encode()
    _, writer = TRANSLATED_ROUTES[path].translate_request(data)
    writer.usage = TokenUsage(10, 3, cached_tokens=4)
    stream = writer.start()
    for delta in deltas:
        is_text = isinstance(delta, str)
        stream += writer.write_text(delta) if is_text else writer.write_tool_call(*delta)
    streamed = parse_result(path, stream + writer.finish(), is_stream=True)
    result = parse_result(path, encode_json(writer.build_response()), is_stream=False)
    assert streamed.to_dict(exclude_none=True) == result.to_dict(exclude_none=True)
    return result


@for_each_path
@given(texts=st.lists(st.text(min_size=1) | st.sampled_from(["\n\n", "%b", "%d", "data: "])))
def test_any_text_is_unchanged(path, texts):
    assert summarize_result(write_result(path, texts)) == ("".join(texts), 10, 3)


@for_each_path
def test_interleaved_calls_become_consecutive_blocks(path):
    deltas = ["\n", (0, "a", "first", '{"x"'), (1, "b", "second", '{"y"'), (0, None, None, ":1}")]
    deltas += [(1, None, None, ":2}"), "\n", (2, None, "third", ""), "\n"]
    result = write_result(path, deltas)
    if path == RESPONSES_PATH:
        calls = [(item.name, json.loads(item.arguments)) for item in result.output]
    else:
        calls = [(block.name, block.input) for block in result.content]
    assert calls == [("first", {"x": 1}), ("second", {"y": 2}), ("third", {})]


def test_calls_regain_their_namespace_and_type():
    tools = [
        {"type": "tool_search", "execution": "client"},
        {
            "type": "namespace",
            "name": "maps",
            "description": "",
            "tools": [{"type": "function", "name": "look"}],
        },
    ]
    deltas = [(0, "a", "maps__look", "{}"), (1, "b", "tool_search", '{"query":"q"}')]
    call, search = write_result(RESPONSES_PATH, deltas, tools=tools).output
    assert (call.namespace, call.name, call.call_id) == ("maps", "look", "a")
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "q"})


def decode_custom_input(arguments, fragment_length):
    decoder = CustomInputDecoder()
    offsets = range(0, len(arguments), fragment_length)
    parts = [decoder.feed(arguments[offset : offset + fragment_length]) for offset in offsets]
    return "".join(parts), decoder.flush()


@given(st.text(), st.booleans(), st.integers(1, 200))
def test_custom_input_is_streamed_at_any_split(text, ensure_ascii, fragment_length):
    arguments = json.dumps({"input": text}, ensure_ascii=ensure_ascii)
    assert decode_custom_input(arguments, fragment_length) == (text, "")


@pytest.mark.parametrize("fragment_length", [1, 1000])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ('{"note": 1, "input": "a"}', "a"),
        ('{"input": "a", "note": 1}', "a"),
        ('{"input": "trunc', "trunc"),
        ('{"input": "a\\d' + "b" * 200 + '"}', "a\\d" + "b" * 200),
        ("raw text", "raw text"),
    ],
    ids=lambda value: value[:20],
)
def test_irregular_custom_arguments_keep_their_text(arguments, expected, fragment_length):
    assert "".join(decode_custom_input(arguments, fragment_length)) == expected
