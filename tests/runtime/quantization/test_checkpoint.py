import json
import random
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from llm_core.errors import ModelError
from llm_core.model_files.model_directory import SMOOTHQUANT_FILE
from llm_runtime.quantization import checkpoint
from tests.support.servers import create_symlink_copy

LAYER = "model.layers.1.self_attn.k_proj"


@pytest.fixture
def directory(tiny_directory, tmp_path):
    return create_symlink_copy(tiny_directory, tmp_path)


def rewrite_safetensors(path, modify_tensors=lambda _: None, **metadata):
    with safe_open(path, "pt") as file:
        tensors, recorded = load_file(path), file.metadata()
    modify_tensors(tensors)
    path.unlink()  # a symlink to a file that other tests read
    save_file(tensors, path, recorded | metadata)


def test_checkpoint_reconstructs_weights_by_documented_formula(tiny_directory):
    original, stored = (
        load_file(tiny_directory / "model.safetensors"),
        load_file(tiny_directory / SMOOTHQUANT_FILE),
    )
    for name, weight in original.items():
        if name.endswith("_proj.weight"):
            values, scales, smoothing = (
                stored.pop(name.replace("weight", part))
                for part in ("qweight", "w_scales", "input_smooth_scale")
            )
            assert values.dtype is torch.int8
            assert (values * scales / smoothing - weight).norm() < 0.02 * weight.float().norm()
        else:
            assert stored.pop(name).equal(weight)
    assert not stored


def test_validate_checkpoint_accepts_copied_weights_and_rejects_modified_layer(
    tiny_directory, directory
):
    weights = directory / "model.safetensors"
    weights.unlink()
    shutil.copyfile(tiny_directory / weights.name, weights)
    checkpoint.validate_checkpoint(directory)

    rewrite_safetensors(weights, lambda tensors: tensors[f"{LAYER}.weight"].mul_(1.1))
    with pytest.raises(ModelError, match=r"made from other weights than model\.safetensors"):
        checkpoint.validate_checkpoint(directory)


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.bfloat16])
def test_checkpoint_without_metadata_is_compared_with_the_weights(directory, scale_dtype):
    path, weights = directory / SMOOTHQUANT_FILE, directory / "model.safetensors"
    tensors = {
        name: tensor.to(scale_dtype) if "scale" in name else tensor
        for name, tensor in load_file(path).items()
    }
    path.unlink()
    save_file(tensors, path)
    checkpoint.validate_checkpoint(directory)

    def fine_tune(tensors):
        weight = tensors[f"{LAYER}.weight"]
        noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        weight += 0.03 * weight.std() * noise

    rewrite_safetensors(weights, fine_tune)
    with pytest.raises(ModelError, match=f"made from other weights than {LAYER}"):
        checkpoint.validate_checkpoint(directory)
    weights.unlink()  # the checkpoint is then the whole model
    checkpoint.validate_checkpoint(directory)


def test_version_1_fingerprints_are_stable(tmp_path):
    """A change would make validation reject every existing checkpoint as stale."""
    data = random.Random(0).randbytes(6_000_000)
    (tmp_path / "pytorch_model.bin").write_bytes(data)
    digest = "6f8b7e1389e74d4de923d7975c139dd482c9900be786d7b33ded9e4de607c655"
    assert checkpoint.build_metadata(tmp_path)["llmservice.source"] == f'["{digest}"]'

    header = json.dumps(
        {"a": {"data_offsets": [0, 5000]}, "b": {"data_offsets": [5000, len(data)]}}
    )
    content = len(header).to_bytes(8, "little") + header.encode() + data
    (tmp_path / "model.safetensors").write_bytes(content)
    digest = "c0c657aa2529202265620193353bcf4072f9c1c4c29505ef951eab9d56e54cfd"
    assert checkpoint.build_metadata(tmp_path) == {
        "format": "pt",
        "llmservice.version": "1",
        "llmservice.source": f'["{digest}"]',
    }


def test_validate_checkpoint_rejects_newer_version(directory):
    rewrite_safetensors(directory / SMOOTHQUANT_FILE, **{"llmservice.version": "2"})
    with pytest.raises(ModelError, match="version 2 of its format; upgrade"):
        checkpoint.validate_checkpoint(directory)


@pytest.mark.parametrize(
    ("part", "tensor", "description"),
    [
        ("qzeros", torch.zeros(64), r"qzeros \(F32 \[64\]\)"),
        ("qweight", torch.zeros(128, 64, dtype=torch.int8), r"qweight \(I8 \[128, 64\]\)"),
        ("qweight", torch.zeros(64, 128, dtype=torch.int32), r"qweight \(I32"),
        ("w_scales", torch.ones(1), r"w_scales \(F32 \[1\]\)"),
    ],
)
def test_validate_checkpoint_rejects_unknown_layout_and_names_tensor(
    directory, part, tensor, description
):
    rewrite_safetensors(
        directory / SMOOTHQUANT_FILE, lambda tensors: tensors.update({f"{LAYER}.{part}": tensor})
    )
    with pytest.raises(ModelError, match=f"unknown layout.*{LAYER}.{description}"):
        checkpoint.validate_checkpoint(directory)


def test_validate_checkpoint_rejects_unquantized_weights(directory):
    (directory / "model.safetensors").replace(directory / SMOOTHQUANT_FILE)
    with pytest.raises(ModelError, match=r"unknown layout, with lm_head\.weight \(BF16"):
        checkpoint.validate_checkpoint(directory)


def test_validate_checkpoint_rejects_truncated_file(tiny_directory, directory):
    (directory / SMOOTHQUANT_FILE).unlink()
    (directory / SMOOTHQUANT_FILE).write_bytes(
        (tiny_directory / SMOOTHQUANT_FILE).read_bytes()[:-1]
    )
    with pytest.raises(ModelError, match="cut short"):
        checkpoint.validate_checkpoint(directory)
