"""Real engines whose files are overwritten, truncated and deleted while they serve."""

import shutil

import psutil
import pytest
import torch

from llm_core.model_files.fingerprint import (
    DIRECTORIES_VARIABLE,
    FINGERPRINT_VARIABLE,
    compute_fingerprint,
    parse_mismatch,
)
from tests.support import tiny_models
from tests.support.servers import RuntimeServer, get_engine_processes, start_runtime

TOKEN_IDS = list(range(20, 40))
ADAPTER_NAMES = ("sql", "poems")


def build_environment(*directories):
    return {
        FINGERPRINT_VARIABLE: compute_fingerprint(directories),
        DIRECTORIES_VARIABLE: ":".join(map(str, directories)),
    }


@pytest.mark.parametrize("engine", ["vllm", "deepspeed"])
def test_running_engine_is_unaffected_by_changes_to_its_files(tmp_path, engine):
    # Served in the checkpoint's dtype, since a conversion would copy the tensors anyway.
    model = tiny_models.create_tiny_model("llama", dtype=torch.float32)
    base = tiny_models.save_model(model, tmp_path / "base")
    for seed, name in enumerate(ADAPTER_NAMES):
        tiny_models.save_adapter(model, tmp_path / name, seed=seed, base=str(base))
    directories = [base, *(tmp_path / name for name in ADAPTER_NAMES)]
    adapters = ",".join(f"{name}={tmp_path / name}" for name in ADAPTER_NAMES)
    settings = {"ENGINE": engine, "DTYPE": "float32", "ADAPTERS": adapters}

    with start_runtime(base, **settings, **build_environment(*directories)) as server:

        def fetch_logprobs(name):
            return tiny_models.fetch_prompt_logprobs(server, TOKEN_IDS, model=name)

        expected = {name: pytest.approx(fetch_logprobs(name), abs=1e-4) for name in ("base", "sql")}
        files = [path for path in tmp_path.glob("*/*") if not path.is_symlink()]
        for path in files:
            with path.open("r+b") as file:
                file.write(bytes(path.stat().st_size))
        assert {name: fetch_logprobs(name) for name in expected} == expected

        for path in files:
            path.write_bytes(b"")
        for directory in directories:
            shutil.rmtree(directory)
        assert {name: fetch_logprobs(name) for name in expected} == expected
        # These are first used only now.
        assert fetch_logprobs("poems") not in expected.values()
        assert server.post_chat("Repeat <|im_end|>").ok
        if engine == "vllm":
            assert server.post_chat(response_format={"type": "json_object"}).ok
        processes = [psutil.Process(server.process.pid), *get_engine_processes(server)]
        mapped_paths = [entry.path for process in processes for entry in process.memory_maps()]
        assert [path for path in mapped_paths if str(tmp_path) in path] == []


def test_runtime_exits_if_files_differ_from_fingerprint(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    environment = build_environment(tmp_path)
    (tmp_path / "model.safetensors").write_bytes(b"a partial copy")
    with RuntimeServer(["--model-path", str(tmp_path)], environment) as server:
        assert server.process.wait(60) == 1
        assert parse_mismatch(server.log) == compute_fingerprint([tmp_path])
