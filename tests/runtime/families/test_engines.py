"""Every family on both real engines, compared with the reference implementation."""

import json
import re
from statistics import fmean

import pytest

from llm_runtime.quantization.quantize import quantize_model
from tests.runtime.families import reference, source_checkpoints
from tests.runtime.families.engine_harness import COMPLETION_LENGTH, run_jobs
from tests.runtime.families.source_checkpoints import (
    CONTEXT_LENGTH,
    PROMPT_LENGTHS,
    TOKEN_IDS,
    TRAINED_LENGTH,
)

PROMPTS = [TOKEN_IDS[:length] for length in PROMPT_LENGTHS]
LONG_CONTEXT_SETTINGS = {"MAX_MODEL_LEN": str(CONTEXT_LENGTH)}
# One for each engine code path. `test_loading.py` covers the variants that share a path.
FAMILIES = [
    "baichuan-7b",
    "baichuan2-13b",
    "qwen",
    "chatglm2-32k",
    "chatglm3",
    "internlm",
    "aquila",
]
ADAPTED_FAMILIES = ["baichuan2-13b", "qwen", "chatglm3"]


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    return {
        name: (root / name, source_checkpoints.write_adapter(name, root / name))
        for name in ADAPTED_FAMILIES
    }


def write_smoothquant_checkpoint(directory):
    """Write a SmoothQuant checkpoint and delete the original weights, as users do."""
    source_checkpoints.write_checkpoint("baichuan2-13b", directory)
    quantize_model(directory, None, lambda *_: None, trust_remote_code=False)
    for path in directory.glob("pytorch_model*"):
        path.unlink()
    return directory


def write_unknown_architecture(directory):
    path = source_checkpoints.write_checkpoint("aquila", directory) / "config.json"
    names = {"model_type": "novel", "architectures": ["NovelForCausalLM"]}
    source_checkpoints.write_json(path, json.loads(path.read_text()) | names)
    return directory


@pytest.fixture(scope="module", params=["vllm", "deepspeed"])
def results(request, get_checkpoint_directory, adapters, tmp_path_factory):
    def build_job(name, **settings):
        return {
            "directory": get_checkpoint_directory(name),
            "prompts": PROMPTS,
            "settings": LONG_CONTEXT_SETTINGS | settings,
        }

    work_directory = tmp_path_factory.mktemp("runs")
    jobs = {name: build_job(name) for name in FAMILIES}
    for name in ADAPTED_FAMILIES:
        jobs[name]["adapter"] = adapters[name][0]
    if request.param == "deepspeed":
        jobs["chatglm3 ifq"] = build_job("chatglm3", DS_DTYPE="int8")
    else:
        jobs["chatglm3 ifq"] = build_job("chatglm3", QUANTIZATION="ifq")
        jobs["qwen ifq_nf4"] = build_job("qwen", QUANTIZATION="ifq_nf4")
        smoothquant = build_job("baichuan2-13b", QUANTIZATION="smoothquant")
        jobs["baichuan2-13b smoothquant"] = smoothquant | {
            "directory": write_smoothquant_checkpoint(work_directory / "smoothed")
        }
    jobs["lookahead"] = build_job("qwen", USE_LOOKAHEAD="1")
    jobs["trained length"] = {
        "directory": get_checkpoint_directory("qwen"),
        "prompts": [TOKEN_IDS[:8]],
    }
    jobs["other family adapter"] = build_job("baichuan-7b") | {"adapter": adapters["qwen"][0]}
    jobs["remote code"] = build_job("aquila") | {
        "directory": write_unknown_architecture(work_directory / "novel")
    }
    return run_jobs(request.param, jobs, work_directory)


def compute_logprob_errors(result, name, weights=None, *, adapted=False):
    """Compute the absolute logprob error of each prompt token and generated token."""
    assert "error" not in result, result["error"]
    errors = []
    for completion in (
        completion for completion in result["completions"] if completion["adapted"] == adapted
    ):
        token_ids = completion["token_ids"]
        expected = reference.compute_logprobs(
            name, token_ids, len(token_ids) - COMPLETION_LENGTH, weights
        )
        errors += [abs(a - b) for a, b in zip(completion["logprobs"], expected, strict=True)]
    return errors


@pytest.mark.parametrize("name", FAMILIES)
def test_family_logprobs_match_reference(results, name):
    assert max(compute_logprob_errors(results[name], name)) < 1e-3


@pytest.mark.parametrize("name", ADAPTED_FAMILIES)
def test_adapter_for_original_modules_matches_merged_reference(results, adapters, name):
    assert max(compute_logprob_errors(results[name], name, adapters[name][1], adapted=True)) < 1e-3
    assert max(compute_logprob_errors(results[name], name, adapted=True)) > 0.5


def test_adapter_for_other_family_is_rejected(results):
    assert "transformer.h." in results["other family adapter"]["error"]


def test_unknown_architecture_error_names_trust_remote_code(results):
    assert re.search("(?i)novel.*TRUST_REMOTE_CODE=1", results["remote code"]["error"])


def test_quantized_logprob_error_is_within_limit(results):
    limits = {"chatglm3 ifq": 0.1, "qwen ifq_nf4": 0.8, "baichuan2-13b smoothquant": 0.1}
    for job in limits.keys() & results.keys():
        assert 1e-3 < fmean(compute_logprob_errors(results[job], job.split()[0])) < limits[job], job


def test_lookahead_preserves_dynamic_ntk_positions(results):
    assert max(compute_logprob_errors(results["lookahead"], "qwen")) < 1e-3


def test_qwen_context_defaults_to_trained_length(results):
    assert max(compute_logprob_errors(results["trained length"], "qwen")) < 1e-3
    assert results["trained length"]["context_length"] == TRAINED_LENGTH
    assert {results[name]["context_length"] for name in FAMILIES} == {CONTEXT_LENGTH}
