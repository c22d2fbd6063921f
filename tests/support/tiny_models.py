"""Small random models of real architectures, and reference logprobs from transformers."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file

from tests.support.servers import download_model

TINY_MODEL_CONFIG = {
    "vocab_size": 49152,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "eos_token_id": 2,
}


def create_tiny_model(model_type, dtype=torch.bfloat16, **config_overrides):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY_MODEL_CONFIG | config_overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        if "norm" in name or "bias" in name:  # left as ones and zeros, they would hide mistakes
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.to(dtype)


def save_model(model, directory):
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(download_model()).save_pretrained(directory)
    return directory


def load_reference_model(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def save_adapter(model, directory, *, seed, base, rank=4, scale=0.1):
    """Write a random LoRA adapter in PEFT's format, and merge it into `model`."""
    torch.manual_seed(seed)
    targets, alpha, tensors = ["q_proj", "v_proj", "down_proj"], 2 * rank, {}
    for name, layer in model.named_modules():
        if name.rpartition(".")[2] in targets:
            lora_a = scale * torch.randn(rank, layer.in_features)
            lora_b = scale * torch.randn(layer.out_features, rank)
            tensors[f"base_model.model.{name}.lora_A.weight"] = lora_a
            tensors[f"base_model.model.{name}.lora_B.weight"] = lora_b
            layer.weight.data += alpha / rank * lora_b @ lora_a
    directory.mkdir()
    save_file(tensors, directory / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": alpha, "target_modules": targets}
    config["base_model_name_or_path"] = base
    (directory / "adapter_config.json").write_text(json.dumps(config))
    return model


@torch.no_grad()
def compute_reference_logprobs(model, token_ids):
    logits = model(torch.tensor([token_ids])).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(token_ids) - 1), token_ids[1:]].tolist()


def fetch_prompt_logprobs(server, token_ids, **fields):
    body = {"prompt": token_ids, "max_tokens": 0, "echo": True, "logprobs": 0, **fields}
    response = server.post("/v1/completions", body)
    assert response.ok, response.text
    return response.json()["choices"][0]["logprobs"]["token_logprobs"][1:]


def stream_completion(server, prompt_token_ids, **fields):
    """Return the generated token ids and their log-probabilities."""
    body = {"prompt": prompt_token_ids, "logprobs": 0, "ignore_eos": True, **fields}
    body |= {"stream": True, "stream_options": {"progress": True}}
    response = server.post("/v1/completions", body)
    assert response.ok, response.text
    token_ids, logprobs = [], []
    for line in response.text.split("\n"):
        if line.startswith(": tokens "):
            token_ids += map(int, re.findall(r"\d+", line))
        elif line.startswith("data: {"):
            for choice in json.loads(line.removeprefix("data: "))["choices"]:
                logprobs += choice["logprobs"]["token_logprobs"]
    return token_ids, logprobs
