"""Features of the vLLM engine that need a model or a setting of their own."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.gpu.synthetic_model import write_tokenizer
from tests.gpu.reference import (
    MAX_ROUNDING_ERROR,
    build_prompt,
    complete_concurrently,
    compute_completion_error,
    measure_prompt_error,
)
from tests.support.generated_models import VOCABULARY_SIZE, write_generated_model
from tests.support.servers import start_runtime, wait_until
from tests.support.tiny_models import load_reference_model, stream_completion

pytestmark = pytest.mark.gpu


@pytest.mark.xdist_group("offload")
def test_kv_offload_restores_evicted_prefix(model_directory, start_server):
    reference, seeds = load_reference_model(model_directory), iter(range(10_000))

    def restore_evicted_prefix():
        prompts = [build_prompt(600, next(seeds)) for _ in range(6)]  # three times the GPU's cache
        for prompt in prompts:
            stream_completion(server, prompt, max_tokens=1)
        cached_count = server.get_metric("cached_prompt_tokens_total")
        completions = complete_concurrently(server, prompts[:1], temperature=0)
        assert compute_completion_error(reference, prompts[:1], completions) < MAX_ROUNDING_ERROR
        return server.get_metric("cached_prompt_tokens_total") - cached_count > 500

    flags = ["--num-gpu-blocks-override=75"]
    with start_server(model_directory, *flags, KV_OFFLOAD_GIB="0.25") as server:
        wait_until(restore_evicted_prefix, 20)  # the host memory is pinned in the background


@pytest.mark.xdist_group("nan")
def test_nan_logits_fail_only_their_request_while_drafting(tmp_path, start_server):
    nan_token_id, path = 299, write_generated_model(tmp_path) / "model.safetensors"
    tensors = load_file(path)
    tensors["model.embed_tokens.weight"][nan_token_id] = torch.nan
    save_file(tensors, path)
    is_done = threading.Event()

    def send_valid_requests():
        fields = {"max_tokens": 200, "temperature": 0, "logit_bias": {nan_token_id: -100}}
        while not is_done.is_set():
            assert len(stream_completion(server, build_prompt(20), **fields)[0]) == 200

    with start_server(tmp_path, USE_LOOKAHEAD="1") as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(send_valid_requests) for _ in range(4)]
        try:
            wait_until(lambda: server.get_metric("lookahead_accepted_tokens_total") > 0, 20)
            body = {"prompt": [300, nan_token_id], "max_tokens": 1, "temperature": 0}
            responses = [server.post("/v1/completions", body) for _ in range(20)]
        finally:
            is_done.set()
        assert all("not finite" in response.text for response in responses)
        for client in clients:
            client.result()


@pytest.mark.xdist_group("experts")
def test_ifq_quantizes_mixture_of_experts(tmp_path, start_server):
    # Every expert is active, so rounding cannot change which ones a token is routed to.
    write_generated_model(tmp_path, "mixtral", num_local_experts=4, num_experts_per_tok=4)
    with start_server(tmp_path, QUANTIZATION="ifq") as server:
        assert measure_prompt_error(server, load_reference_model(tmp_path)) < 0.08


@pytest.mark.xdist_group("embeddings")
def test_embeddings_match_transformers(tmp_path):
    config = transformers.BertConfig(
        vocab_size=VOCABULARY_SIZE, hidden_size=256, num_hidden_layers=2, num_attention_heads=4
    )
    config.initializer_range = 0.08
    model, prompts = transformers.BertModel(config).eval(), [build_prompt(9), build_prompt(200, 1)]
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path, VOCABULARY_SIZE)
    with start_runtime(tmp_path, cold_start=True, GPU_MEMORY_UTILIZATION="0.05") as server:
        body = {"input": prompts, "add_special_tokens": False}
        results = server.post("/v1/embeddings", body).json()["data"]
    for prompt, result in zip(prompts, results, strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0, 0]
        assert torch.cosine_similarity(torch.tensor(result["embedding"]), expected, 0) > 0.999
