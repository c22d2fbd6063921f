import shutil

import pytest

from llm_core.model_files.fingerprint import PinnedFiles
from llm_core.settings import Settings
from llm_runtime.engines.interface import AdapterRef
from llm_runtime.model.fingerprint import compute_resume_fingerprint
from llm_runtime.model.model_files import ModelFiles

WEIGHT_FILE_BYTES = 40 * 2**20


def get_fingerprint(directory, template="template", adapters=None, **settings):
    settings = Settings(model_path=str(directory), **settings)
    files = ModelFiles(settings, "name", directory, str(directory), directory, adapters or {})
    return compute_resume_fingerprint(files, template)


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "model"
    directory.mkdir()
    (directory / "config.json").write_text('{"rope_theta": 1}')
    (directory / "model.safetensors").write_bytes(bytes(WEIGHT_FILE_BYTES))
    return directory


def test_fingerprint_ignores_path_port_worker_count_and_keys(directory, tmp_path):
    copy = shutil.copytree(directory, tmp_path / "copy", copy_function=shutil.copyfile)
    assert get_fingerprint(directory) == get_fingerprint(
        copy, port=1, worker_num=2, api_keys="secret"
    )


def test_fingerprint_changes_with_template_settings_adapters_and_files(directory):
    fingerprints = [
        get_fingerprint(directory),
        get_fingerprint(directory, template="another"),
        get_fingerprint(directory, quantization="ifq"),
        get_fingerprint(directory, engine_args=("--rope-scaling", "2")),
        get_fingerprint(
            directory, adapters={"tuned": AdapterRef.from_directory("tuned", directory)}
        ),
    ]
    (directory / "config.json").write_text('{"rope_theta": 2}')
    fingerprints.append(get_fingerprint(directory))
    (directory / "model.safetensors").write_bytes(
        bytes(WEIGHT_FILE_BYTES // 2) + b"\1" * (WEIGHT_FILE_BYTES // 2)
    )
    fingerprints.append(get_fingerprint(directory))
    assert len(set(fingerprints)) == len(fingerprints)


def test_pinned_files_are_not_hashed_again(directory, monkeypatch):
    expected = get_fingerprint(directory)
    files = PinnedFiles([directory], includes_smoothquant=False)
    for name, value in files.to_environ(files.compute_fingerprint()).items():
        monkeypatch.setenv(name, value)
    monkeypatch.delattr(PinnedFiles, "compute_fingerprint")
    assert get_fingerprint(directory) == expected
