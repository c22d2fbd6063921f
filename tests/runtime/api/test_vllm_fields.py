"""The request fields that vLLM adds to OpenAI's."""

import itertools
import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from llm_core.contracts.stream_resume import STREAM_METADATA_HEADER
from llm_runtime.output_processing.repetition import RepetitionDetector
from tests.support.servers import build_user_messages, read_sse_events

END_TOKEN_ID = 2
SCHEMA = {
    "type": "object",
    "properties": {"town": {"enum": ["Cusco", "Lima"]}},
    "required": ["town"],
    "additionalProperties": False,
}
vllm_only = pytest.mark.parametrize("engine", ["vllm"], scope="module")


def tokenize(runtime, **body):
    return runtime.post("/tokenize", body).json()


def post_completion(runtime, prompt, **fields):
    body = {"prompt": prompt, "temperature": 0, "max_tokens": 8, **fields}
    response = runtime.post("/v1/completions", body)
    assert response.ok, response.text
    return response


def get_choice(runtime, prompt, **fields):
    return post_completion(runtime, prompt, **fields).json()["choices"][0]


def complete(runtime, prompt, **fields):
    return get_choice(runtime, prompt, **fields)["text"]


@vllm_only
@pytest.mark.parametrize(
    "fields",
    [
        {"guided_json": SCHEMA},
        {"guided_json": json.dumps(SCHEMA)},
        {"structured_outputs": {"json": SCHEMA}},
    ],
)
def test_json_schema_is_enforced(runtime, fields):
    jsonschema.validate(json.loads(runtime.get_chat_content(max_tokens=20, **fields)), SCHEMA)


@vllm_only
@pytest.mark.parametrize(
    ("name", "value", "pattern"),
    [
        ("regex", "[0-9]{3}-x", "[0-9]{3}-x"),
        ("choice", ['a"\\#\n', "北京"], 'a"\\\\#\n|北京'),
        ("choice", ['a"\\#\n'], 'a"\\\\#\n'),
        ("grammar", 'root ::= "x" [0-9]', "x[0-9]"),
    ],
)
def test_other_grammars_are_enforced(runtime, name, value, pattern):
    assert re.fullmatch(pattern, runtime.get_chat_content(structured_outputs={name: value}))
    assert re.fullmatch(pattern, complete(runtime, "Paris is", **{f"guided_{name}": value}))


def test_continue_final_message_extends_assistant_text(runtime):
    question, start = build_user_messages("Name a city in Peru."), "The city is Are"
    prompt = tokenize(runtime, messages=question)["prompt"] + start
    messages = [*question, {"role": "assistant", "content": start}]
    fields = {"messages": messages, "continue_final_message": True}
    assert tokenize(runtime, **fields)["prompt"] == prompt
    content = runtime.get_chat_content(add_generation_prompt=False, max_tokens=4, **fields)
    assert content == complete(runtime, prompt, max_tokens=4)


def test_add_generation_prompt_false_omits_assistant_header(runtime):
    messages = build_user_messages("Hi")
    prompt = tokenize(runtime, messages=messages, add_generation_prompt=False)["prompt"]
    assert prompt.endswith("user\nHi<|im_end|>\n")


def test_min_p_filters_tokens(runtime):
    assert runtime.get_chat_content(temperature=2, min_p=1, seed=1) == runtime.get_chat_content()
    assert runtime.get_chat_content(temperature=2, seed=1) != runtime.get_chat_content()


def test_min_tokens_delays_stop_tokens_and_stop_strings(runtime):
    for min_tokens in (0, 5):
        response = runtime.post_chat(logit_bias={END_TOKEN_ID: 100}, min_tokens=min_tokens).json()
        assert response["usage"]["completion_tokens"] == min_tokens + 1
    assert complete(runtime, "1, 2, 3,", stop=",", min_tokens=4) == " 4, 5"


