"""Checkpoint formats, each compared with transformers, and engine failures."""

import json
import signal
from pathlib import Path

import pytest
import torch

from llm_core.errors import EngineError
from tests.support import tiny_models
from tests.support.servers import (
    get_engine_processes,
    has_exited,
    read_sse_events,
    start_runtime,
    wait_until,
)
from tests.support.tiny_models import (
    compute_reference_logprobs,
    create_tiny_model,
    fetch_prompt_logprobs,
    save_model,
)

TOKEN_IDS = list(range(100, 400, 2))  # more than one block of the cache
FLOAT32_SETTINGS = {"DTYPE": "float32"}


def approximate_reference_logprobs(model):
    return pytest.approx(compute_reference_logprobs(model, TOKEN_IDS), abs=2e-3)


def start_long_stream(server):
    return server.post_chat(stream=True, ignore_eos=True, max_tokens=None, n=64, temperature=1)


def test_engine_loads_sharded_bin_files_fits_context_and_exits_on_stall(tmp_path):
    model = create_tiny_model("qwen2", dtype=torch.float32)  # these weights do not fit in 16 bits
    save_model(model, tmp_path)
    (tmp_path / "model.safetensors").unlink()
    weights = model.state_dict()
    weight_map = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        torch.save({k: v for k, v in weights.items() if weight_map[k] == shard}, tmp_path / shard)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))

    # Three blocks, of which vLLM reserves one.
    cache_flags = ["--", "--kv-cache-memory-bytes", 3 * 128 * 1024]
    chunked_prefill_settings = {"MAX_NUM_BATCHED_TOKENS": "64", "MAX_NUM_SEQS": "4"}
    with start_runtime(
        tmp_path, *cache_flags, STALL_TIMEOUT="5", **chunked_prefill_settings, **FLOAT32_SETTINGS
    ) as server:
        assert fetch_prompt_logprobs(server, TOKEN_IDS) == approximate_reference_logprobs(model)
        (model_entry,) = server.sdk.models.list()
        assert model_entry.max_model_len == 256
        assert "Context: 256 tokens" in server.log
        body = {"prompt": [5] * 250, "max_tokens": 100, "ignore_eos": True}
        assert server.post("/v1/completions", body).json()["usage"]["completion_tokens"] == 6

        # The first request's prefill takes three steps. The second is cached, and takes one.
        seeded = {"prompt": list(range(500, 650)), "seed": 1, "temperature": 2}
        first, second = (server.post("/v1/completions", seeded).json() for _ in range(2))
        assert first["choices"] == second["choices"]

        (engine,) = get_engine_processes(server)
        engine.send_signal(signal.SIGSTOP)
        response = server.post_chat()
        assert response.status_code == 503
        assert "no progress" in response.json()["error"]["message"]
        assert server.process.wait(30) == 1
        assert not engine.is_running()


def test_two_ranks_match_transformers_and_exit_when_idle_rank_dies(tmp_path):
    with start_runtime(
        save_model(create_tiny_model("qwen3"), tmp_path), TP="2", **FLOAT32_SETTINGS
    ) as server:
        assert fetch_prompt_logprobs(server, TOKEN_IDS) == approximate_reference_logprobs(
            tiny_models.load_reference_model(tmp_path)
        )
        processes = get_engine_processes(server)
        assert len(processes) >= 3
        shared_memory_paths = {
            m.path for p in processes for m in p.memory_maps() if "/dev/shm/psm" in m.path
        }
        assert shared_memory_paths
        *_, rank = (p for p in processes if "spawn_main" in "".join(p.cmdline()))
        rank.kill()
        assert server.process.wait(60) == 1
        wait_until(lambda: all(map(has_exited, processes)))
        assert not any(Path(path).exists() for path in shared_memory_paths)


def test_two_workers_serve_adapters_and_exit_when_one_dies(tmp_path):
    base = save_model(create_tiny_model("llama"), tmp_path / "base")
    merged = {
        name: tiny_models.save_adapter(
            tiny_models.load_reference_model(base),
            tmp_path / name,
            seed=rank,
            rank=rank,
            base="/where/it/was/trained",
        )
        for name, rank in [("main", 4), ("sql", 12)]
    }
    settings = {"BASE_MODEL_PATH": str(base), "WORKER_NUM": "2", **FLOAT32_SETTINGS}
    with start_runtime(
        tmp_path / "main", "--adapter", f"sql={tmp_path / 'sql'}", **settings
    ) as server:
        assert [model.id for model in server.sdk.models.list()] == ["main", "sql"]
        for requested_name, name in [
            ("main", "main"),
            ("sql", "sql"),
            ("model", "main"),
            (None, "main"),
        ]:
            assert fetch_prompt_logprobs(
                server, TOKEN_IDS, model=requested_name
            ) == approximate_reference_logprobs(merged[name])
            assert server.post_chat(model=requested_name, max_tokens=1).json()["model"] == name
        unknown = server.post_chat(model="sq1")
        assert (unknown.status_code, unknown.json()["error"]["code"]) == (404, "model_not_found")

        workers = get_engine_processes(server)
        idle_cpu_times = [sum(worker.cpu_times()[:2]) for worker in workers]
        stream = start_long_stream(server)
        for worker, initial_time in zip(workers, idle_cpu_times, strict=True):
            wait_until(
                lambda w=worker, initial_time=initial_time: (
                    sum(w.cpu_times()[:2]) > initial_time + 0.2
                )
            )
        workers[1].kill()
        assert "killed" in read_sse_events(stream)[-1]["error"]["message"]
        assert server.process.wait(30) == 1
        assert len(workers) == 2
        assert not any(worker.is_running() for worker in workers)


def test_engine_survives_non_finite_logits_and_exits_when_server_is_killed(tmp_path):
    model = create_tiny_model("llama", tie_word_embeddings=False)
    model.model.embed_tokens.weight.data[7] = 1e6  # infinite in float16
    with start_runtime(save_model(model, tmp_path), DTYPE="float16") as server:
        response = server.post("/v1/completions", {"prompt": [5, 7]})
        assert response.status_code == 503
        assert "DTYPE=bfloat16" in response.json()["error"]["message"]
        for _ in range(3):
            assert server.post("/v1/completions", {"prompt": [5, 6]}).ok
        server.wait_until_idle()

        (engine,) = get_engine_processes(server)
        server.process.kill()
        wait_until(lambda: has_exited(engine))


@pytest.mark.parametrize(
    ("config", "args", "message"),
    [
        ({"architectures": ["NovelForCausalLM"], "model_type": "novel"}, [], "cannot load.*novel"),
        (
            {"model_type": "novel", "auto_map": {"AutoConfig": "remote.Config"}},
            [],
            "TRUST_REMOTE_CODE=1",
        ),
        ({}, ["--", "--no-such-flag"], "rejected the flags after --.*--no-such-flag"),
        (
            {},
            ["--max-model-len", 512, "--", "--kv-cache-memory-bytes", 300_000],
            "out of memory, with .* GiB of weights .*KV cache.* smaller MAX_MODEL_LEN",
        ),
    ],
)
def test_load_failure_is_reported_without_traceback(tmp_path, config, args, message, capsys):
    path = save_model(create_tiny_model("llama"), tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    (tmp_path / "remote.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    with (
        pytest.raises(EngineError, match=message),
        start_runtime(tmp_path, *args, **FLOAT32_SETTINGS),
    ):
        pass
    assert "Traceback" not in capsys.readouterr().out
    assert not (tmp_path / "executed").exists()
