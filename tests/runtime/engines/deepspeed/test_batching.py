"""Scheduling limits, the KV cache, and the isolation of failed requests."""

import logging
import re

import pytest
import torch

from llm_core.errors import EngineError, ModelError, SettingError
from llm_runtime import hardware
from llm_runtime.engines import memory
from llm_runtime.engines.deepspeed import scheduler, sequences
from llm_runtime.engines.deepspeed.runners.paged import PagedRunner
from tests.runtime.engines.deepspeed.engine_harness import (
    assert_matches_greedy_reference,
    build_prompt,
    build_request,
    create_engine_for_model,
    create_small_model,
    load_engine_from_directory,
    run_requests,
)
from tests.support.tiny_models import compute_reference_logprobs, save_model

BYTES_PER_TOKEN = 1024  # two layers of keys and values, each 64 wide


@pytest.fixture(scope="module")
def model():
    return create_small_model("llama")


@pytest.fixture(scope="module")
def directory(model, tmp_path_factory):
    return save_model(model, tmp_path_factory.mktemp("llama"))


@pytest.fixture
def cache_of_96_tokens(monkeypatch):
    monkeypatch.setattr(memory, "get_available_host_memory", lambda **_: 96 * BYTES_PER_TOKEN)


def add_requests(engine, *requests):
    for request in requests:
        engine.add(engine.prepare(request))
    return requests


def run_step(engine):
    """Run one step, and return the ids of the requests that produced output."""
    return {output.id for output in engine.step().outputs}


def test_scheduler_admits_waiting_request_when_slot_is_freed(directory):
    engine = load_engine_from_directory(directory, max_batch_size=2, batch_wait_timeout=3600)
    a, b, c, d = add_requests(
        engine, *(build_request(build_prompt(5, n), 1 if n == 0 else 50) for n in range(4))
    )
    assert run_step(engine) == {a.id, b.id}
    assert run_step(engine) == run_step(engine) == {b.id, c.id}
    engine.abort(b.id)
    assert run_step(engine) == {c.id, d.id}
    for request in (a, c, d):
        engine.abort(request.id)
    assert engine.step().cache_usage == 0
    assert not engine.has_work()


def test_scheduler_delays_prefill_only_when_busy_and_until_timeout(directory, monkeypatch):
    now = 0
    monkeypatch.setattr(scheduler.time, "monotonic", lambda: now)
    engine = load_engine_from_directory(directory, batch_wait_timeout=10)
    (first,) = add_requests(engine, build_request(build_prompt(5), 50))
    assert run_step(engine) == {first.id}
    (second,) = add_requests(engine, build_request(build_prompt(6)))
    now = 9
    (third,) = add_requests(engine, build_request(build_prompt(7)))
    assert run_step(engine) == {first.id}
    now = 10
    assert run_step(engine) == {first.id, second.id, third.id}


def test_chunked_prefill_does_not_block_decoding(model, directory):
    engine = load_engine_from_directory(directory)
    short, _ = add_requests(
        engine, build_request(build_prompt(5), 50), build_request(build_prompt(900, seed=1))
    )
    assert run_step(engine) == {short.id}
    logprob_request = build_request(build_prompt(900), score_prompt=True)
    for _ in range(2):  # the prefix cache holds no logprobs, so the second run must bypass it
        (result,) = run_requests(engine, [logprob_request])
        actual = [entry.logprob for entry in result.outputs[0].prompt_logprobs]
        assert actual == pytest.approx(
            compute_reference_logprobs(model, build_prompt(900)), abs=2e-3
        )
        assert_matches_greedy_reference(model, [logprob_request], [result])


def test_next_conversation_turn_hits_prefix_cache(model, directory):
    engine = load_engine_from_directory(directory)
    (first,) = run_requests(engine, [build_request(build_prompt(40), 10)])
    requests = [
        build_request(build_prompt(40) + first.token_ids + [11]),
        build_request(build_prompt(40)[:32]),
    ]
    results = run_requests(engine, requests)
    assert [result.outputs[0].cached_tokens for result in [first, *results]] == [0, 48, 16]
    assert_matches_greedy_reference(model, requests, results)


@pytest.mark.usefixtures("cache_of_96_tokens")
@pytest.mark.parametrize("model_type", ["llama", "t5"])
@pytest.mark.parametrize("use_lookahead", [False, True])
def test_preempted_requests_finish_when_cache_is_full(tmp_path, model_type, use_lookahead):
    model = create_small_model(model_type)
    engine = create_engine_for_model(model, tmp_path, use_lookahead=use_lookahead)
    assert engine.info.context_length == 96
    requests = [build_request(build_prompt(20, seed), 76 - 9 * seed) for seed in range(4)]
    results = run_requests(engine, requests)
    assert_matches_greedy_reference(model, requests, results)
    assert [sum(output.prompt_tokens or 0 for output in result.outputs) for result in results] == [
        20
    ] * 4


@pytest.mark.usefixtures("cache_of_96_tokens")
def test_engine_rejects_max_model_len_beyond_cache_or_model_limit(directory):
    expected_message = (
        "out of memory, with .* GiB of weights .*200 tokens needs.*int8 or a smaller MAX_MODEL"
    )
    with pytest.raises(ModelError, match=expected_message):
        load_engine_from_directory(directory, max_model_len=200)
    with pytest.raises(SettingError, match="more than the model's context of 1024"):
        load_engine_from_directory(directory, max_model_len=1025)


