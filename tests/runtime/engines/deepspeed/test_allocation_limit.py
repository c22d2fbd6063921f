"""A request that exceeds the free memory fails alone, instead of getting the engine OOM-killed."""

import resource

import pytest
import transformers

from llm_core.units import MIB
from llm_runtime import hardware
from llm_runtime.engines.interface import EngineRequest, PoolingOptions
from tests.runtime.engines.deepspeed.engine_harness import (
    VOCABULARY_SIZE,
    assert_matches_greedy_reference,
    build_prompt,
    build_request,
    create_engine_for_model,
    create_small_model,
    run_requests,
)

# With 4 heads, unfused attention computes 1 GiB of scores for this many tokens.
LONG_PROMPT = build_prompt(8192)


@pytest.fixture(autouse=True)
def _limit_free_memory(monkeypatch):
    monkeypatch.setattr(hardware, "get_free_memory", lambda utilization: 256 * MIB)
    original_limit = resource.getrlimit(resource.RLIMIT_DATA)
    yield
    assert resource.getrlimit(resource.RLIMIT_DATA) == original_limit


def assert_out_of_memory(result):
    (output,) = result.outputs
    assert "out of memory for this request; shorten it" in output.failure.message


@pytest.mark.parametrize(
    ("model_type", "config_values"), [("mamba", {"state_size": 256}), ("t5", {})]
)
def test_long_prompt_fails_while_other_completions_continue(model_type, config_values, tmp_path):
    model = create_small_model(model_type, **config_values)
    engine = create_engine_for_model(model, tmp_path, max_model_len=9000, batch_wait_timeout=0)
    requests = [build_request(prompt) for prompt in (build_prompt(9), LONG_PROMPT, build_prompt(5))]
    running, oversized, later = run_requests(engine, requests, steps_between=2)
    assert_out_of_memory(oversized)
    assert_matches_greedy_reference(model, requests[::2], [running, later])


def test_long_input_fails_while_other_embeddings_complete(tmp_path):
    config = transformers.MPNetConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=4,
        max_position_embeddings=9000,
    )
    engine = create_engine_for_model(transformers.AutoModel.from_config(config), tmp_path)
    # Each input of 1,024 tokens fits alone, but not in one pass with the others.
    prompts = [LONG_PROMPT, *(build_prompt(1024, seed) for seed in range(16))]
    requests = [
        EngineRequest(prompt, pooling=PoolingOptions(), id=index)
        for index, prompt in enumerate(prompts)
    ]
    oversized, *others = run_requests(engine, requests)
    assert_out_of_memory(oversized)
    assert [result.outputs[0].finish_reason for result in others] == ["stop"] * 16
