"""PEFT adapters, compared with the models that PEFT merges them into."""

from collections import defaultdict

import pytest
import torch

from llm_core.errors import ModelError
from llm_runtime.engines.interface import AdapterRef
from tests.runtime.engines.deepspeed.engine_harness import (
    CollectedOutputs,
    assert_matches_greedy_reference,
    build_prompt,
    build_request,
    compute_reference_logprobs,
    create_engine_for_model,
    create_small_model,
    run_requests,
)
from tests.runtime.engines.deepspeed.lora_adapters import save_random_adapter

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def test_engine_batches_several_adapters_with_base_model(tmp_path):
    base = create_small_model("llama")
    options = {
        "plain": {"target_modules": ["q_proj", "lm_head"]},
        "uneven": {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        "stabilized": {"use_rslora": True},
    }
    models = {
        name: save_random_adapter(base, tmp_path / name, **lora_options)
        for name, lora_options in options.items()
    }
    engine = create_engine_for_model(
        base, tmp_path / "base", adapters=[tmp_path / name for name in options]
    )
    for _ in range(2):  # the same prompt: adapters must not share cached blocks
        requests = [
            build_request(build_prompt(40), adapter=name and tmp_path / name)
            for name in [*models, None]
        ]
        results = run_requests(engine, requests)
        for model, request, result in zip([*models.values(), base], requests, results, strict=True):
            assert_matches_greedy_reference(model, [request], [result])
    assert len({tuple(result.token_ids) for result in results}) == 4


def test_running_request_finishes_on_adapter_that_was_overwritten(tmp_path):
    base = create_small_model("llama")
    engine = create_engine_for_model(base, tmp_path / "base")
    models, requests, results = [], [], defaultdict(CollectedOutputs)
    for _ in range(4):
        models.append(save_random_adapter(base, tmp_path / "sql"))
        requests.append(request := build_request(build_prompt(40), 12, adapter=tmp_path / "sql"))
        engine.load_adapter(request.adapter)
        engine.add(engine.prepare(request))
        for output in engine.step().outputs:
            results[output.id].outputs.append(output)
    while engine.has_work():
        for output in engine.step().outputs:
            results[output.id].outputs.append(output)
    for model, request in zip(models, requests, strict=True):
        assert_matches_greedy_reference(model, [request], [results[request.id]])
    with pytest.raises(ModelError, match="have changed"):
        engine.load_adapter(AdapterRef("sql", str(tmp_path / "sql"), "stale"))


@pytest.mark.parametrize("model_type", ["gpt2", "t5", "rwkv"])
def test_adapter_matches_merged_model_in_other_architectures(model_type, tmp_path):
    base = create_small_model(model_type)
    model = save_random_adapter(base, tmp_path / "sql")
    engine = create_engine_for_model(base, tmp_path / "base", adapters=[tmp_path / "sql"])
    requests = [build_request(build_prompt(20), adapter=tmp_path / "sql")]
    assert_matches_greedy_reference(model, requests, run_requests(engine, requests))


def test_adapter_applies_to_int8_base_model(tmp_path):
    base = create_small_model("llama")
    model = save_random_adapter(base, tmp_path / "sql")
    engine = create_engine_for_model(
        base, tmp_path / "base", adapters=[tmp_path / "sql"], ds_dtype="int8"
    )
    (result,) = run_requests(
        engine, [build_request(build_prompt(20), 30, adapter=tmp_path / "sql")]
    )
    adapted_error, base_error = (
        (
            compute_reference_logprobs(reference, build_prompt(20), result.token_ids)[
                range(30), result.token_ids
            ]
        )
        .sub(torch.tensor(result.logprobs))
        .abs()
        .mean()
        for reference in (model, base)
    )
    assert adapted_error < base_error / 4


@pytest.mark.parametrize(
    ("options", "config_overrides", "message"),
    [
        ({"use_dora": True}, {}, "use_dora; merge it first"),
        ({"init_lora_weights": "pissa"}, {}, "pissa; merge it first"),
        ({"modules_to_save": ["lm_head"]}, {}, "lm_head.weight; merge it first"),
        ({"target_modules": ["embed_tokens"]}, {}, "lora_embedding_A; merge it first"),
        ({}, {"num_hidden_layers": 3}, "another model: this one has no model.layers.2"),
        ({}, {"intermediate_size": 64}, "another model"),
    ],
)
def test_engine_rejects_unsupported_or_mismatched_adapter(
    tmp_path, options, config_overrides, message
):
    save_random_adapter(
        create_small_model("llama", **config_overrides), tmp_path / "sql", **options
    )
    with pytest.raises(ModelError, match=message):
        create_engine_for_model(
            create_small_model("llama"), tmp_path / "base", adapters=[tmp_path / "sql"]
        )