def test_stop_is_in_output_only_with_include_stop_str_in_output(runtime):
    (comma_id,) = tokenize(runtime, prompt=",")["tokens"]
    for stop in ({"stop_token_ids": [comma_id]}, {"stop": ","}):
        assert complete(runtime, "1, 2, 3,", **stop) == " 4"
        assert complete(runtime, "1, 2, 3,", include_stop_str_in_output=True, **stop) == " 4,"


def test_stop_token_ids_do_not_undo_ignore_eos(runtime):
    fields = {"ignore_eos": True, "stop_token_ids": [1000], "logit_bias": {END_TOKEN_ID: 100}}
    assert runtime.get_chat_content(max_tokens=2, **fields) == ""
    assert (
        runtime.get_chat_content(max_tokens=2, skip_special_tokens=False, **fields)
        == "<|im_end|>" * 2
    )


def test_continuous_usage_stats_adds_usage_to_every_chunk(runtime):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = read_sse_events(runtime.post_chat(max_tokens=4, stream=True, stream_options=options))
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts)
    assert counts[-2:] == [4, 4]


def test_fields_without_effect_are_accepted(runtime):
    fields = {
        "watermarking": False,
        "logits_processors": [],
        "vllm_xargs": {},
        "prompt_logprobs": None,
    }
    content = runtime.get_chat_content(max_tokens=2, **fields)
    assert content == runtime.get_chat_content(max_tokens=2)


def test_allowed_token_ids_restrict_only_their_own_request(runtime):
    (token_id,) = tokenize(runtime, prompt=" cat")["tokens"]
    expected = complete(runtime, "1, 2, 3,")
    # Requests of different lengths make the engine move and reuse the rows of its batch.
    with ThreadPoolExecutor(3) as pool:
        results = [
            (
                length,
                pool.submit(
                    complete, runtime, "1,", allowed_token_ids=[token_id], max_tokens=length
                ),
                pool.submit(complete, runtime, "1, 2, 3,"),
            )
            for length in (12, 2, 16, 3)
        ]
    for length, restricted, unrestricted in results:
        assert (restricted.result(), unrestricted.result()) == (" cat" * length, expected)


def test_bad_words_are_never_completed(runtime):
    assert complete(runtime, "1, 2, 3,").startswith(" 4, 5")
    text = complete(runtime, "1, 2, 3,", bad_words=["4, 5"])
    assert text.startswith(" 4,")
    assert "4, 5" not in text
    assert "Paris" in complete(runtime, "The capital of France is")
    assert "Paris" not in complete(runtime, "The capital of France is", bad_words=["Paris"])


def test_truncate_prompt_tokens_keeps_the_requested_side(runtime):
    token_ids = tokenize(runtime, prompt="a b c d 1, 2, 3,")["tokens"]
    for side, kept_ids in [(None, token_ids[-4:]), ("right", token_ids[:4])]:
        fields = {"truncate_prompt_tokens": 4, "truncation_side": side}
        assert complete(runtime, token_ids, max_tokens=3, **fields) == complete(
            runtime, kept_ids, max_tokens=3
        )
    response = runtime.post_chat(max_tokens=1, truncate_prompt_tokens=5)
    assert response.json()["usage"]["prompt_tokens"] == 5


@vllm_only
def test_structural_tag_is_enforced(runtime):
    tag = {"type": "structural_tag", "format": {"type": "const_string", "value": "<a>1</a>"}}
    for fields in [
        {"response_format": tag},
        {"structural_tag": json.dumps(tag)},
        {"structured_outputs": {"structural_tag": json.dumps(tag)}},
    ]:
        assert runtime.get_chat_content(**fields) == "<a>1</a>"


@vllm_only
def test_schema_error_names_unsupported_keyword(runtime):
    response = runtime.post_chat(guided_json={"type": "array", "uniqueItems": True})
    assert response.status_code == 400
    assert "uniqueItems" in response.json()["error"]["message"]


