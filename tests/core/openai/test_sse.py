"""Parsing of server-sent events."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llm_core.openai import sse

STREAM = b": comment\n\nevent: a\ndata: one\n\ndata:two\ndata:three\n\ndata:\n\ndata: [DONE]"
SPLIT_OFFSETS = st.lists(st.integers(0, 100))


def split_stream(stream, offsets):
    bounds = itertools.pairwise([0, *sorted(offsets), None])
    return [stream[start:end] for start, end in bounds]


def decode_events(chunks, max_bytes):
    decoder = sse.EventDecoder(max_bytes)
    return [data for chunk in chunks for data in decoder.feed(chunk)] + list(decoder.flush())


@given(SPLIT_OFFSETS)
def test_line_decoder_returns_same_lines_for_any_chunking(offsets):
    decoder = sse.LineDecoder(max_bytes=12)
    lines = [line for chunk in split_stream(STREAM, offsets) for line in decoder.feed(chunk)]
    assert [*lines, decoder.flush()] == STREAM.split(b"\n")


@given(SPLIT_OFFSETS, st.sampled_from([b"\n", b"\r\n"]))
def test_event_decoder_returns_same_data_for_any_chunking(offsets, newline):
    chunks = split_stream(STREAM.replace(b"\n", newline), offsets)
    assert decode_events(chunks, max_bytes=16) == [b"one", b"two\nthree", sse.DONE_DATA]


@pytest.mark.parametrize("chunks", [[b"x" * 11], [b"x" * 11 + b"\n"], [b"x" * 6, b"x" * 5 + b"\n"]])
def test_line_decoder_rejects_line_over_limit(chunks):
    decoder = sse.LineDecoder(max_bytes=10)
    assert decoder.feed(b"x" * 10 + b"\n") == [b"x" * 10]
    with pytest.raises(sse.EventTooLargeError):
        list(map(decoder.feed, chunks))


def test_event_decoder_limits_each_event_but_not_the_stream():
    assert decode_events([b"data: x\n\n" * 100], max_bytes=10) == [b"x"] * 100
    with pytest.raises(sse.EventTooLargeError):
        decode_events([b"data: x\n" * 100], max_bytes=10)


@pytest.mark.parametrize(
    ("line", "expected"),
    [(b"data: a\r", b"a"), (b"data:a", b"a"), (b"data:", b""), (b": data: a", b""), (b"", b"")],
)
def test_parse_data_line_returns_only_data_values(line, expected):
    assert sse.parse_data_line(line) == expected


@pytest.mark.parametrize("events", [[], [b"data: a\n\n", b"data: b\r\n\r\n"], [b"data: a\n\n"]])
@pytest.mark.parametrize("partial_event", [b"", b"data: c", b"data: c\r\n\r"])
def test_event_boundaries_exclude_partial_event(events, partial_event):
    stream = b"".join(events) + partial_event
    assert sse.split_raw_events(stream) == events
    assert stream[sse.find_last_event_end(stream) :] == partial_event


def test_has_done_event_ignores_marker_inside_data():
    assert sse.has_done_event(b"data: a\n\ndata:[DONE]")
    assert not sse.has_done_event(b'data: {"text": "data: [DONE]"}\n\n')
