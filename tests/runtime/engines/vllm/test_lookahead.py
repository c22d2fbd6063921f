"""Lookahead changes the latency of a completion, and nothing else about it."""

import json
import math
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from llm_core.contracts.cache_scope import SCOPE_HEADER
from tests.support.servers import read_sse_events, start_runtime, wait_until

PASSAGE = (
    "The old bridge was closed in March because its iron had rusted through. Engineers built a "
    "new one beside it, and the first train crossed on a cold morning in November."
)
COPY_PROMPT = f"Copy this text exactly:\n\n{PASSAGE}"


@pytest.fixture(scope="module")
def lookahead_server(smollm):
    keys = {"OPENAI_API_KEYS": "one,two", "SHARE_CACHE_ACROSS_KEYS": "1"}
    with start_runtime(smollm, USE_LOOKAHEAD="1", **keys) as server:
        server.api_key = "one"
        yield server


def fetch_completion(server, text, **fields):
    """Return a chat completion's content, finish reason and total token count."""
    response = server.post_chat(text, **{"max_tokens": 40} | fields).json()
    (choice,) = response["choices"]
    return choice["message"]["content"], choice["finish_reason"], response["usage"]["total_tokens"]


def get_accepted_count(server):
    return server.get_metric("lookahead_accepted_tokens_total")


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"stop": "ineers bui"},
        {"max_tokens": 13},
        {"frequency_penalty": 0.5},
        {"min_tokens": 10},
    ],
)
def test_lookahead_preserves_text_finish_reason_and_usage(runtime, lookahead_server, fields):
    initial_count = get_accepted_count(lookahead_server)
    assert fetch_completion(lookahead_server, COPY_PROMPT, **fields) == fetch_completion(
        runtime, COPY_PROMPT, **fields
    )
    assert (
        initial_count
        < get_accepted_count(lookahead_server)
        <= lookahead_server.get_metric("lookahead_drafted_tokens_total")
    )


def test_lookahead_preserves_output_in_mixed_batch_and_stream(runtime, lookahead_server):
    texts = [COPY_PROMPT, "Name three rivers.", f"{COPY_PROMPT} It was late.", "What is rust?"]
    with ThreadPoolExecutor(4) as pool:
        expected = list(pool.map(lambda text: fetch_completion(runtime, text), texts))
        assert (
            list(pool.map(lambda text: fetch_completion(lookahead_server, text), texts)) == expected
        )
    chunks = read_sse_events(lookahead_server.post_chat(COPY_PROMPT, max_tokens=40, stream=True))
    assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == expected[0][0]


def test_lookahead_preserves_logprobs(runtime, lookahead_server):
    expected, drafted = (
        [
            entry["logprob"]
            for entry in server.post_chat(COPY_PROMPT, logprobs=True).json()["choices"][0][
                "logprobs"
            ]["content"]
        ]
        for server in (runtime, lookahead_server)
    )
    assert drafted == pytest.approx(expected, abs=0.05)


def test_logprob_token_ids_apply_to_drafts_and_to_no_other_request(lookahead_server):
    def get_entries(**fields):
        fields |= {"logprobs": True, "return_tokens_as_token_ids": True, "max_tokens": 24}
        (choice,) = lookahead_server.post_chat(COPY_PROMPT, **fields).json()["choices"]
        return choice["logprobs"]["content"]

    expected = get_entries(top_logprobs=2)
    second_tokens = [entry["top_logprobs"][1] for entry in expected]
    token_ids = [int(entry["token"].removeprefix("token_id:")) for entry in second_tokens]
    initial_count = get_accepted_count(lookahead_server)
    with ThreadPoolExecutor(2) as pool:
        requested = pool.submit(get_entries, logprob_token_ids=token_ids)
        ordinary = pool.submit(get_entries, top_logprobs=2)
    assert get_accepted_count(lookahead_server) > initial_count
    for second_token, *entries in zip(
        second_tokens, requested.result(), ordinary.result(), strict=True
    ):
        for entry in entries:
            logprobs = {item["token"]: item["logprob"] for item in entry["top_logprobs"]}
            assert logprobs[second_token["token"]] == pytest.approx(
                second_token["logprob"], abs=0.05
            )


def test_lookahead_respects_seed_and_json_schema(runtime, lookahead_server):
    seeded = {"temperature": 1, "seed": 5, "max_tokens": 16}
    assert fetch_completion(lookahead_server, COPY_PROMPT, **seeded) == fetch_completion(
        runtime, COPY_PROMPT, **seeded
    )
    schema = {"const": {"text": PASSAGE[:60]}}
    response_format = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert (
        json.loads(
            fetch_completion(lookahead_server, COPY_PROMPT, response_format=response_format)[0]
        )
        == schema["const"]
    )


