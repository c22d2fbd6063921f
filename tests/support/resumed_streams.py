"""Plays a router's part in the stream resume protocol."""

import json

from llm_core.contracts import stream_resume
from tests.support.gateway import parse_events


def post_with_checkpoints(server, path, body, resume=None):
    """Return the stream metadata, and an (events, token IDs) pair for each checkpoint."""
    options = {"include_usage": True, "progress": True, "resume": resume}
    response = server.post(path, body | {"stream_options": options})
    assert response.ok, response.text
    events, *segments = response.content.split(stream_resume.TOKEN_CHECKPOINT_PREFIX)
    checkpoints = []
    for segment in segments:
        token_ids, _, following = segment.partition(b"\n")
        checkpoints.append((events, json.loads(b"[%b]" % token_ids[:-1])))
        events = following
    return json.loads(response.headers[stream_resume.STREAM_METADATA_HEADER]), checkpoints


def normalize_events(stream):
    """Parse `stream`, dropping what varies between runs: ID, timestamp and cached tokens."""
    events = parse_events(stream)
    assert len({(event.pop("id"), event.pop("created")) for event in events}) == 1
    events[-1]["usage"].pop("prompt_tokens_details")
    return events


def assert_stream_resumes(server, path, body, *, checkpoint_counts=()):
    """Compare a stream with itself resumed at each checkpoint, or after `checkpoint_counts`.

    Return its chunks by choice index, and its usage.
    """
    metadata, checkpoints = post_with_checkpoints(server, path, body)
    expected = _merge_choices(b"".join(events for events, _ in checkpoints))
    assert len(checkpoints) > 1
    for count in checkpoint_counts or range(1, len(checkpoints)):
        token_ids = [token_id for _, entries in checkpoints[:count] for token_id in entries]
        resume = {"opening": metadata, "token_ids": token_ids}
        _, remaining = post_with_checkpoints(server, path, body, resume)
        stream = b"".join(events for events, _ in checkpoints[:count] + remaining)
        assert _merge_choices(stream) == expected, count
    return expected


def _merge_choices(stream):
    """Group the chunks by choice, since choices interleave differently in each run."""
    *chunks, usage_event = normalize_events(stream)
    merged = {"usage": usage_event["usage"]}
    for chunk in chunks:
        (choice,) = chunk.pop("choices")
        merged.setdefault(choice["index"], []).append(_normalize_value(choice | chunk))
    return merged


def _normalize_value(value):
    """Allow for rounding in logprobs, and for the random part of a tool call's id."""
    match value:
        case float():
            return _Logprob(value)
        case list():
            return list(map(_normalize_value, value))
        case dict():
            return {key: key == "id" or _normalize_value(item) for key, item in value.items()}
    return value


class _Logprob(float):
    __hash__ = None

    def __eq__(self, other):
        return abs(self - other) < 0.01
