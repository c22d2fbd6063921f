import json

import pytest

from llm_core.errors import LLMServiceError
from llm_core.model_files.model_directory import SMOOTHQUANT_FILE, check_model
from llm_core.sizing.model_source import DirectorySource
from llm_core.sizing.quantization import CheckpointInfo, DeviceInfo, resolve_quantization_mode
from tests.support.servers import create_symlink_copy

X86, ARM = DeviceInfo("x86_64"), DeviceInfo("aarch64")
VOLTA, AMPERE, ADA, BLACKWELL = (DeviceInfo("cuda", capability) for capability in (70, 80, 89, 100))
AWQ = {"quantization_config": {"quant_method": "awq"}}
EXPERTS = {"text_config": {"num_local_experts": 8}}
SMOOTHQUANT = {"has_file": True}


@pytest.fixture
def create_checkpoint_info(tmp_path):
    def create_info(has_file=False, **config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / "model.safetensors").touch()
        if has_file:
            (tmp_path / SMOOTHQUANT_FILE).touch()
        return CheckpointInfo.from_directory(tmp_path)

    return create_info


@pytest.mark.parametrize(
    ("contents", "device", "expected"),
    [
        ({}, X86, "ifq"),
        ({}, AMPERE, "ifq"),
        (SMOOTHQUANT, X86, "smoothquant"),
        (SMOOTHQUANT, AMPERE, "smoothquant"),
        (SMOOTHQUANT, BLACKWELL, "ifq"),
        (SMOOTHQUANT, ARM, "none"),
        ({}, VOLTA, "none"),
        (AWQ, AMPERE, "none"),
        (EXPERTS, X86, "none"),
        (EXPERTS, AMPERE, "ifq"),
    ],
)
def test_auto_selects_supported_mode(create_checkpoint_info, contents, device, expected):
    assert resolve_quantization_mode("auto", create_checkpoint_info(**contents), device) == expected


@pytest.mark.parametrize(
    ("mode", "contents", "device", "reason"),
    [
        ("fp8", {}, X86, "needs an Ada or Hopper GPU.*there is none"),
        ("fp8", {}, AMPERE, "compute capability 8.0"),
        ("ifq", {}, VOLTA, "needs a Turing GPU"),
        ("ifq_nf4", {}, ARM, "this is aarch64"),
        ("ifq", AWQ, AMPERE, "quantized already"),
        ("ifq_nf4", EXPERTS, AMPERE, "mixture of experts"),
        ("smoothquant", {}, X86, "write it with `llmservice quantize"),
    ],
)
def test_unsupported_mode_is_rejected(create_checkpoint_info, mode, contents, device, reason):
    with pytest.raises(LLMServiceError, match=reason):
        resolve_quantization_mode(mode, create_checkpoint_info(**contents), device)


def test_fp8_is_supported_on_ada(create_checkpoint_info):
    assert resolve_quantization_mode("fp8", create_checkpoint_info(), ADA) == "fp8"


@pytest.mark.parametrize("has_index", [False, True])
def test_directory_with_only_smoothquant_file_requires_smoothquant_mode(
    tiny_directory, tmp_path, has_index
):
    directory = create_symlink_copy(tiny_directory, tmp_path)
    (directory / "model.safetensors").unlink()
    if has_index:
        index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
        (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    check_model(directory)
    assert (
        resolve_quantization_mode("auto", CheckpointInfo.from_directory(directory), X86)
        == "smoothquant"
    )
    for mode in ("none", "ifq"):
        with pytest.raises(LLMServiceError, match="use QUANTIZATION=smoothquant"):
            resolve_quantization_mode(mode, CheckpointInfo.from_directory(directory), X86)


def test_get_weight_bytes_reflects_quantization_mode(tiny_directory):
    embedding_parameters, linear_parameters = 2 * 49152 * 128, 2 * 128 * (256 + 128 + 3 * 256)
    model = DirectorySource(tiny_directory).read_model()
    for mode, bytes_per_weight in {"none": 2, "ifq": 1, "smoothquant": 1, "ifq_nf4": 5 / 8}.items():
        assert model.get_weight_bytes(mode) - 2 * embedding_parameters == pytest.approx(
            bytes_per_weight * linear_parameters, rel=0.1
        )
