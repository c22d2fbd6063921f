"""Beam search and `logprob_token_ids` on real engines, against transformers."""

import json

import pytest
import torch
import transformers

from llm_core.contracts.stream_resume import STREAM_METADATA_HEADER
from tests.runtime.api.test_vllm_fields import END_TOKEN_ID, get_choice, post_completion, tokenize
from tests.support.servers import read_sse_events

PROMPT = "The best way to learn is"
BEAM_FIELDS = {"use_beam_search": True, "return_token_ids": True, "n": 3, "max_tokens": 4}


@pytest.fixture(scope="module")
def reference_model(smollm):
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def prompt_ids(smollm):
    return transformers.AutoTokenizer.from_pretrained(smollm).encode(PROMPT)


def test_beams_and_logprobs_equal_transformers(runtime, reference_model, prompt_ids):
    expected = reference_model.generate(
        torch.tensor([prompt_ids]),
        num_beams=3,
        num_return_sequences=3,
        max_new_tokens=4,
        output_scores=True,
        return_dict_in_generate=True,
    )
    response = post_completion(runtime, prompt_ids, logprobs=0, **BEAM_FIELDS).json()
    choices = response["choices"]
    expected_ids = expected.sequences[:, len(prompt_ids) :].tolist()
    assert [choice["token_ids"] for choice in choices] == expected_ids
    scores = [sum(choice["logprobs"]["token_logprobs"]) / 4 for choice in choices]
    assert scores == pytest.approx(expected.sequences_scores.tolist(), abs=0.01)
    assert {choice["finish_reason"] for choice in choices} == {"length"}
    usage = response["usage"]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (len(prompt_ids), 3 * 4)


def test_chat_stream_has_the_same_beams_and_is_not_resumable(runtime):
    fields = BEAM_FIELDS | {"n": 2, "max_tokens": 2, "return_token_ids": False}
    choices = runtime.post_chat(**fields).json()["choices"]
    chunks = read_sse_events(runtime.post_chat(stream=True, **fields))
    texts = [chunk["choices"][0]["delta"]["content"] for chunk in chunks]
    assert texts == [choice["message"]["content"] for choice in choices]
    assert len(set(texts)) == 2
    fields |= {"n": 1, "stream": True, "stream_options": {"progress": True}}
    assert json.loads(runtime.post_chat(**fields).headers[STREAM_METADATA_HEADER])["seal"] is None


def test_each_prompt_gets_beams_within_allowed_token_ids_and_min_tokens(runtime):
    (cat_id,) = tokenize(runtime, prompt=" cat")["tokens"]
    fields = BEAM_FIELDS | {"n": 2, "max_tokens": 2, "min_tokens": 1}
    response = post_completion(
        runtime, ["One", "Two"], allowed_token_ids=[cat_id, END_TOKEN_ID], **fields
    )
    results = [(item["token_ids"], item["finish_reason"]) for item in response.json()["choices"]]
    expected = [([cat_id, END_TOKEN_ID], "stop"), ([cat_id, cat_id], "length")]
    assert sorted(results[:2]) == sorted(results[2:]) == expected


def test_logprob_token_ids_equal_transformers(runtime, reference_model, prompt_ids):
    token_ids = [*range(1000, 1030)]
    expected = reference_model(torch.tensor([prompt_ids])).logits[0, -1].log_softmax(-1)
    fields = {"logprobs": 1, "max_tokens": 1, "return_tokens_as_token_ids": True}
    choice = get_choice(runtime, prompt_ids, logprob_token_ids=token_ids, **fields)
    expected_logprobs = {
        f"token_id:{token_id}": expected[token_id].item()
        for token_id in (*token_ids, int(expected.argmax()))
    }
    assert choice["logprobs"]["top_logprobs"] == [pytest.approx(expected_logprobs, abs=0.02)]


def test_chat_lists_generated_token_and_then_logprob_token_ids(runtime):
    fields = {"logprobs": True, "max_tokens": 1, "return_tokens_as_token_ids": True}
    (choice,) = runtime.post_chat(logprob_token_ids=[9, 7, 9], **fields).json()["choices"]
    (entry,) = choice["logprobs"]["content"]
    tokens = [item["token"] for item in entry["top_logprobs"]]
    assert tokens == [entry["token"], "token_id:9", "token_id:7"]


def test_logprob_token_ids_do_not_affect_other_requests(runtime):
    fields = {"logprobs": 3, "prompt_logprobs": 2, "max_tokens": 2}
    expected = get_choice(runtime, PROMPT, **fields)
    body = {"prompt": "1,", "logprobs": 0, "logprob_token_ids": [7], "ignore_eos": True}
    # The headers come with the first token, and closing the stream aborts it.
    with runtime.post("/v1/completions", body | {"stream": True, "max_tokens": 4000}, stream=True):
        actual = get_choice(runtime, PROMPT, **fields)
    assert actual["logprobs"]["top_logprobs"] == [
        pytest.approx(entry, abs=0.01) for entry in expected["logprobs"]["top_logprobs"]
    ]
    assert [*map(list, actual["prompt_logprobs"][1:])] == [
        *map(list, expected["prompt_logprobs"][1:])
    ]
