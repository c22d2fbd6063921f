"""A stream that is resumed at a checkpoint equals the uninterrupted one."""

import pytest

from llm_core.contracts.stream_resume import build_checkpoint_entries
from tests.support.gateway import CHAT_PATH
from tests.support.resumed_streams import assert_stream_resumes, post_with_checkpoints
from tests.support.servers import build_user_messages

COMPLETIONS_PATH = "/v1/completions"
GREEDY_STREAM = {"temperature": 0, "max_tokens": 4, "stream": True}
CHAT = GREEDY_STREAM | {"messages": build_user_messages("Tell me a story.")}
REPETITIVE = GREEDY_STREAM | {"prompt": "a b a b a b a b"}
# Tokens for the bytes of a character and parts of a stop string, which the runtime buffers.
BUFFERED = GREEDY_STREAM | {
    "prompt": "A 你 one two three.\n" * 6 + "A",
    "max_tokens": 20,
    "stop": [" one!", " two three"],
}


@pytest.mark.parametrize(
    "fields",
    [
        {"repetition_penalty": 2},
        {"seed": 1, "temperature": 2, "n": 2, "max_tokens": 3},
        {"return_token_ids": True, "max_tokens": 2},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_chat_resumes(runtime, fields):
    assert_stream_resumes(runtime, CHAT_PATH, CHAT | fields)


@pytest.mark.parametrize(
    "fields",
    [{"presence_penalty": 2, "frequency_penalty": 2}, {"bad_words": ["a b"]}],
    ids=["penalties", "bad_words"],
)
def test_sampling_state_includes_resumed_tokens(runtime, fields):
    merged = assert_stream_resumes(runtime, COMPLETIONS_PATH, REPETITIVE | fields)
    assert "".join(chunk["text"] for chunk in merged[0]) != " a b a b"


@pytest.mark.parametrize("logprobs", [None, 0])
def test_buffered_text_and_logprobs_resume(runtime, logprobs):
    merged = assert_stream_resumes(runtime, COMPLETIONS_PATH, BUFFERED | {"logprobs": logprobs})
    assert merged[0][-1]["finish_reason"] == "stop"


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_echoed_prompts_are_sent_and_counted_once(runtime, max_tokens):
    fields = {"prompt": ["One two", "Red"], "echo": True, "logprobs": 0, "max_tokens": max_tokens}
    merged = assert_stream_resumes(runtime, COMPLETIONS_PATH, GREEDY_STREAM | fields)
    assert merged["usage"]["prompt_tokens"] == 3


def test_resume_before_the_first_checkpoint_sends_the_prompt(runtime):
    body = REPETITIVE | {"echo": True, "max_tokens": 2}
    merged = assert_stream_resumes(runtime, COMPLETIONS_PATH, body, checkpoint_counts=[0])
    assert merged[0][0]["text"].startswith(body["prompt"])


def test_resume_does_not_repeat_the_role_of_the_opening_event(runtime):
    body = CHAT | {"n": 2, "return_token_ids": True, "max_tokens": 2}
    metadata, _ = post_with_checkpoints(runtime, CHAT_PATH, body)
    entries = build_checkpoint_entries(1, [1000], is_finished=False)  # choice 0 has no token yet
    resume = {"opening": metadata, "token_ids": entries}
    _, checkpoints = post_with_checkpoints(runtime, CHAT_PATH, body, resume)
    stream = b"".join(events for events, _ in checkpoints)
    assert (b'"index":0' in stream, b'"role"' in stream) == (True, False)


def test_resume_is_rejected_if_buffered_logprobs_were_lost(runtime):
    body = REPETITIVE | {"logprobs": 0, "stop": " a b!", "max_tokens": 2}
    metadata, ((_, token_ids),) = post_with_checkpoints(runtime, COMPLETIONS_PATH, body)
    options = {"resume": {"opening": metadata, "token_ids": token_ids[:1]}}
    assert runtime.post(COMPLETIONS_PATH, body | {"stream_options": options}).status_code == 409


@pytest.mark.parametrize("engine", ["vllm"], scope="module")
def test_grammar_resumes_and_rejects_other_tokens(runtime):
    body = CHAT | {"structured_outputs": {"regex": "[0-9]{2}-[A-C]"}, "max_tokens": 8}
    assert assert_stream_resumes(runtime, CHAT_PATH, body)[0][-1]["finish_reason"] == "stop"
    metadata, _ = post_with_checkpoints(runtime, CHAT_PATH, body)
    options = {"resume": {"opening": metadata, "token_ids": [1000]}}
    response = runtime.post(CHAT_PATH, body | {"stream_options": options})
    assert (response.status_code, "grammar rejects" in response.text) == (400, True)
