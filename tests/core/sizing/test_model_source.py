import json
import os
import pickle
import subprocess
import sys

import numpy
import pytest
import torch
from safetensors.numpy import save_file

from benchmarks.model_shapes import CONFIGS, write_model
from llm_core.sizing.report import InspectionReport

LLAMA = CONFIGS["Llama-2-7B"]
NOBODY_UID = 65534


@pytest.fixture
def directory(tmp_path):
    return write_model(tmp_path / "models/llama", LLAMA)


@pytest.fixture
def weightless_directory(directory):
    for path in directory.glob("model*"):
        path.unlink()
    return directory


def write_adapter(directory, base):
    directory.mkdir()
    (directory / "adapter_config.json").write_text(
        json.dumps({"base_model_name_or_path": str(base)})
    )
    save_file({"lora": numpy.zeros(1000, "float32")}, directory / "adapter_model.safetensors")
    return directory


def get_rejection_message(report, reason="BadModelFiles"):
    assert (report.fits, report.reason) == (False, reason)
    return report.message


@pytest.mark.parametrize("is_archive", [True, False])
def test_bin_file_is_sized_by_storage_dtype_and_rejected_when_truncated(
    inspect, weightless_directory, is_archive
):
    tied = torch.zeros(30, 10)
    weights = torch.nn.Linear(10, 5).half().state_dict() | {"embed": tied, "head": tied}
    path = weightless_directory / "pytorch_model.bin"
    torch.save(weights, path, _use_new_zipfile_serialization=is_archive)
    assert inspect(weightless_directory).parameters == 55 + 300
    path.write_bytes(path.read_bytes()[:-1])
    assert "pytorch_model.bin is cut short" in get_rejection_message(inspect(weightless_directory))


def test_bin_reader_does_not_run_pickled_code(inspect, weightless_directory):
    class Command:
        def __reduce__(self):
            return os.mkdir, (str(weightless_directory / "ran"),)

    (weightless_directory / "pytorch_model.bin").write_bytes(pickle.dumps(Command()))
    assert "is not a PyTorch file" in get_rejection_message(inspect(weightless_directory))
    assert not (weightless_directory / "ran").exists()


def test_quantized_checkpoint_is_sized_as_stored(inspect, weightless_directory):
    config = LLAMA | {"quantization_config": {"quant_method": "awq", "bits": 4}}
    (weightless_directory / "config.json").write_text(json.dumps(config))
    tensors = {"qweight": numpy.zeros(1000, "int32"), "norm": numpy.zeros(10, "float16")}
    save_file(tensors, weightless_directory / "model.safetensors")
    report = inspect(weightless_directory, "A10", 1)
    assert (report.parameters, report.memory.weights) == (8010, 4020)


def test_missing_shard_is_detected_with_or_without_index(inspect, directory):
    (directory / "model-00002-of-00003.safetensors").unlink()
    assert "model-00002-of-00003.safetensors is missing" in get_rejection_message(
        inspect(directory)
    )
    (directory / "model.safetensors.index.json").unlink()
    assert "has 2 of 3 shards" in get_rejection_message(inspect(directory))


def test_macos_attribute_files_are_ignored(inspect, directory):
    (directory / "model.safetensors.index.json").unlink()
    (directory / "._model-00001-of-00003.safetensors").write_bytes(b"\0\5\26\7")
    assert inspect(directory).fits


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json"])
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda path: path.symlink_to("../blobs/gone"), "is a dangling symlink (../blobs/gone)"),
        (lambda path: path.write_text("version https://git-lfs.github.com/"), "is a Git LFS"),
        (os.mkfifo, "is not a file"),
    ],
)
def test_unreadable_config_or_tokenizer_is_rejected(inspect, directory, name, corrupt, message):
    (directory / name).unlink()
    corrupt(directory / name)
    assert f"{name} {message}" in get_rejection_message(inspect(directory))


@pytest.mark.parametrize("wrong_path", [".", "models", "modles/llama", "models/lama/v1", "empty"])
def test_wrong_path_error_lists_nearby_model(inspect, directory, tmp_path, wrong_path):
    (tmp_path / "empty").mkdir()
    message = get_rejection_message(inspect(tmp_path / wrong_path))
    assert message.endswith(f"model directories nearby: {directory}.")


