"""Each architecture under continuous batching, compared with plain transformers."""

import json

import pytest
import torch
import transformers

from llm_core.errors import ModelError, RequestError, SettingError
from llm_runtime.engines.deepspeed.capacity import resolve_context_length
from llm_runtime.engines.interface import EngineRequest, PoolingOptions
from tests.runtime.engines.deepspeed.engine_harness import (
    assert_matches_greedy_reference,
    build_prompt,
    build_request,
    compute_reference_logprobs,
    create_engine_for_model,
    create_small_model,
    load_engine_from_directory,
    run_requests,
)

PAGED_MODEL_TYPES = ["llama", "mistral", "gemma2", "gpt2", "mpt", "bloom", "falcon", "t5"]
SEQUENTIAL_MODEL_TYPES = ["rwkv", "mamba", "bart"]
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 16, "long_factor": [2.0] * 16}
REMOTE_CODE = """
import transformers

class Config(transformers.LlamaConfig):
    model_type = "novel"

class Model(transformers.LlamaForCausalLM):
    config_class = Config

open({!r}, "w").close()
"""


def build_mixed_requests():
    lengths = [(40, 12), (1, 5), (17, 20), (16, 1), (70, 9)]
    return [build_request(build_prompt(length), max_tokens) for length, max_tokens in lengths]


@pytest.mark.latest_transformers
@pytest.mark.parametrize("model_type", PAGED_MODEL_TYPES + SEQUENTIAL_MODEL_TYPES)
def test_greedy_completions_match_transformers(model_type, tmp_path):
    model = create_small_model(model_type)
    if model_type == "gemma2":
        model.set_attn_implementation("eager")  # the only implementation with logit soft-capping
    engine = create_engine_for_model(model, tmp_path, max_batch_size=4, batch_wait_timeout=0)
    for steps_between in (0, 2):
        requests = build_mixed_requests()
        assert_matches_greedy_reference(
            model, requests, run_requests(engine, requests, steps_between=steps_between)
        )


@pytest.mark.parametrize("model_type", PAGED_MODEL_TYPES)
def test_lookahead_preserves_tokens_and_logprobs(model_type, tmp_path):
    engine = create_engine_for_model(create_small_model(model_type), tmp_path, use_lookahead=True)
    first = run_requests(engine, build_mixed_requests())
    # The first completions now supply correct drafts.
    repeated = run_requests(engine, build_mixed_requests())
    assert [result.token_ids for result in repeated] == [result.token_ids for result in first]
    for result, earlier in zip(repeated, first, strict=True):
        assert result.logprobs == pytest.approx(earlier.logprobs, abs=2e-3)
    assert any(len(output.token_ids) > 2 for result in repeated for output in result.outputs)


@pytest.mark.parametrize(
    ("model_type", "config_values", "context_length"),
    [
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}, 4096),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}, 1024),
        ("phi3", {"original_max_position_embeddings": 256, "rope_parameters": LONG_ROPE}, 256),
        ("mpt", {}, 128),
        ("gpt2", {"n_positions": 64}, 64),
        ("t5", {"n_positions": 512}, 2048),
        ("rwkv", {}, 2048),
        ("rwkv", {"context_length": 8192}, 8192),
        ("bart", {"max_position_embeddings": 96}, 96),
    ],
)
def test_resolve_context_length_defaults_to_model_limit(model_type, config_values, context_length):
    assert (
        resolve_context_length(create_small_model(model_type, **config_values).config, None)
        == context_length
    )


@pytest.mark.parametrize("model_type", ["bert", "data2vec-text", "mpnet", "xlm-roberta-xl"])
def test_encoder_context_length_matches_position_table(model_type):
    config_values = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        model_type, vocab_size=256, max_position_embeddings=32, **config_values
    )
    model, context_length = (
        transformers.AutoModel.from_config(config),
        resolve_context_length(config, None),
    )
    assert (
        model(torch.tensor([build_prompt(context_length)])).last_hidden_state.shape[1]
        == context_length
    )
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.tensor([build_prompt(context_length + 1)]))


def test_engine_rejects_lookahead_for_recurrent_model(tmp_path):
    with pytest.raises(SettingError, match="USE_LOOKAHEAD"):
        create_engine_for_model(create_small_model("rwkv"), tmp_path, use_lookahead=True)


def test_completion_fills_context_while_batched_with_prefill(tmp_path):
    model = create_small_model("mpt")  # its bias table has only context_length entries
    requests = [build_request(build_prompt(120), 8), build_request(build_prompt(6), 3)]
    engine = create_engine_for_model(model, tmp_path, batch_wait_timeout=0)
    assert_matches_greedy_reference(
        model, requests, run_requests(engine, requests, steps_between=6)
    )


def test_encoder_decoder_counts_prompt_tokens_and_rejects_prompt_logprobs(tmp_path):
    engine = create_engine_for_model(create_small_model("t5"), tmp_path)
    (result,) = run_requests(engine, [build_request(build_prompt(9))])
    assert result.outputs[0].prompt_tokens == 9
    with pytest.raises(RequestError, match="encoder-decoder"):
        engine.prepare(build_request(build_prompt(9), score_prompt=True))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "t5", "rwkv"])
