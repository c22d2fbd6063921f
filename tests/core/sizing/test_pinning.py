"""The fingerprint of a model's files, and preflight's wait for a complete copy."""

import json
import shutil
import time
from contextlib import nullcontext
from datetime import UTC, datetime

import pytest

from benchmarks.model_shapes import CONFIGS, write_model
from llm_core.errors import ModelError
from llm_core.model_files.fingerprint import (
    DIRECTORIES_VARIABLE,
    FINGERPRINT_VARIABLE,
    PinnedFiles,
    compute_fingerprint,
    verify_fingerprint,
)
from llm_core.model_files.model_directory import (
    SMOOTHQUANT_FILE,
    list_weight_files,
    read_safetensors_header,
)
from llm_core.sizing import pinning
from llm_core.sizing.inspection import InspectionRequest


@pytest.fixture
def directory(tmp_path):
    return write_model(tmp_path / "chat", CONFIGS["Llama-2-7B"])


@pytest.fixture(autouse=True)
def skip_settling(monkeypatch):
    monkeypatch.setattr(pinning, "SETTLE_SECONDS", 0)


def overwrite_tensor(shard, name_suffix="input_layernorm.weight"):
    header = read_safetensors_header(shard)
    name = next(name for name in header.tensors if name.endswith(name_suffix))
    start, end = header.tensors[name]["data_offsets"]
    with shard.open("r+b") as file:
        file.seek(header.size + start)
        file.write(b"\x01" * (end - start))


def inspect_directory(directory, previous_check=None):
    request = InspectionRequest([], {}, mounts={"/data/model": str(directory)})
    return pinning.inspect_and_pin(request, previous_check)


def test_fingerprint_changes_with_one_small_tensor(directory):
    original = compute_fingerprint([directory])
    overwrite_tensor(list_weight_files(directory)[0])
    assert compute_fingerprint([directory]) != original


def test_fingerprint_covers_adapters_and_pooling_modules(directory, tmp_path):
    paths = [tmp_path / "sql/adapter_model.safetensors", directory / "1_Pooling/config.json"]
    fingerprints = set()
    for path in paths:
        path.parent.mkdir()
        for content in ("a", "b"):
            path.write_text(content)
            fingerprints.add(compute_fingerprint([directory, tmp_path / "sql"]))
    assert len(fingerprints) == 4


def test_fingerprint_ignores_location_and_files_that_no_pod_loads(directory, tmp_path):
    original = compute_fingerprint([directory])
    (directory / "README.md").write_text("notes")
    for name in ("checkpoint-5", "20270108_eval"):
        (directory / name).mkdir()
        shutil.copy(directory / "config.json", directory / name)
    (tmp_path / "scores.json").write_text("{}")
    (directory / "scores.json").symlink_to("../scores.json")
    assert compute_fingerprint([directory.rename(tmp_path / "moved")]) == original


@pytest.mark.parametrize("name", ["generation_config.json", ".config.json.Xa81Qz"])
def test_directory_that_is_being_written_is_rejected(directory, monkeypatch, name):
    monkeypatch.setattr(pinning.time, "sleep", lambda _: (directory / name).write_text("{}"))
    report = inspect_directory(directory)
    assert (report.reason, report.fingerprint) == ("BadModelFiles", None)
    assert "still being written" in report.message


def test_partly_overwritten_shards_are_rejected_until_all_are_copied(directory):
    previous_check = datetime.now(UTC)
    time.sleep(0.05)  # file timestamps lag by up to one kernel tick
    first_shard, *other_shards = list_weight_files(directory)
    overwrite_tensor(first_shard)
    report = inspect_directory(directory, previous_check)
    assert report.reason == "BadModelFiles"
    assert other_shards[0].name in report.message

    for shard in other_shards:
        shard.touch()
    report = inspect_directory(directory, previous_check)
    expected = PinnedFiles([directory], includes_smoothquant=False).compute_fingerprint()
    assert (report.fits, report.fingerprint) == (True, expected)


@pytest.mark.parametrize(
    ("args", "files_only", "is_changed"),
    [([], False, False), (["--quantization=auto"], False, True), ([], True, True)],
)
def test_smoothquant_file_changes_only_services_that_may_load_it(
    directory, args, files_only, is_changed
):
    request = InspectionRequest(
        args, {}, files_only=files_only, mounts={"/data/model": str(directory)}
    )
    fingerprint = pinning.inspect_and_pin(request).fingerprint
    environ = {FINGERPRINT_VARIABLE: fingerprint, DIRECTORIES_VARIABLE: str(directory)}
    verify_fingerprint(environ)
    (directory / SMOOTHQUANT_FILE).write_bytes(b"quantized")
    with pytest.raises(ModelError) if is_changed else nullcontext():
        verify_fingerprint(environ)


@pytest.mark.parametrize(("model_path", "expected"), [("", None), ("checkpoint-5", True)])
def test_report_flags_a_model_in_a_subdirectory(directory, model_path, expected):
    write_model(directory / "checkpoint-5", CONFIGS["Llama-2-7B"])
    environ = {"MODEL_PATH": f"/data/model/{model_path}"}
    request = InspectionRequest([], environ, mounts={"/data/model": str(directory)})
    assert pinning.inspect_and_pin(request).has_unpinned_files is expected


@pytest.mark.parametrize(
    ("rank", "width", "error"), [(12, 4096, None), (513, 4096, "maximum"), (8, 64, "another model")]
)
def test_report_describes_adapters_apart_from_their_base(directory, tmp_path, rank, width, error):
    (adapter := tmp_path / "sql").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 4, "rank_pattern": {"q": rank}}))
    tensor = {"dtype": "F16", "shape": [1, width], "data_offsets": [0, 2 * width]}
    header = json.dumps({"layers.0.self_attn.q_proj.lora_A.weight": tensor}).encode()
    content = len(header).to_bytes(8, "little") + header + bytes(2 * width)
    (adapter / "adapter_model.safetensors").write_bytes(content)
    mounts = {"/data/model": str(directory), "/data/adapters/sql": str(adapter)}
    environ = {"ADAPTERS": "sql=/data/adapters/sql"}
    report = pinning.inspect_and_pin(InspectionRequest([], environ, mounts=mounts))
    if error:
        assert (report.fits, error in report.message) == (False, True)
    else:
        assert (report.lora_rank, report.has_unpinned_files) == (rank, None)
        assert report.base_fingerprint == inspect_directory(directory).fingerprint