def inspect_as_unprivileged_user(directory, *flags):
    """Inspect in a subprocess that drops root, which can read anything, after its imports."""
    script = f"""
import os, sys
from llm_core.sizing.inspection import InspectionRequest, inspect_model
if os.geteuid() == 0:
    os.setegid({NOBODY_UID}), os.seteuid({NOBODY_UID})
print(inspect_model(InspectionRequest(sys.argv[1:], {{}})).model_dump_json())"""
    command = [sys.executable, "-c", script, "--model-path=llama", *flags]
    return InspectionReport.model_validate_json(
        subprocess.check_output(command, cwd=directory.parent)
    )


@pytest.mark.parametrize("name", ["model-00002-of-00003.safetensors", "."])
def test_permission_error_names_owner_and_mode(directory, name):
    (unreadable_path := directory / name).chmod(0o200)
    try:
        message = get_rejection_message(inspect_as_unprivileged_user(directory))
    finally:
        unreadable_path.chmod(0o755)
    owner = f"{os.geteuid()}:{os.getegid()}"
    assert f"{unreadable_path.name} cannot be read: it belongs to {owner} with mode 0200" in message


def test_symlink_out_of_mount_is_rejected(inspect, directory):
    (directory / "config.json").rename(directory.with_name("blob"))
    (directory / "config.json").symlink_to("../blob")
    assert inspect(directory).fits
    mounted = inspect("/data/model", mounts={"/data/model": str(directory)})
    assert "config.json is a link out of the model directory" in get_rejection_message(mounted)
    assert inspect("/data/model/llama", mounts={"/data/model": str(directory.parent)}).fits


def test_adapter_is_sized_with_its_base_model(inspect, directory, tmp_path):
    adapter = write_adapter(tmp_path / "lora", directory)
    base_weight_bytes = inspect(directory, "A10").memory.weights
    report = inspect(adapter, "A10", ADAPTERS=f"second={adapter}")
    assert (report.adapters, report.memory.weights) == (2, base_weight_bytes + 2 * 2000)
    assert "is not an adapter" in get_rejection_message(
        inspect(directory, ADAPTERS=f"second={directory}")
    )


def test_missing_base_model_error_names_path_and_setting(inspect, directory, tmp_path):
    adapter = write_adapter(tmp_path / "lora", tmp_path / "trainer/base")
    assert "trainer/base does not exist" in (message := get_rejection_message(inspect(adapter)))
    assert "set BASE_MODEL_PATH" in message
    assert inspect(adapter, BASE_MODEL_PATH=directory).fits


def test_trust_remote_code_is_required_only_for_unknown_model_type(inspect, tmp_path):
    config = CONFIGS["Baichuan2-7B"]
    assert "auto_map" in config
    assert inspect("Baichuan2-7B").fits
    assert inspect("DeepSeek-V2-Lite").fits
    novel = write_model(tmp_path / "novel", config | {"model_type": "novel"})
    assert "set TRUST_REMOTE_CODE=1" in get_rejection_message(inspect(novel), "EngineCannotLoad")
    assert inspect(novel, TRUST_REMOTE_CODE=1).fits


def test_deepspeed_only_model_error_names_deepspeed_image(inspect, tmp_path):
    mpt = write_model(tmp_path / "mpt", LLAMA | {"model_type": "mpt"})
    assert "angel-deepspeed" in get_rejection_message(inspect(mpt, "A10"), "EngineCannotLoad")
    assert inspect(mpt, "A10", ENGINE="deepspeed").fits
    assert inspect(mpt, "A10", files_only=True, QUANTIZATION="awq").reason == "NotSized"


def test_inspect_validates_model_settings_file(inspect, directory):
    (directory / "ti_model_config.json").write_text('{"modelid": "x"}')
    assert "unknown key 'modelid'" in get_rejection_message(inspect(directory))


def test_termination_message_is_bounded_and_escaped(inspect, tmp_path):
    config = LLAMA | {"architectures": ["\x1b[2J\ud800" * 999], "model_type": "模" * 9999}
    config["auto_map"] = {"AutoConfig": "x"}
    message = inspect(write_model(tmp_path / "odd", config)).to_termination_message()
    assert len(message) <= 4096
    report = InspectionReport.model_validate_json(message)
    assert report.architecture.startswith(r"\x1b[2J\ud800")
    assert report.message.endswith("if you trust that code.")


def test_adapter_name_cannot_equal_served_model_name(inspect, directory):
    report = inspect(directory, MODEL_ID="sql", ADAPTERS="sql=/adapters/sql")
    assert (report.fits, "sql already names the served model" in report.message) == (False, True)