def test_lookahead_drafts_from_earlier_completion(lookahead_server):
    accepted_counts = []
    for _ in range(2):
        initial_count = get_accepted_count(lookahead_server)
        lookahead_server.get_chat_content("How are glaciers formed?", max_tokens=30)
        accepted_counts.append(get_accepted_count(lookahead_server) - initial_count)
    assert accepted_counts[1] > accepted_counts[0] + 12


def test_lookahead_preserves_output_of_one_token_prompts_joining_batch(runtime, lookahead_server):
    body = {"prompt": ["Once upon a time", *"abc"], "max_tokens": 6, "seed": 2, "top_k": 9}
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lookahead_server.get_chat_content, max_tokens=60)
        wait_until(lambda: lookahead_server.get_metric("requests_running") or running.done())
        drafted = lookahead_server.post("/v1/completions", body).json()["choices"]
    assert drafted == runtime.post("/v1/completions", body).json()["choices"]


def test_logit_bias_applies_without_drafts(runtime, lookahead_server):
    (token_id,) = runtime.post("/tokenize", {"prompt": " rust"}).json()["tokens"]
    fields = {"logit_bias": {token_id: -100}}
    expected = fetch_completion(runtime, COPY_PROMPT, **fields)
    assert expected != fetch_completion(runtime, COPY_PROMPT)
    drafted_count = lookahead_server.get_metric("lookahead_drafted_tokens_total")
    assert fetch_completion(lookahead_server, COPY_PROMPT, **fields) == expected
    assert lookahead_server.get_metric("lookahead_drafted_tokens_total") == drafted_count


def test_logit_bias_applies_in_batch_with_drafted_request(runtime, lookahead_server):
    (token_id,) = runtime.post("/tokenize", {"prompt": " cat"}).json()["tokens"]
    accepted_count = get_accepted_count(lookahead_server)
    with ThreadPoolExecutor(1) as pool:
        biased = pool.submit(
            lookahead_server.get_chat_content, logit_bias={token_id: 100}, max_tokens=80
        )
        wait_until(lambda: lookahead_server.get_metric("requests_running") or biased.done())
        assert fetch_completion(lookahead_server, COPY_PROMPT) == fetch_completion(
            runtime, COPY_PROMPT
        )
    assert biased.result() == " cat" * 80
    assert get_accepted_count(lookahead_server) > accepted_count


def test_min_p_applies_with_lookahead(runtime, lookahead_server):
    assert fetch_completion(
        lookahead_server, COPY_PROMPT, temperature=2, min_p=1
    ) == fetch_completion(runtime, COPY_PROMPT)


def test_lookahead_preserves_sampling_distribution(runtime, lookahead_server):
    """The draft of the second token is " cat", which must not change its frequency."""
    prompt = "I think that the man saw the cat. I think that the man saw"
    sampling = {"temperature": 2, "top_k": 2}
    logprobs_body = {"prompt": f"{prompt} the", "max_tokens": 1, "logprobs": 2, "temperature": 0}
    (top,) = runtime.post("/v1/completions", logprobs_body).json()["choices"][0]["logprobs"][
        "top_logprobs"
    ]
    weights = {token: math.exp(logprob / 2) for token, logprob in top.items()}
    probability = weights[" cat"] / sum(weights.values())
    assert 0.3 < probability < 0.8  # or accepting every draft, or none, could pass

    drafted = lookahead_server.get_metric("lookahead_drafted_tokens_total")
    second_token_counts = Counter()
    for _ in range(32):
        body = {"prompt": prompt, "max_tokens": 3, "n": 8, "logprobs": 0, **sampling}
        for choice in lookahead_server.post("/v1/completions", body).json()["choices"]:
            first, second, *_ = choice["logprobs"]["tokens"]
            second_token_counts[second] += first == " the"
    trial_count = second_token_counts.total()
    assert (
        lookahead_server.get_metric("lookahead_drafted_tokens_total") - drafted >= trial_count > 100
    )
    assert set(+second_token_counts) == set(top)
    assert abs(second_token_counts[" cat"] - probability * trial_count) < 4.5 * math.sqrt(
        trial_count * probability * (1 - probability)
    )


def test_draft_history_is_isolated_by_cache_salt(lookahead_server):
    def count_accepted_tokens(salt):
        initial_count = get_accepted_count(lookahead_server)
        lookahead_server.get_chat_content("Why is the sky blue?", max_tokens=24, cache_salt=salt)
        return get_accepted_count(lookahead_server) - initial_count

    first, repeated, other = map(count_accepted_tokens, ["a", "a", "b"])
    assert other == first < repeated


def test_setting_shares_cache_across_keys_but_not_salts(lookahead_server):
    text = "A public preamble. " * 40
    assert lookahead_server.count_cached_tokens(text, "one", cache_salt="public") == 0
    assert (
        lookahead_server.count_cached_tokens(text, "two", {SCOPE_HEADER: "x"}, cache_salt="public")
        > 0
    )
    assert lookahead_server.count_cached_tokens(text, "two", cache_salt="private") == 0