def test_int8_logprobs_approximate_float32(model_type, tmp_path):
    model = create_small_model(model_type)
    engine = create_engine_for_model(model, tmp_path, ds_dtype="int8", dtype=None)
    (result,) = run_requests(engine, [build_request(build_prompt(20), 30)])
    expected = compute_reference_logprobs(model, build_prompt(20), result.token_ids)[
        range(30), result.token_ids
    ]
    assert 1e-3 < (expected - torch.tensor(result.logprobs)).abs().mean() < 0.2


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_16_bit_logprobs_approximate_float32(dtype, tolerance, tmp_path):
    model = create_small_model("llama")
    (result,) = run_requests(
        create_engine_for_model(model, tmp_path, ds_dtype=dtype),
        [build_request(build_prompt(20), 30)],
    )
    expected = compute_reference_logprobs(model, build_prompt(20), result.token_ids)[
        range(30), result.token_ids
    ]
    assert tolerance / 100 < (expected - torch.tensor(result.logprobs)).abs().mean() < tolerance


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    model, directory, marker_path = (
        create_small_model("llama"),
        tmp_path / "novel",
        tmp_path / "ran",
    )
    model.save_pretrained(directory)
    (directory / "own.py").write_text(REMOTE_CODE.format(str(marker_path)))
    config = json.loads((directory / "config.json").read_text()) | {"model_type": "novel"}
    config["auto_map"] = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (directory / "config.json").write_text(json.dumps(config))

    with pytest.raises(ModelError, match="TRUST_REMOTE_CODE=1"):
        load_engine_from_directory(directory)
    assert not marker_path.exists()
    requests = build_mixed_requests()
    assert_matches_greedy_reference(
        model,
        requests,
        run_requests(load_engine_from_directory(directory, trust_remote_code=True), requests),
    )
    assert marker_path.exists()


def test_load_error_identifies_outdated_remote_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.syspath_prepend(tmp_path / "m")
    (tmp_path / "old.py").write_text("from transformers import LongGone")
    config = {"model_type": "outdated", "auto_map": {"AutoConfig": "old.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ModelError, match="its own code may not run on this version"):
        load_engine_from_directory(tmp_path, trust_remote_code=True)


def save_embedding_model(directory, modules, pooling, **config_overrides):
    torch.manual_seed(0)
    config_values = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.XLMRobertaConfig(
        vocab_size=256, intermediate_size=32, **config_values, **config_overrides
    )
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(directory)
    if modules:
        module_entries = [
            {"type": f"sentence_transformers.models.{name}", "path": name} for name in modules
        ]
        (directory / "modules.json").write_text(json.dumps(module_entries))
        (directory / "Pooling").mkdir()
        (directory / "Pooling/config.json").write_text(json.dumps(pooling))
    return model


@pytest.mark.parametrize(
    ("modules", "pooling", "pooling_function"),
    [
        ([], None, lambda states: states[0] / states[0].norm()),
        (
            ["Transformer", "Pooling"],
            {"pooling_mode_mean_tokens": True},
            lambda states: states.mean(0),
        ),
        (["Transformer", "Pooling"], {"pooling_mode_cls_token": True}, lambda states: states[0]),
        (["Transformer", "Pooling"], {"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_embedding_runner_applies_configured_pooling(tmp_path, modules, pooling, pooling_function):
    model = save_embedding_model(tmp_path, modules, pooling)
    engine = load_engine_from_directory(tmp_path)
    lengths = [3, 5, engine.info.context_length]
    requests = [
        EngineRequest(build_prompt(length), pooling=PoolingOptions(), id=length)
        for length in lengths
    ]
    for request, result in zip(requests, run_requests(engine, requests), strict=True):
        actual = torch.frombuffer(bytearray(result.outputs[0].embedding), dtype=torch.float32)
        expected = pooling_function(model(torch.tensor([request.token_ids])).last_hidden_state[0])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_embedding_is_truncated_only_to_supported_dimensions(tmp_path):
    save_embedding_model(tmp_path, [], None, matryoshka_dimensions=[8])
    engine = load_engine_from_directory(tmp_path)
    (result,) = run_requests(engine, [EngineRequest(build_prompt(4), pooling=PoolingOptions(8))])
    vector = torch.frombuffer(bytearray(result.outputs[0].embedding), dtype=torch.float32)
    assert (len(vector), vector.norm()) == (8, pytest.approx(1))
    with pytest.raises(RequestError, match="9 dimensions"):
        engine.prepare(EngineRequest(build_prompt(4), pooling=PoolingOptions(9)))


@pytest.mark.parametrize(
    ("modules", "pooling", "message"),
    [
        (["Transformer", "Pooling", "Dense"], {"pooling_mode": "mean"}, "Dense"),
        (
            ["Transformer", "Pooling"],
            {"pooling_mode_weightedmean_tokens": True},
            "one pooling mode",
        ),
    ],
)
def test_engine_rejects_unsupported_pooling(tmp_path, modules, pooling, message):
    save_embedding_model(tmp_path, modules, pooling)
    with pytest.raises(ModelError, match=message):
        load_engine_from_directory(tmp_path)
