"""The engine behind `run`: ranks, workers, and a real T5."""

import pytest
import torch
import transformers

from llm_core.errors import EngineError
from tests.runtime.engines.deepspeed.engine_harness import create_small_model
from tests.runtime.engines.deepspeed.lora_adapters import save_random_adapter
from tests.support.resumed_streams import assert_stream_resumes
from tests.support.servers import (
    download_model,
    get_engine_processes,
    has_exited,
    start_runtime,
    wait_until,
)
from tests.support.tiny_models import compute_reference_logprobs, fetch_prompt_logprobs, save_model

TOKEN_IDS = list(range(20, 170))
FLOAT32_SETTINGS = {"ENGINE": "deepspeed", "DTYPE": "float32"}


def test_two_ranks_serve_adapter_and_exit_when_idle_rank_dies(tmp_path):
    # GLM's fused layers are the hardest to shard an adapter for, and 3 KV heads split unevenly.
    config_overrides = {"hidden_size": 192, "num_attention_heads": 6, "num_key_value_heads": 3}
    base = create_small_model("glm", vocab_size=49152, pad_token_id=0, **config_overrides)
    targets = ["k_proj", "o_proj", "gate_up_proj", "down_proj", "lm_head"]
    adapted = save_random_adapter(base, tmp_path / "sql", target_modules=targets)
    settings = {
        "TP": "2",
        "ADAPTERS": f"sql={tmp_path / 'sql'}",
        "USE_LOOKAHEAD": "1",
        **FLOAT32_SETTINGS,
    }
    with start_runtime(save_model(base, tmp_path / "base"), **settings) as server:
        for name, model in [("base", base), ("sql", adapted)]:
            expected = compute_reference_logprobs(model, TOKEN_IDS)
            assert fetch_prompt_logprobs(server, TOKEN_IDS, model=name) == pytest.approx(
                expected, abs=2e-3
            )
        body = {"prompt": TOKEN_IDS, "temperature": 0, "ignore_eos": True, "max_tokens": 24}
        tokens = base.generate(torch.tensor([TOKEN_IDS]), max_new_tokens=24, eos_token_id=None)[
            0, -24:
        ]
        text = transformers.AutoTokenizer.from_pretrained(tmp_path / "base").decode(tokens)
        for _ in range(2):
            assert server.post("/v1/completions", body).json()["choices"][0]["text"] == text
        assert server.get_metric("lookahead_accepted_tokens_total") > 10

        leader, follower = ranks = get_engine_processes(server)
        listening = [
            connection
            for process in ranks
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        ]
        assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}
        follower.kill()
        assert server.process.wait(60) == 1
        assert "tensor-parallel rank 1" in server.log
        wait_until(lambda: has_exited(leader))


def test_two_ranks_serve_int8_and_exit_when_server_is_killed(tmp_path):
    model = create_small_model("mpt", vocab_size=49152, d_model=128, max_seq_len=256)
    (save_model(model, tmp_path) / "chat_template.jinja").write_text("{{ tools }}{{ messages }}")
    with start_runtime(tmp_path, TP="2", DS_DTYPE="int8", **FLOAT32_SETTINGS) as server:
        response = server.post_chat(tools=[{"type": "function", "function": {"name": "f"}}])
        assert (response.status_code, "angel-vllm" in response.text) == (400, True)
        errors = torch.tensor(fetch_prompt_logprobs(server, TOKEN_IDS)) - torch.tensor(
            compute_reference_logprobs(model, TOKEN_IDS)
        )
        assert 1e-3 < errors.abs().mean() < 0.05
        ranks = get_engine_processes(server)
        assert len(ranks) == 2
        server.process.kill()
        wait_until(lambda: all(map(has_exited, ranks)))


def test_two_ranks_fail_only_the_request_that_runs_out_of_memory(tmp_path):
    model = create_small_model("t5", vocab_size=49152, d_model=128, d_kv=32, d_ff=256)
    settings = {"TP": "2", "MAX_MODEL_LEN": "250000", "MAX_BATCH_SIZE": "1", **FLOAT32_SETTINGS}
    with start_runtime(save_model(model, tmp_path), **settings) as server:
        body = {"prompt": TOKEN_IDS, "temperature": 0, "ignore_eos": True, "max_tokens": 4}
        expected = server.post("/v1/completions", body).json()["choices"]
        # The encoder's relative positions would take 429 GiB.
        response = server.post("/v1/completions", body | {"prompt": [20] * 240_000})
        assert response.status_code == 503
        assert "out of memory for this request" in response.text
        assert server.post("/v1/completions", body).json()["choices"] == expected


def test_two_workers_serve_flan_t5_like_transformers():
    directory = download_model("google/flan-t5-small")
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(directory)
    prompts = ["Translate to German: The house is small.", "Is fire hot?", "Name a large city."]
    expected = [
        tokenizer.decode(model.generate(**ids, max_new_tokens=16)[0], skip_special_tokens=True)
        for ids in (tokenizer(text, return_tensors="pt") for text in prompts)
    ]
    assert "Haus" in expected[0]
    with start_runtime(
        directory, WORKER_NUM="2", CONV_TEMPLATE="generate", **FLOAT32_SETTINGS
    ) as server:
        completion = server.post("/v1/completions", {"prompt": prompts, "temperature": 0}).json()
        assert [choice["text"].strip() for choice in completion["choices"]] == expected
        assert server.get_chat_content(prompts[0], max_tokens=16).strip() == expected[0]
        stream_body = {"prompt": prompts[0], "temperature": 0, "max_tokens": 3, "stream": True}
        assert_stream_resumes(server, "/v1/completions", stream_body)
        workers = get_engine_processes(server)
        assert len(workers) == 2
        server.process.terminate()
        assert server.process.wait(60) == 0
        assert all(map(has_exited, workers))


def test_int8_rejects_mixture_of_experts_before_loading(tmp_path):
    directory = save_model(create_small_model("mixtral"), tmp_path)
    with (
        pytest.raises(EngineError, match="DS_DTYPE=int8 cannot quantize a mixture of experts"),
        start_runtime(directory, ENGINE="deepspeed", DS_DTYPE="int8"),
    ):
        pass