def test_completion_returns_token_ids(runtime):
    prompt_ids = tokenize(runtime, prompt="1, 2, 3,")["tokens"]
    expected_ids = tokenize(runtime, prompt=" 4,")["tokens"]
    fields = {"return_token_ids": True, "stop": ","}
    for echo in (False, True):
        choice = get_choice(runtime, prompt_ids, echo=echo, **fields)
        assert (choice["prompt_token_ids"], choice["token_ids"]) == (prompt_ids, expected_ids)
        assert choice["text"] == " 4"
    chunks = read_sse_events(post_completion(runtime, prompt_ids, stream=True, **fields))
    first, *others = choices = [chunk["choices"][0] for chunk in chunks]
    assert first["prompt_token_ids"] == prompt_ids
    assert not any("prompt_token_ids" in choice for choice in others)
    assert [token_id for choice in choices for token_id in choice["token_ids"]] == expected_ids


def test_chat_returns_ids_of_tokens_without_text(runtime):
    messages = build_user_messages("Hi")
    fields = {"messages": messages, "return_token_ids": True, "max_tokens": 3}
    fields |= {"ignore_eos": True, "logit_bias": {END_TOKEN_ID: 100}}
    prompt_ids = tokenize(runtime, messages=messages)["tokens"]
    response = runtime.post_chat(**fields).json()
    assert response["prompt_token_ids"] == prompt_ids
    assert response["choices"][0]["token_ids"] == [END_TOKEN_ID] * 3
    first, *others = read_sse_events(runtime.post_chat(stream=True, **fields))
    assert first["prompt_token_ids"] == prompt_ids
    token_ids = [token_id for chunk in others for token_id in chunk["choices"][0]["token_ids"]]
    assert token_ids == [END_TOKEN_ID] * 3


def test_return_tokens_as_token_ids_replaces_logprob_tokens(runtime):
    fields = {"return_tokens_as_token_ids": True, "return_token_ids": True, "max_tokens": 1}
    choice = get_choice(runtime, "1, 2, 3,", logprobs=1, **fields)
    expected = [f"token_id:{choice['token_ids'][0]}"]
    assert choice["logprobs"]["tokens"] == list(choice["logprobs"]["top_logprobs"][0]) == expected
    (choice,) = runtime.post_chat(logprobs=True, top_logprobs=1, **fields).json()["choices"]
    (entry,) = choice["logprobs"]["content"]
    expected = f"token_id:{choice['token_ids'][0]}"
    assert entry["token"] == entry["top_logprobs"][0]["token"] == expected


def test_prompt_logprobs_match_echo_and_include_ranks(runtime):
    prompt_ids = tokenize(runtime, prompt="The capital of France is Paris banana")["tokens"]
    echoed = get_choice(runtime, prompt_ids, echo=True, logprobs=0, max_tokens=0)["logprobs"]
    choice = get_choice(runtime, prompt_ids, prompt_logprobs=2, max_tokens=1)
    first, *positions = choice["prompt_logprobs"]
    assert (first, choice["logprobs"]) == (None, None)
    entries = [
        position[str(token_id)]
        for token_id, position in zip(prompt_ids[1:], positions, strict=True)
    ]
    assert [entry["decoded_token"] for entry in entries] == echoed["tokens"][1:]
    logprobs = [entry["logprob"] for entry in entries]
    assert logprobs == pytest.approx(echoed["token_logprobs"][1:], abs=1e-3)
    assert entries[-1]["rank"] > 20
    for entry, position in zip(entries, positions, strict=True):
        candidates = sorted(position.values(), key=lambda candidate: -candidate["logprob"])
        assert [candidate["rank"] for candidate in candidates] == sorted({1, 2, entry["rank"]})


def test_chat_prompt_logprobs_have_their_own_count(runtime):
    fields = {"logprobs": True, "top_logprobs": 3, "return_token_ids": True, "max_tokens": 1}
    response = runtime.post_chat(prompt_logprobs=0, **fields).json()
    keys = [list(position) for position in response["prompt_logprobs"][1:]]
    assert keys == [[str(token_id)] for token_id in response["prompt_token_ids"][1:]]
    assert len(response["choices"][0]["logprobs"]["content"][0]["top_logprobs"]) == 3


