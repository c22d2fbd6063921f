import math

import pytest

from tests.runtime.api.bfloat16_reference import get_kernel_rounding, load_with_kernel_rounding
from tests.support import tiny_models
from tests.support.servers import read_sse_events, start_runtime

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the SDK warns about this route

PROMPT = "The capital of France is"


def complete(runtime, **fields):
    return runtime.sdk.completions.create(
        **{"model": "m", "prompt": PROMPT, "temperature": 0} | fields
    )


def test_streaming_completion_matches_non_streaming(runtime):
    full_response = complete(runtime, extra_body={"ignore_eos": True})
    assert full_response.choices[0].text.startswith(" Paris")
    assert full_response.usage.completion_tokens == 16
    body = {"prompt": PROMPT, "temperature": 0, "stream": True, "ignore_eos": True}
    chunks = read_sse_events(runtime.post("/v1/completions", body, stream=True))
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == full_response.choices[0].text


def test_completion_accepts_batch_of_texts_or_token_ids(runtime):
    prompts = [PROMPT, "One, two, three,"]
    ids = [runtime.post("/tokenize", {"prompt": prompt}).json()["tokens"] for prompt in prompts]
    unbatched = [complete(runtime, prompt=p, max_tokens=4).choices[0].text for p in ids]
    for prompt_input in (prompts, ids):
        response = complete(runtime, prompt=prompt_input, n=2, max_tokens=4)
        assert [choice.text for choice in response.choices] == [unbatched[0]] * 2 + [
            unbatched[1]
        ] * 2
        assert response.usage.prompt_tokens == len(ids[0]) + len(ids[1])


def test_echo_prepends_prompt_and_its_logprobs(runtime):
    body = {"prompt": PROMPT, "temperature": 0, "echo": True, "logprobs": 1, "max_tokens": 1}
    choice = runtime.post("/v1/completions", body).json()["choices"][0]
    logprobs = choice["logprobs"]
    assert choice["text"] == "".join(logprobs["tokens"]) == f"{PROMPT} Paris"
    assert logprobs["text_offset"] == [0, 3, 11, 14, 21, 24]
    assert logprobs["token_logprobs"][0] is None
    assert logprobs["top_logprobs"][-1] == {" Paris": logprobs["token_logprobs"][-1]}


def tokenize_scored_text(runtime):
    text = "Rivers carry silt to the sea, where it settles into deltas. 河流把泥沙带入大海。" * 8
    return runtime.post("/tokenize", {"prompt": text}).json()["tokens"]


def test_prompt_logprobs_match_transformers(runtime, smollm):
    token_ids = tokenize_scored_text(runtime)
    expected = tiny_models.compute_reference_logprobs(
        tiny_models.load_reference_model(smollm), token_ids
    )
    assert tiny_models.fetch_prompt_logprobs(runtime, token_ids) == pytest.approx(
        expected, abs=2e-3
    )


def test_bfloat16_matches_transformers_with_the_same_rounding(engine, smollm):
    # bfloat16 is the default on some CPUs.
    with start_runtime(smollm, ENGINE=engine, DTYPE="bfloat16") as server:
        token_ids = tokenize_scored_text(server)
        actual = tiny_models.fetch_prompt_logprobs(server, token_ids)
    reference = load_with_kernel_rounding(smollm, get_kernel_rounding(engine))
    expected = tiny_models.compute_reference_logprobs(reference, token_ids)

    # Rounding to nearest gives this text an RMS error of 0.025, and truncation one of 0.1.
    rms_error = math.dist(actual, expected) / math.sqrt(len(expected))
    assert rms_error < 0.075
