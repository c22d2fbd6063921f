"""Cases that need a running server: tensor parallelism, and vLLM's own API server."""

import re
import subprocess
import sys

import pytest
import requests

from tests.runtime.families import reference, source_checkpoints
from tests.runtime.families.source_checkpoints import CONTEXT_LENGTH, PROMPT_LENGTHS, TOKEN_IDS
from tests.support.servers import create_symlink_copy, start_runtime
from tests.support.tiny_models import fetch_prompt_logprobs
from tests.support.vllm_server import start_vllm_server


@pytest.mark.parametrize("engine", ["vllm", "deepspeed"])
def test_tensor_parallel_alibi_and_adapter_match_reference(
    get_checkpoint_directory, tmp_path, engine
):
    name = "baichuan2-13b"
    merged_weights = source_checkpoints.write_adapter(name, tmp_path / "tuned")
    settings = {"ENGINE": engine, "TP": "2", "DTYPE": "float32", "OMP_NUM_THREADS": "1"}
    with start_runtime(
        get_checkpoint_directory(name), "--adapter", f"tuned={tmp_path / 'tuned'}", **settings
    ) as server:
        for model, weights in ((name, None), ("tuned", merged_weights)):
            expected = reference.compute_logprobs(name, TOKEN_IDS, weights=weights)
            assert fetch_prompt_logprobs(server, TOKEN_IDS, model=model) == pytest.approx(
                expected, abs=1e-3
            )
        assert server.post_chat("hello").json()["usage"]["completion_tokens"] > 0


def test_run_rejects_unsupported_model_before_importing_torch(get_checkpoint_directory, tmp_path):
    (create_symlink_copy(get_checkpoint_directory("aquila"), tmp_path) / "config.json").unlink()
    source_checkpoints.write_json(tmp_path / "config.json", {"model_type": "mpt"})
    program = "from llm_cli.run import main; main()"
    command = [sys.executable, "-X", "importtime", "-c", program, "--model-path", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode != 0
    assert "MPT models; use the angel-deepspeed image" in result.stderr
    assert not re.search(r"\| +(torch|transformers|vllm)$", result.stderr, re.MULTILINE)


def test_vllm_server_serves_mapped_family_with_legacy_flags(get_checkpoint_directory, tmp_path):
    merged_weights = source_checkpoints.write_adapter("qwen", tmp_path / "tuned")
    directory = get_checkpoint_directory("qwen")
    flags = f"--model {directory} --trust-remote-code --max-model-len {CONTEXT_LENGTH} "
    flags += f"--dtype float32 --enable-lora --lora-modules tuned={tmp_path / 'tuned'}"
    with start_vllm_server(flags) as url:
        for length in PROMPT_LENGTHS:
            body = {"model": "tuned", "prompt": TOKEN_IDS[:length], "max_tokens": 1, "echo": True}
            response = requests.post(
                f"{url}/v1/completions", json=body | {"logprobs": 1}, timeout=120
            )
            logprobs = response.json()["choices"][0]["logprobs"]["token_logprobs"][1:length]
            expected = reference.compute_logprobs(
                "qwen", TOKEN_IDS[:length], weights=merged_weights
            )
            assert logprobs == pytest.approx(expected, abs=1e-3)
        response = requests.post(f"{url}/tokenize", json={"prompt": "hello<|im_end|>"}, timeout=120)
        assert response.json()["tokens"] == [259, 262]
        # With dynamic NTK, the keys of a shared prefix depend on the prompt length.
        assert 'enable_prefix_caching="False"' in requests.get(f"{url}/metrics", timeout=120).text
