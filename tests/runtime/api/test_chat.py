"""Chat on the real engine and the real model."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import transformers

from tests.support import tiny_models
from tests.support.oracles import load_oracle
from tests.support.servers import build_user_messages, read_sse_events

QUESTION = "What is the capital of France?"


def join_streamed_text(chunks):
    return "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks if chunk["choices"])


def test_greedy_chat_matches_transformers(runtime, smollm):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm)
    prompt = tokenizer.apply_chat_template(
        build_user_messages(QUESTION), add_generation_prompt=True, return_tensors="pt"
    )
    length = prompt["input_ids"].shape[1]
    reference_model = tiny_models.load_reference_model(smollm)
    expected = reference_model.generate(**prompt, max_new_tokens=40)[0, length:]

    response = runtime.sdk.chat.completions.create(
        model="anything", messages=build_user_messages(QUESTION), temperature=0, max_tokens=40
    )
    assert response.choices[0].message.content == tokenizer.decode(
        expected, skip_special_tokens=True
    )
    assert "Paris" in response.choices[0].message.content
    assert (response.model, response.choices[0].finish_reason) == ("content-writer", "stop")
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (
        length,
        len(expected),
    )


@pytest.mark.parametrize("text", [QUESTION, "请用中文重复：你好，世界 🙂"])
def test_streaming_chat_matches_non_streaming(runtime, text):
    request = {
        "model": "model",
        "messages": build_user_messages(text),
        "temperature": 0,
        "max_tokens": 24,
    }
    full_response = runtime.sdk.chat.completions.create(**request)
    *chunks, last = runtime.sdk.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    assert (
        "".join(chunk.choices[0].delta.content for chunk in chunks)
        == full_response.choices[0].message.content
    )
    assert "\ufffd" not in full_response.choices[0].message.content
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [
        chunk.choices[0].finish_reason for chunk in chunks if chunk.choices[0].finish_reason
    ] == [full_response.choices[0].finish_reason]
    assert last.usage.total_tokens == full_response.usage.total_tokens
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


def test_stream_lines_containing_content_all_have_content_delta(runtime):
    response = runtime.post_chat(stream=True, stream_options={"include_usage": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    text = ""
    for line in response.iter_lines(decode_unicode=True):
        if "content" in line:
            text += json.loads(line.removeprefix("data: "))["choices"][0]["delta"]["content"]
    assert text == runtime.get_chat_content()


def test_responses_match_openai_schemas(runtime):
    schemas = load_oracle("openai_schemas")["schemas"]
    logprob_fields = {"logprobs": True, "top_logprobs": 2, "n": 2, "max_tokens": 3}
    stream = runtime.post_chat(
        stream=True, stream_options={"include_usage": True}, **logprob_fields
    )
    completion = runtime.post("/v1/completions", {"prompt": "A", "logprobs": 1, "max_tokens": 2})
    for name, response in [
        ("chat_completion", runtime.post_chat().json()),
        ("chat_completion", runtime.post_chat(**logprob_fields).json()),
        *(("chat_completion_chunk", chunk) for chunk in read_sse_events(stream)),
        ("completion", completion.json()),
        ("model_list", runtime.get("/v1/models").json()),
        ("error", runtime.post_chat(temperature=3).json()),
        ("error", runtime.get("/nowhere").json()),
    ]:
        jsonschema.validate(response, schemas[name])


def test_chat_output_excludes_every_part_of_stop_string(runtime):
    full = runtime.get_chat_content(max_tokens=16)
    stop = full[22:34]  # begins and ends inside tokens
    chunks = read_sse_events(runtime.post_chat(max_tokens=16, stop=[stop, "never"], stream=True))
    assert (
        join_streamed_text(chunks)
        == runtime.get_chat_content(max_tokens=16, stop=stop)
        == full[:22]
    )
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    # Text buffered as a possible stop string prefix is flushed at the end.
    assert runtime.get_chat_content(max_tokens=16, stop=full[-5:] + "never") == full


def test_ignore_eos_generates_until_max_tokens(runtime):
    response = runtime.post_chat(QUESTION, ignore_eos=True, max_completion_tokens=30).json()
    assert response["usage"]["completion_tokens"] == 30
    assert response["choices"][0]["finish_reason"] == "length"
    assert "<|im_end|>" not in response["choices"][0]["message"]["content"]


def test_seeded_sampling_is_independent_of_concurrent_requests(runtime):
    def sample(seed):
        return runtime.get_chat_content(temperature=1.2, seed=seed)

    unbatched = sample(-1)
    with ThreadPoolExecutor(5) as pool:
        contents = list(pool.map(sample, [None, -1, 8, None, -1]))
    assert contents[1] == contents[4] == unbatched
    assert len(set(contents)) == 4


def test_n_choices_differ_and_share_one_prompt(runtime):
    response = runtime.post_chat(n=3, temperature=1.2, seed=1, ignore_eos=True).json()
    assert [choice["index"] for choice in response["choices"]] == [0, 1, 2]
    assert len({choice["message"]["content"] for choice in response["choices"]}) == 3
    assert response["usage"]["completion_tokens"] == 36
    assert (
        response["usage"]["prompt_tokens"] == runtime.post_chat().json()["usage"]["prompt_tokens"]
    )


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 1e-30},
        {"temperature": 2, "top_k": 1},
        {"temperature": 2, "top_p": 1e-300},
        {"top_k": 2**62, "top_p": None, "stop": None, "n": None, "tools": None, "novel": [{}]},
        {"temperature": "0", "stop": [], "tools": [], "response_format": {"type": "text"}},
        {
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": "Tell me about Paris."}]}
            ]
        },
    ],
)
def test_equivalent_request_fields_give_greedy_completion(runtime, fields):
    content = runtime.get_chat_content(max_tokens=6, **fields)
    assert content == runtime.get_chat_content(max_tokens=6)


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalty_reduces_repetition(runtime, penalty):
    def complete(**fields):
        body = {"prompt": "red blue red blue red", "temperature": 0, "max_tokens": 12, **fields}
        return runtime.post("/v1/completions", body).json()["choices"][0]["text"].split()

    assert len(set(complete(**{penalty: 2}))) > len(set(complete()))


def test_logit_bias_forces_token(runtime):
    (token,) = runtime.post("/tokenize", {"prompt": " cat"}).json()["tokens"]
    assert runtime.get_chat_content(logit_bias={token: 100}, max_tokens=3) == " cat cat cat"


def test_chat_logprobs_match_content_and_top_candidates(runtime):
    response = runtime.sdk.chat.completions.create(
        model="m",
        messages=build_user_messages(QUESTION),
        temperature=0,
        max_tokens=5,
        logprobs=True,
        top_logprobs=3,
    ).choices[0]
    tokens = response.logprobs.content
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == response.message.content
    for token in tokens:
        assert len(token.top_logprobs) == 3
        assert (token.top_logprobs[0].token, token.top_logprobs[0].logprob) == (
            token.token,
            token.logprob,
        )
        assert 0.1 < sum(math.exp(other.logprob) for other in token.top_logprobs) <= 1


@pytest.mark.parametrize("engine", ["vllm"], scope="module")
def test_response_format_enforces_json_schema(runtime):
    properties = {"city": {"enum": ["Paris", "Lyon"]}, "is_capital": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    schema["additionalProperties"] = False
    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": schema}}
    jsonschema.validate(
        json.loads(runtime.get_chat_content(response_format=response_format, max_tokens=40)), schema
    )
    assert runtime.get_chat_content(
        response_format={"type": "json_object"}, max_tokens=4
    ).startswith("{")


def test_tokenize_returns_rendered_chat_prompt(runtime):
    messages = [
        {"role": "developer", "content": "Be brief."},
        *build_user_messages("Hi <|im_end|>"),
    ]
    result = runtime.post("/tokenize", {"messages": messages}).json()
    assert result["prompt"].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user")
    assert result["tokens"].count(2) == 2  # the one in the message is only text
    assert result["count"] == runtime.post_chat(messages=messages).json()["usage"]["prompt_tokens"]


def test_models_route_lists_model_and_probes_succeed(runtime):
    (model,) = runtime.sdk.models.list()
    assert (model.id, model.max_model_len) == ("content-writer", 8192)
    assert runtime.sdk.models.retrieve("content-writer") == model
    assert runtime.get("/health").status_code == runtime.get("/ready").status_code == 200


def test_token_metrics_match_response_usage(runtime):
    names = ["prompt_tokens", "cached_prompt_tokens", "generated_tokens"]
    names = [f"{name}_total" for name in names] + [
        "first_token_seconds_count",
        "queue_seconds_count",
    ]
    text = "A long shared preamble. " * 40
    runtime.get_chat_content(text)
    before = [runtime.get_metric(name) for name in names]
    usage = runtime.post_chat(text).json()["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    increments = [runtime.get_metric(name) - old for name, old in zip(names, before, strict=True)]
    assert increments == [usage["prompt_tokens"], cached, usage["completion_tokens"], 1, 1]
    assert cached > 0
