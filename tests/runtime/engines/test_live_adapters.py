"""Adapters are added, changed and removed on a running server."""

import copy
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from tests.support import tiny_models
from tests.support.servers import get_engine_processes, start_runtime
from tests.support.shell import wait_for

TOKEN_IDS = list(range(100, 300, 5))
CACHED_PROMPT = list(range(300, 440))  # more than one of vLLM's CPU blocks
RESTART_MESSAGE = "Restarted the engine"


class AdapterDirectory:
    def __init__(self, root):
        self.root, self.list_path = root, root / "adapters.json"
        self.base = tiny_models.create_tiny_model("llama", dtype=torch.float32)
        self.models = {"base": self.base}

    def save(self, name, seed, base=None, **options):
        staging = self.root / f"staging-{seed}"
        model = copy.deepcopy(base or self.base)
        self.models[name] = tiny_models.save_adapter(model, staging, seed=seed, base="", **options)
        shutil.copytree(staging, self.root / name, dirs_exist_ok=True)

    def list_adapters(self, *names):
        staging = self.root / "staging.json"
        staging.write_text(json.dumps({name: str(self.root / name) for name in names}))
        staging.replace(self.list_path)


def list_model_names(server):
    return {model.id for model in server.sdk.models.list()}


def is_serving(server, name, model):
    expected = tiny_models.compute_reference_logprobs(model, TOKEN_IDS)
    actual = tiny_models.fetch_prompt_logprobs(server, TOKEN_IDS, model=name)
    return actual == pytest.approx(expected, abs=2e-3)


def complete(server, name):
    body = {"model": name, "prompt": CACHED_PROMPT, "temperature": 0, "max_tokens": 2}
    return server.post("/v1/completions", body)


def count_cached_tokens(server, name):
    return complete(server, name).json()["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("engine", ["vllm", "deepspeed"])
def test_adapters_change_without_restart(tmp_path, engine):
    files = AdapterDirectory(tmp_path)
    base = tiny_models.save_model(files.base, tmp_path / "base")
    files.save("sql", seed=0)
    files.list_adapters("sql", "missing")
    settings = {"ENGINE": engine, "DTYPE": "float32", "ADAPTERS_FILE": str(files.list_path)}
    with start_runtime(base, **settings) as server:
        assert list_model_names(server) == {"base", "sql"}
        assert "does not exist" in complete(server, "missing").json()["error"]["message"]
        assert [count_cached_tokens(server, "sql") > 0 for _ in range(2)] == [False, True]

        # More adapters than one of vLLM's steps has slots for, and two that cannot load.
        added_names = [f"added-{seed}" for seed in range(1, 6)]
        for seed, name in enumerate(added_names, 1):
            files.save(name, seed)
        files.save("other", seed=6, base=tiny_models.create_tiny_model("llama", hidden_size=32))
        old_sql = files.models["sql"]
        files.save("sql", seed=8)
        files.list_adapters("other", *added_names, "sql")
        wait_for("the new adapters", lambda: added_names[-1] in list_model_names(server))
        wait_for("the changed adapter", lambda: not is_serving(server, "sql", old_sql))
        assert count_cached_tokens(server, "sql") == 0

        names = ["base", "sql", *added_names]
        with ThreadPoolExecutor(len(names)) as pool:
            assert all(pool.map(lambda name: is_serving(server, name, files.models[name]), names))
        assert complete(server, "missing").status_code == 404
        rejection = complete(server, "other")
        assert rejection.status_code == 400
        assert "trained on another model" in rejection.json()["error"]["message"]

        (tmp_path / "sql/adapter_model.safetensors").write_bytes(b"cut short")
        files.list_adapters("sql")
        wait_for("the removal", lambda: list_model_names(server) == {"base", "sql"})
        assert complete(server, added_names[0]).status_code == 404
        assert is_serving(server, "sql", files.models["sql"])
        assert RESTART_MESSAGE not in server.log


@contextmanager
def send_continuously(check):
    """Call `check` in a loop during the block, and assert that it always succeeds."""
    stop_event = threading.Event()

    def run_checks():
        while not stop_event.wait(0.2):
            assert check()

    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(run_checks)
        try:
            yield
        finally:
            stop_event.set()
        result.result()


def wait_for_restarts(server, count):
    wait_for(f"{count} restarts", lambda: server.log.count(RESTART_MESSAGE) == count)


def test_engine_restarts_for_other_lora_buffers_and_loses_no_request(tmp_path):
    files = AdapterDirectory(tmp_path)
    base = tiny_models.save_model(files.base, tmp_path / "base")
    files.save("sql", seed=0)
    files.list_adapters()
    with (
        start_runtime(base, DTYPE="float32", ADAPTERS_FILE=str(files.list_path)) as server,
        send_continuously(lambda: is_serving(server, "base", files.base)),
    ):
        assert complete(server, "any-name").ok
        files.list_adapters("sql")
        wait_for_restarts(server, 1)
        assert is_serving(server, "sql", files.models["sql"])
        assert complete(server, "any-name").status_code == 404

        # The previous files are gone, so the requests that wait must get the new ones.
        with send_continuously(lambda: complete(server, "sql").ok):
            files.save("sql", seed=1, rank=17)
            wait_for_restarts(server, 2)
        assert is_serving(server, "sql", files.models["sql"])
        assert len(get_engine_processes(server)) == 1


def test_base_model_serves_if_the_engine_cannot_start_with_lora(tmp_path):
    files = AdapterDirectory(tmp_path)
    base = tiny_models.save_model(files.base, tmp_path / "base")
    files.save("sql", seed=0)
    files.list_adapters("sql")
    flags = ["--", "--max-cpu-loras=1"]  # vLLM rejects it if LoRA is enabled
    with start_runtime(base, *flags, DTYPE="float32", ADAPTERS_FILE=str(files.list_path)) as server:
        response = complete(server, "sql")
        assert response.status_code == 400
        assert "max_cpu_loras" in response.json()["error"]["message"]
        assert is_serving(server, "base", files.base)

        files.list_adapters()
        wait_for("the removal", lambda: complete(server, "sql").status_code == 404)
        assert complete(server, "any-name").ok