@pytest.mark.parametrize(
    ("fields", "token_count", "finish_reason"),
    [({}, 3, "repetition"), ({"min_tokens": 5}, 5, "repetition"), ({"max_tokens": 3}, 3, "length")],
)
def test_repetition_detection_ends_completion(runtime, fields, token_count, finish_reason):
    fields = {
        "allowed_token_ids": tokenize(runtime, prompt=" cat")["tokens"],
        "repetition_detection": {"max_pattern_size": 4, "min_count": 3},
        **fields,
    }
    stop_reason = "repetition_detected" if finish_reason == "repetition" else None
    choice = get_choice(runtime, "1,", **fields)
    (chat_choice,) = runtime.post_chat(**fields).json()["choices"]
    assert choice["text"] == chat_choice["message"]["content"] == " cat" * token_count
    for result in (choice, chat_choice):
        assert (result["finish_reason"], result.get("stop_reason")) == (finish_reason, stop_reason)


@pytest.mark.parametrize("min_pattern_size", [0, 2])
def test_repetition_detector_matches_brute_force(min_pattern_size):
    for token_ids in itertools.product((0, 1), repeat=10):
        detector = RepetitionDetector(min_pattern_size, max_pattern_size=3, min_count=3)
        for length, token_id in enumerate(token_ids, 1):
            prefix, sizes = token_ids[:length], range(min_pattern_size or 1, 4)
            expected = any(prefix[-3 * size :] == prefix[-size:] * 3 for size in sizes)
            assert detector.feed(token_id) == expected


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"repetition_detection": {"max_pattern_size": 2}}, "repetition_detection.min_count"),
        (
            {"repetition_detection": {"min_pattern_size": 2}},
            "repetition_detection.min_pattern_size",
        ),
        ({"thinking_token_budget": 5}, "thinking_token_budget"),  # the model does not reason
    ],
)
def test_unusable_value_is_rejected(runtime, fields, param):
    response = runtime.post_chat(**fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_chat_echo_prepends_only_a_continued_message(runtime):
    question, start = build_user_messages("Name a city in Peru."), "The city is"
    fields = {
        "messages": [*question, {"role": "assistant", "content": start}],
        "continue_final_message": True,
        "max_tokens": 2,
    }
    expected = start + runtime.get_chat_content(**fields)
    assert runtime.get_chat_content(echo=True, **fields) == expected
    chunks = read_sse_events(runtime.post_chat(echo=True, stream=True, **fields))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == expected
    fields = {"messages": question, "max_tokens": 2}
    assert runtime.get_chat_content(echo=True, **fields) == runtime.get_chat_content(**fields)


@vllm_only
def test_whitespace_pattern_has_no_effect(runtime):
    expected = runtime.get_chat_content(guided_json=SCHEMA)
    for fields in [
        {"structured_outputs": {"json": SCHEMA, "whitespace_pattern": "\n+"}},
        {"guided_json": SCHEMA, "guided_whitespace_pattern": "\n+"},
    ]:
        assert runtime.get_chat_content(**fields) == expected


def start_resumable_stream(runtime, **fields):
    response = runtime.post_chat(stream=True, stream_options={"progress": True}, **fields)
    assert response.ok, response.text
    return json.loads(response.headers[STREAM_METADATA_HEADER])


def test_resumed_stream_keeps_repetition_count_and_does_not_repeat_echo(runtime):
    token_ids = tokenize(runtime, prompt=" cat")["tokens"]
    fields = {
        "messages": [*build_user_messages("Hi"), {"role": "assistant", "content": "A"}],
        "continue_final_message": True,
        "echo": True,
        "allowed_token_ids": token_ids,
        "repetition_detection": {"max_pattern_size": 1, "min_count": 3},
    }
    resume = {"opening": start_resumable_stream(runtime, **fields), "token_ids": token_ids * 2}
    response = runtime.post_chat(stream=True, stream_options={"resume": resume}, **fields)
    (choice,) = [chunk["choices"][0] for chunk in read_sse_events(response)]
    assert (choice["delta"], choice["finish_reason"]) == ({"content": " cat"}, "repetition")