def test_kv_cache_size_respects_memory_limit(directory, monkeypatch, caplog):
    with caplog.at_level(logging.INFO, "llm_runtime"):
        load_engine_from_directory(directory, max_batch_size=1024)
    assert "1.0 GiB of cache" in caplog.text
    monkeypatch.setattr(hardware, "get_memory_limit", lambda: 2**29)
    with pytest.raises(ModelError, match=r"on 0.50 GiB .* a higher memory limit"):
        load_engine_from_directory(directory)


def exhaust_memory(*_):
    torch.empty(2**60, dtype=torch.int8)


@pytest.mark.parametrize(
    ("fail", "message"),
    [(exhaust_memory, "out of memory"), (lambda: torch.zeros(1)[1], "failed on this .*IndexError")],
)
def test_forward_pass_error_fails_only_its_request(model, directory, monkeypatch, fail, message):
    forward = PagedRunner._forward

    def forward_and_fail(self, batch, chunks, logits_to_keep):
        logits = forward(self, batch, chunks, logits_to_keep)
        if any(chunk.id == failing_request.id and chunk.start > 22 for chunk in chunks):
            fail()
        return logits

    engine = load_engine_from_directory(directory)
    failing_request, *others = requests = [
        build_request(build_prompt(20, seed)) for seed in range(3)
    ]
    monkeypatch.setattr(PagedRunner, "_forward", forward_and_fail)
    failed, *results = run_requests(engine, requests)
    assert re.search(message, failed.outputs[-1].failure.message)
    assert len(failed.token_ids) == 4
    assert_matches_greedy_reference(model, others, results)


def test_logprobs_oom_fails_only_its_request(directory, monkeypatch):
    engine = load_engine_from_directory(directory)
    monkeypatch.setattr(sequences, "compute_logprobs", exhaust_memory)
    failed, other = run_requests(
        engine, [build_request(build_prompt(20)), build_request(build_prompt(21), logprobs=None)]
    )
    assert "out of memory" in failed.outputs[-1].failure.message
    assert len(other.token_ids) == 8
    assert engine.step().cache_usage == 0


def test_step_propagates_tensor_parallel_error(directory, monkeypatch):
    def raise_engine_error(*_):
        raise EngineError("a tensor-parallel pass failed")

    engine = load_engine_from_directory(directory)
    monkeypatch.setattr(PagedRunner, "run", raise_engine_error)
    with pytest.raises(EngineError):
        run_requests(engine, [build_request(build_prompt(5))])


def test_non_finite_values_do_not_affect_other_requests(tmp_path):
    model = create_small_model("llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[[0, 7]] = torch.inf  # padding is token 0
    engine = create_engine_for_model(model, tmp_path)
    concurrent_requests = [build_request(build_prompt(33)), build_request(build_prompt(36))]
    failed, *results = run_requests(
        engine, [build_request([*build_prompt(34), 7]), *concurrent_requests]
    )
    assert "DTYPE=bfloat16" in failed.outputs[0].failure.message
    # One shares the failed request's prefix, and the other reuses its blocks.
    later_requests = [build_request(build_prompt(34)), build_request(build_prompt(3))]
    assert_matches_greedy_reference(
        model, concurrent_requests + later_requests, results + run_requests(engine, later_requests)
    )


def test_seeded_completion_is_independent_of_batch_and_drafts(directory):
    def build_sampled_request(seed):
        return build_request(
            build_prompt(12), 40, temperature=1.0, top_k=50, seed=seed, presence_penalty=0.5
        )

    (alone,) = run_requests(load_engine_from_directory(directory), [build_sampled_request(1)])
    engine = load_engine_from_directory(directory, use_lookahead=True)
    other, same, unseeded = run_requests(
        engine, [build_sampled_request(2), build_sampled_request(1), build_sampled_request(None)]
    )
    (drafted,) = run_requests(engine, [build_sampled_request(1)])
    assert alone.token_ids == same.token_ids == drafted.token_ids
    assert len(drafted.outputs) < 20
    assert alone.token_ids not in (other.token_ids, unseeded.token_ids)


def test_stop_token_inside_draft_ends_completion(directory):
    engine = load_engine_from_directory(directory, use_lookahead=True)
    (complete,) = run_requests(engine, [build_request(build_prompt(12), 30)])
    stop_token_id = complete.token_ids[20]
    (stopped,) = run_requests(
        engine, [build_request(build_prompt(12), 30, stop_token_ids=(stop_token_id,))]
    )
    assert stopped.token_ids == complete.token_ids[: complete.token_ids.index(stop_token_id) + 1]
    assert (stopped.outputs[-1].finish_reason, complete.outputs[-1].finish_reason) == (
        "stop",
        "length",
    )
    assert len(stopped.outputs) < len(stopped.token_ids)


def test_draft_history_is_isolated_by_cache_salt(directory):
    engine = load_engine_from_directory(directory, use_lookahead=True)

    def count_steps(salt):
        salted = build_request(build_prompt(12), 30, temperature=1.0, seed=1)
        salted.cache_salt = salt
        return len(run_requests(engine, [salted])[0].outputs)

    first, repeated, other = map(count_steps, ["a", "a", "b"])
    assert other == first > repeated
