"""Every mode of both engines, served on a GPU and compared with transformers."""

import json
import shutil
from typing import NamedTuple

import pytest
import torch

from llm_runtime.quantization.quantize import quantize_model
from tests.gpu.reference import (
    COMPLETION_LENGTH,
    MAX_ROUNDING_ERROR,
    build_prompt,
    complete_concurrently,
    compute_completion_error,
    measure_prompt_error,
)
from tests.support.tiny_models import load_reference_model, save_adapter, stream_completion

pytestmark = pytest.mark.gpu

PROMPTS = [build_prompt(length, seed=length) for length in (1, 7, 16, 33, 100, 257, 600)]


class Mode(NamedTuple):
    variables: dict
    max_error: float = MAX_ROUNDING_ERROR
    has_adapter: bool = False
    vllm_flags: tuple = ()


MODES = {
    "default": Mode({}),
    "eager": Mode({"ENFORCE_EAGER": "1", "DTYPE": "float16"}),
    "compiled": Mode({"ENFORCE_EAGER": "0"}),
    "spawned-rank": Mode({"USE_LOOKAHEAD": "1"}, vllm_flags=("--distributed-executor-backend=mp",)),
    "lora": Mode({}, has_adapter=True),
    "ifq": Mode({"QUANTIZATION": "ifq"}, 0.08, has_adapter=True),
    "ifq-compiled": Mode({"QUANTIZATION": "ifq", "ENFORCE_EAGER": "0"}, 0.08),
    "ifq_nf4": Mode({"QUANTIZATION": "ifq_nf4"}, 0.5),
    "fp8": Mode({"QUANTIZATION": "fp8"}, 0.3),
    "smoothquant": Mode({"QUANTIZATION": "smoothquant"}, 0.15),
    "lookahead": Mode({"USE_LOOKAHEAD": "1"}),
    "lookahead-lora": Mode({"USE_LOOKAHEAD": "1"}, has_adapter=True),
    "lookahead-eager": Mode({"USE_LOOKAHEAD": "1", "ENFORCE_EAGER": "1"}),
    # With this flag the drafts have fixed lengths, as they do on GPUs other than Hopper.
    "lookahead-fixed": Mode(
        {"USE_LOOKAHEAD": "1"}, vllm_flags=("--attention-backend=TRITON_ATTN",)
    ),
    "deepspeed": Mode({"ENGINE": "deepspeed"}, has_adapter=True),
    "deepspeed-int8": Mode({"ENGINE": "deepspeed", "DS_DTYPE": "int8"}, 0.08),
    "deepspeed-lookahead": Mode({"ENGINE": "deepspeed", "USE_LOOKAHEAD": "1"}),
}


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in MODES],
)
def mode(request):
    if request.param == "fp8" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    return MODES[request.param]


@pytest.fixture(scope="module")
def reference(model_directory):
    return load_reference_model(model_directory)


@pytest.fixture(scope="module")
def adapter(model_directory, tmp_path_factory):
    """The adapter's directory, and the model with the adapter merged."""
    directory = tmp_path_factory.mktemp("adapters") / "tuned"
    base = str(model_directory)
    return directory, save_adapter(
        load_reference_model(model_directory), directory, seed=1, base=base, scale=0.07
    )


@pytest.fixture(scope="module")
def server(mode, model_directory, adapter, start_server, tmp_path_factory):
    directory = model_directory
    if mode.variables.get("QUANTIZATION") == "smoothquant":
        directory = shutil.copytree(directory, tmp_path_factory.mktemp("smoothquant") / "model")
        quantize_model(directory, None, lambda *_: None, trust_remote_code=False)
    variables = mode.variables | ({"ADAPTERS": f"tuned={adapter[0]}"} if mode.has_adapter else {})
    with start_server(directory, *mode.vllm_flags, **variables) as server:
        yield server


def test_prompt_logprobs_match_transformers(mode, server, reference, adapter):
    assert measure_prompt_error(server, reference) < mode.max_error
    if mode.has_adapter:
        adapted = adapter[1]
        assert measure_prompt_error(server, adapted, model="tuned") < mode.max_error
        assert measure_prompt_error(server, adapted) > 2 * mode.max_error


def test_greedy_completions_match_transformers(mode, server, reference, adapter):
    name, reference = ("tuned", adapter[1]) if mode.has_adapter else (None, reference)
    for _ in range(2):  # the second time with cached prefixes, and with drafts from the first
        completions = complete_concurrently(server, PROMPTS, temperature=0, model=name)
        assert compute_completion_error(reference, PROMPTS, completions) < mode.max_error
    for prompt, (token_ids, _) in zip(PROMPTS, completions, strict=True):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + token_ids])).logits[0, len(prompt) - 1 : -1]
        gaps = logits.amax(-1) - logits[range(COMPLETION_LENGTH), token_ids]
        assert gaps.mean() < mode.max_error
    if "USE_LOOKAHEAD" in mode.variables:
        accepted_count = server.get_metric("lookahead_accepted_tokens_total")
        assert 0 < accepted_count <= server.get_metric("lookahead_drafted_tokens_total")


def test_sampled_completions_match_transformers(mode, server, reference):
    prompts = [PROMPTS[3]] * 8
    completions = complete_concurrently(server, prompts, temperature=1, top_p=0.95)
    assert compute_completion_error(reference, prompts, completions) < mode.max_error
    assert len({tuple(token_ids) for token_ids, _ in completions}) == len(prompts)


def test_seed_reproduces_sampled_completion(server):
    # The prompt is shorter than a cache block, so only drafts can differ between the runs.
    def complete(seed):
        fields = {"max_tokens": 8, "temperature": 0.3, "seed": seed}
        return stream_completion(server, build_prompt(9, seed=1), **fields)[0]

    first = complete(1)
    assert [complete(1), complete(1)] == [first, first]
    assert complete(2) != first


def test_json_schema_constrains_completion(mode, server):
    if mode.variables.get("ENGINE") == "deepspeed":
        pytest.skip("the DeepSpeed engine has no structured output")
    properties = {"color": {"enum": ["red", "green"]}, "is_valid": {"type": "boolean"}}
    schema = {"type": "object", "properties": properties, "required": list(properties)}
    response_format = {"type": "json_schema", "json_schema": {"name": "test", "schema": schema}}
    for temperature in (0, 0, 1):
        text = server.get_chat_content(
            max_tokens=64, temperature=temperature, response_format=response_format
        )
        assert json.loads(text).keys() == properties.keys()
        assert json.loads(text)["color"] in properties["color"]["enum"]
