"""Response parsing with arbitrary chunk boundaries and truncation points."""

import itertools
import json

from hypothesis import given
from hypothesis import strategies as st

from llm_core.contracts.stream_resume import StreamMetadata, encode_token_checkpoint
from llm_gateway.proxy.response_parser import (
    MeteredUsage,
    ResponseParser,
    ResumableSSEParser,
    SSEParser,
)
from tests.support.gateway import DONE_EVENT, USAGE, encode_event, encode_text_event

MARKER_LOOKALIKES = [
    '"usage": {"prompt_tokens": 1}',
    "\n: tokens 1,\n",
    "\n\ndata: [DONE]\n\n",
    '"choices": []',
    "prompt_tokens",
]
TEXTS = st.lists(st.sampled_from([*MARKER_LOOKALIKES, "a", "你"]), max_size=5)
SPLIT_OFFSETS = st.lists(st.integers(0, 700))
USAGE_EVENT = encode_event(
    {"choices": [], "usage": USAGE | {"prompt_tokens_details": {"cached": 1}}}
)


def feed_in_chunks(parser, data, offsets):
    bounds = itertools.pairwise([0, *sorted(offsets), len(data)])
    return b"".join(parser.feed(data[start:end]) for start, end in bounds)


@given(TEXTS, SPLIT_OFFSETS)
def test_response_parser_forwards_body_unchanged_and_reads_usage(texts, offsets):
    data = json.dumps({"choices": texts, "usage": USAGE, "more": [*texts, "x" * 2000]}).encode()
    parser = ResponseParser()
    assert feed_in_chunks(parser, data, offsets) == data
    assert parser.usage == MeteredUsage(7, 3)


@given(TEXTS, SPLIT_OFFSETS, st.booleans(), st.sampled_from([b"\n", b"\r\n"]))
def test_sse_parser_drops_only_unrequested_usage_event(texts, offsets, include_usage, newline):
    text_events, usage, done = (
        part.replace(b"\n", newline)
        for part in (b"".join(map(encode_text_event, texts)), USAGE_EVENT, DONE_EVENT)
    )
    parser = SSEParser(include_usage=include_usage)
    output = feed_in_chunks(parser, text_events + usage, offsets)
    assert not parser.is_complete
    assert output + parser.feed(done) == text_events + usage * include_usage + done
    assert (parser.usage, parser.is_complete) == (MeteredUsage(7, 3), True)


@given(TEXTS, SPLIT_OFFSETS, st.integers(0, 700))
def test_resumable_parser_output_matches_token_ids_at_any_truncation(texts, offsets, truncated_at):
    # Every other token is buffered by the runtime, so it has a checkpoint but no event.
    events = [event for text in texts for event in (b"", encode_text_event(text))]
    data = b"".join(
        event + encode_token_checkpoint([token_id]) for token_id, event in enumerate(events)
    )
    parser = ResumableSSEParser(StreamMetadata("id", 1, 7, "digest"), include_usage=False)
    output = feed_in_chunks(parser, data[:truncated_at], offsets) + parser.finish()
    token_ids = parser.prepare_resume().token_ids
    assert token_ids == list(range(len(token_ids)))
    assert output == b"".join(events[: len(token_ids)])
    assert truncated_at < len(data) or len(token_ids) == len(events)
    assert parser.estimate_usage(0) == MeteredUsage(7, len(token_ids))
    assert parser.feed(DONE_EVENT + encode_token_checkpoint([])) == DONE_EVENT


def test_resumable_parser_forwards_runtime_error_only_if_not_resumable():
    error_events = encode_event({"error": {"message": "the engine failed"}}) + DONE_EVENT
    for resume_digest, expected in ((None, error_events), ("digest", b"")):
        parser = ResumableSSEParser(StreamMetadata("id", 1, 7, resume_digest), include_usage=False)
        assert parser.feed(error_events) + parser.finish() == expected


@given(TEXTS, SPLIT_OFFSETS, st.booleans())
def test_resumable_parser_output_is_independent_of_chunking(texts, offsets, is_rechunked):
    text_events = [encode_text_event(text) for text in texts]
    chunks = [
        event + encode_token_checkpoint([1, 2])
        for event in (*text_events, encode_text_event("!") + USAGE_EVENT + DONE_EVENT)
    ]
    parser = ResumableSSEParser(StreamMetadata("id", 1, 7, "digest"), include_usage=False)
    ends = offsets if is_rechunked else itertools.accumulate(map(len, chunks))
    assert (
        feed_in_chunks(parser, b"".join(chunks), ends)
        == b"".join(text_events) + encode_text_event("!") + DONE_EVENT
    )
    assert (parser.usage, parser.is_complete) == (MeteredUsage(7, 3), True)
    assert parser.prepare_resume().token_ids == [1, 2] * len(chunks)
