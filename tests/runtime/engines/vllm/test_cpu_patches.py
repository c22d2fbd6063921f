"""These fail when a new CPU build of vLLM renames something that the engine overrides or patches.

A renamed import fails by itself. A renamed attribute would only leave its patch without effect.
"""

import subprocess
import sys

import transformers

from tests.support.servers import start_runtime
from tests.support.tiny_models import save_model

PROGRAM = r"""
import inspect, pkgutil, re

PATCHED_ATTRIBUTES = {
    "vllm.v1.core.sched.scheduler:Scheduler": [
        "_free_request", "update_draft_token_ids", "dynamic_sd_lookup", "max_num_scheduled_tokens"
    ],
    "vllm.v1.worker.cpu_worker:CPUWorker": [
        "load_model", "determine_available_memory", "initialize_from_config", "sample_tokens"
    ],
    "vllm.v1.worker.gpu_model_runner:GPUModelRunner": [
        "_get_prompt_logprobs_dict", "_set_active_loras", "num_prompt_logprobs", "_sample"
    ],
    "vllm.v1.sample.sampler:Sampler": ["gather_logprobs"],
    "vllm.model_executor.model_loader:DefaultModelLoader": [
        "_prepare_weights", "_get_weights_iterator"
    ],
    "vllm.model_executor.models.llama:LlamaAttention": ["rotary_emb", "attn"],
    "vllm.lora.lora_model:LoRAModel": ["from_local_checkpoint"],
    "vllm.renderers.hf": ["maybe_make_thread_pool"],
    "vllm.v1.sample.rejection_sampler": ["expand_batch_to_tokens"],
    "vllm.v1.worker.gpu_model_runner": ["build_logitsprocs"],
    "vllm:SamplingParams": ["_validate_spec_decode"],
}
for qualified_name, attributes in PATCHED_ATTRIBUTES.items():
    owner = pkgutil.resolve_name(qualified_name)
    for name in attributes:
        assert hasattr(owner, name) or re.search(rf"self\.{name}\b", inspect.getsource(owner)), name

from llm_runtime.engines.vllm.cpu import inlined_layers
from vllm.model_executor.models import llama, qwen2, qwen3
class_names = {*vars(llama), *vars(qwen2), *vars(qwen3)}
assert inlined_layers._DECODER_LAYER_CLASSES <= class_names
assert inlined_layers._ATTENTION_CLASSES | inlined_layers._MLP_CLASSES <= class_names

import torch
from llm_runtime.engines.vllm.cpu import float16_weights
from vllm.model_executor.layers import vocab_parallel_embedding as embeddings

def list_packed_layers(*layer_classes):
    layers = [object.__new__(layer_class) for layer_class in layer_classes]
    with float16_weights.pack_weights_as_float16():
        for layer in layers:
            vars(layer)["weight"] = torch.ones(32, 32)
            embeddings.UnquantizedEmbeddingMethod().process_weights_after_loading(layer)
    return [layer.cpu_linear is not torch.nn.functional.linear for layer in layers]

# An embedding gets a packed copy only if it may serve as the head.
Embedding, Head = embeddings.VocabParallelEmbedding, embeddings.ParallelLMHead
assert list_packed_layers(Embedding, Head) == [False, True]
assert list_packed_layers(Embedding) == [True]
"""


def test_patched_attributes_exist():
    # In a child process, since importing the CPU worker patches torch.
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_model_without_length_in_config_serves(tmp_path):
    config = transformers.BloomConfig(vocab_size=49152, hidden_size=128, n_layer=2, n_head=4)
    with start_runtime(save_model(transformers.BloomForCausalLM(config), tmp_path)) as server:
        assert server.post_chat(ignore_eos=True).json()["usage"]["completion_tokens"] == 12
