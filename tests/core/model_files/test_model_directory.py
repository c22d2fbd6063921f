import json
import shutil

import numpy
import pytest
from safetensors.numpy import save_file

from llm_core.errors import ModelError
from llm_core.model_files.model_directory import check_adapter, check_model

SHARDS = ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]


@pytest.fixture
def directory(tmp_path):
    directory = tmp_path / "llama"
    directory.mkdir()
    (directory / "config.json").write_text('{"model_type": "llama"}')
    (directory / "tokenizer.model").touch()
    for shard in SHARDS:
        save_file({shard: numpy.zeros(100)}, directory / shard, metadata={"format": "pt"})
    index = {"weight_map": {shard: shard for shard in SHARDS}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    return directory


def test_check_model_returns_config_of_complete_directory(directory):
    assert check_model(directory) == {"model_type": "llama"}


def replace_with_dangling_symlink(path):
    path.unlink()
    path.symlink_to("../blobs/gone")


@pytest.mark.parametrize(
    ("name", "corrupt", "message"),
    [
        (SHARDS[1], lambda p: p.unlink(), "2-of-2.safetensors is missing"),
        (SHARDS[1], replace_with_dangling_symlink, "is a dangling symlink"),
        (SHARDS[0], lambda p: p.write_bytes(p.read_bytes()[:-1]), "is cut short"),
        (SHARDS[0], lambda p: p.write_bytes(b""), "broken safetensors header"),
        (SHARDS[0], lambda p: p.write_bytes(b"\xff" * 64), "broken safetensors header"),
        (SHARDS[0], lambda p: p.write_text("version https://git-lfs.github.com/"), "LFS pointer"),
        ("tokenizer.model", lambda p: p.unlink(), "has no tokenizer"),
        ("config.json", lambda p: p.unlink(), "has no config.json"),
        ("config.json", lambda p: p.write_text("{"), "config.json is not valid JSON"),
        (".", lambda p: [s.unlink() for s in p.glob("*.safetensors")], "has no weights"),
        (".", shutil.rmtree, "does not exist"),
    ],
)
def test_check_model_names_missing_or_corrupt_file(directory, name, corrupt, message):
    corrupt(directory / name)
    with pytest.raises(ModelError, match=message):
        check_model(directory)


def test_check_model_lists_nearby_models_for_wrong_path(directory):
    for wrong_path in (directory.parent, directory.with_name("lama")):
        with pytest.raises(ModelError, match=f"nearby: {directory}$"):
            check_model(wrong_path)
    with pytest.raises(ModelError, match="is a file"):
        check_model(directory / "config.json")


def test_check_adapter_accepts_only_lora(directory):
    with pytest.raises(ModelError, match="is not an adapter"):
        check_adapter(directory)
    (directory / "adapter_config.json").write_text('{"peft_type": "PREFIX_TUNING"}')
    with pytest.raises(ModelError, match="PREFIX_TUNING"):
        check_adapter(directory)
