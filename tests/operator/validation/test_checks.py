"""Errors and warnings for specs that pass schema validation."""

import pytest

from llm_operator.errors import SpecError
from llm_operator.manifests.runtime_settings import resolve_runtime_settings
from llm_operator.validation.checks import find_misspelled_settings
from tests.operator.manifest_builders import (
    API_KEYS,
    PVC_SOURCE,
    build_env,
    build_llm_service,
    build_model_objects,
    parse_service,
)

SECRET = {"secretKeyRef": {"name": "settings", "key": "value"}}
TWO_GPUS = {"count": 2}

INVALID_SPECS = {
    "an unknown short image name": (
        {"image": "angel-vlm"},
        "angel-vlm is not an image .* use angel-vllm, angel-deepspeed or a full",
    ),
    "GPUs under resources": (
        {"resources": {"limits": {"nvidia.com/gpu": 1}}},
        "move nvidia.com/gpu to spec.gpu.count",
    ),
    "a bad value": ({"env": build_env(MAX_MODEL_LEN="4k")}, "MAX_MODEL_LEN=4k is not allowed"),
    "an empty list of keys": ({"env": [{"name": "OPENAI_API_KEYS"}]}, "OPENAI_API_KEYS is empty"),
    "a bad flag": ({"args": ["--num-gpu=2"]}, "did you mean --num-gpus"),
    "a bad flag in the command": ({"command": ["run", "--dtype", "int3"]}, "--dtype=int3 is not"),
    "a bad value by reference": (
        {"env": build_env(MODE="int8", QUANTIZATION="$(MODE)")},
        "QUANTIZATION=int8 is not allowed",
    ),
    "an escaped reference": ({"args": ["--seed=$$(SEED)"]}, r"--seed=\$\(SEED\) is not allowed"),
    "exponential references": (
        {"env": build_env(V0="x", **{f"V{n + 1}": f"$(V{n})$(V{n})" for n in range(200)})},
        "references expand to over 2 MiB",
    ),
    "DeepSpeed's setting": ({"env": build_env(DS_DTYPE="int8")}, "a setting of angel-deepspeed"),
    "vLLM's setting": (
        {"image": "r.example/angel-deepspeed-cpu:1", "env": build_env(QUANTIZATION="ifq")},
        "a setting of angel-vllm",
    ),
    "too few GPUs": (
        {"gpu": TWO_GPUS, "env": build_env(TP="2", WORKER_NUM="2")},
        "TP × WORKER_NUM needs 4 GPUs in each pod, not 2",
    ),
    "too few GPUs in a group": (
        {"gpu": TWO_GPUS, "nodes": 2, "args": ["--num-gpus=8"]},
        "needs 4 GPUs in each pod, not 2",
    ),
    "DeepSpeed across nodes": ({"image": "angel-deepspeed", "nodes": 2}, "a setting of angel-vllm"),
    "a group by variable": ({"env": build_env(NUM_NODES="2")}, "NUM_NODES is set by spec.nodes"),
    "another port": ({"args": ["--port=80"]}, "LISTEN_PORT is set by spec.port"),
    "a port from a Secret": (
        {"env": [{"name": "LISTEN_PORT", "valueFrom": SECRET}]},
        "LISTEN_PORT is set by spec.port",
    ),
    "two key directories": (
        {"apiKeys": API_KEYS, "env": build_env(API_KEYS_DIR="/tmp")},
        "API_KEYS_DIR is set by spec.apiKeys",
    ),
    "two lists of adapters": (
        {
            "model": {**PVC_SOURCE, "adapters": [{"name": "a", "path": "a"}]},
            "args": ["--adapter=b=/b"],
        },
        "ADAPTERS is set by spec.model.adapters",
    ),
}
VALID_SPECS = {
    "a value that only the kubelet knows": {
        "env": [{"name": "TP", "valueFrom": SECRET}, *build_env(WORKER_NUM="$(TP)")],
        "args": ["--seed", "$(FROM_ENV_FROM)", "--max-model-len=$(TP)", "--use-lookahead"],
    },
    "many unclosed references": {"env": build_env(TEXT="$(" * 500_000)},
    "a custom command's arguments": {"command": ["vllm"], "args": ["serve", "--tp=9"]},
    "either engine in a custom image": {
        "image": "mine:1",
        "env": build_env(DS_DTYPE="int8"),
    },
    "every GPU of a group": {"gpu": TWO_GPUS, "nodes": 2, "env": build_env(TP="4")},
    "the same port twice": {"env": build_env(LISTEN_PORT="8501")},
    "settings that no spec field sets": {"args": ["--adapter=a=/data/model/a", "--api-keys=k"]},
}


@pytest.mark.parametrize(("spec", "expected_message"), INVALID_SPECS.values(), ids=INVALID_SPECS)
def test_invalid_spec_is_rejected_with_cause(spec, expected_message):
    with pytest.raises(SpecError, match=expected_message):
        build_model_objects(**spec)


@pytest.mark.parametrize("spec", VALID_SPECS.values(), ids=VALID_SPECS)
def test_valid_spec_is_accepted(spec):
    assert "Service" in build_model_objects(**spec)


def test_runtime_settings_expand_variable_references():
    spec = {"env": build_env(N="3", TP="$(N)", SEED="1"), "args": ["--seed", "$(N)$(N)"]}
    settings = resolve_runtime_settings(
        parse_service(build_llm_service(image="angel-deepspeed", **spec)).spec
    )
    assert (settings.engine, settings.num_gpus, settings.seed) == ("deepspeed", 3, 33)


def test_spec_error_does_not_leak_api_key():
    with pytest.raises(SpecError) as error:
        build_model_objects(args=["--api-keys", "first", "hunter2"])
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "suggestion"),
    [
        ("QUANTISATION", "QUANTIZATION"),
        ("QUANTIZATOIN", "QUANTIZATION"),
        ("OPENAI_API_KEY", "OPENAI_API_KEYS"),
        ("WORKERS_NUM", "WORKER_NUM"),
        ("max-model-len", "MAX_MODEL_LEN"),
        ("tp", "TP"),
    ],
)
def test_misspelled_setting_gets_suggestion(name, suggestion):
    assert find_misspelled_settings(
        parse_service(build_llm_service(env=build_env(**{name: "1"}))).spec
    ) == [f"{name} is not a setting, and has no effect. Did you mean {suggestion}?"]


def test_unrelated_variables_and_custom_commands_get_no_suggestion():
    env = build_env(TZ="UTC", TP="1", HF_HOME="/tmp", MODEL_DIR="/a", MAX_MODEL_LENGTH="1")
    assert find_misspelled_settings(parse_service(build_llm_service(env=env)).spec) == []
    custom = build_llm_service(command=["vllm"], env=build_env(QUANTISATION="awq"))
    assert find_misspelled_settings(parse_service(custom).spec) == []
