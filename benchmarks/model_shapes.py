"""Writes well-known models with real safetensors headers and sparse weight files."""

import json
import math
from pathlib import Path
from typing import Any

ConfigDict = dict[str, Any]
Shapes = dict[str, list[int]]

_SHARD_BYTES = 5 * 10**9


def _build_config(
    kind: str, hidden: int, mlp: int, layers: int, heads: int, vocabulary: int, /, **rest: Any
) -> ConfigDict:
    return {
        "architectures": [f"{kind}ForCausalLM"],
        "model_type": kind.lower(),
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocabulary,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        **rest,
    }


def _build_gqa_config(kv_head_count: int, context: int) -> ConfigDict:
    return {"num_key_value_heads": kv_head_count, "max_position_embeddings": context}


def _build_auto_map(module: str, name: str) -> ConfigDict:
    return {"auto_map": {"AutoConfig": f"configuration_{module}.{name}Config"}}


_LLAMA_3_1 = _build_gqa_config(8, 131072) | {
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    }
}
_QWEN = _build_auto_map("qwen", "QWen") | {
    "architectures": ["QWenLMHeadModel"],
    "kv_channels": 128,
    "max_position_embeddings": 32768,
    "seq_length": 8192,
}
_NO_WINDOW: ConfigDict = {"sliding_window": 131072, "use_sliding_window": False}
_BAICHUAN = _build_auto_map("baichuan", "Baichuan") | {"model_max_length": 4096}
_DEEPSEEK = _build_auto_map("deepseek", "Deepseek") | {
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rope_scaling": {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096},
}

CONFIGS = {
    "LLaMA-65B": _build_config("Llama", 8192, 22016, 80, 64, 32000, max_position_embeddings=2048),
    "Llama-2-7B": _build_config("Llama", 4096, 11008, 32, 32, 32000, **_build_gqa_config(32, 4096)),
    "Llama-2-13B": _build_config(
        "Llama", 5120, 13824, 40, 40, 32000, **_build_gqa_config(40, 4096)
    ),
    "Llama-2-70B": _build_config("Llama", 8192, 28672, 80, 64, 32000, **_build_gqa_config(8, 4096)),
    "Llama-3-8B": _build_config("Llama", 4096, 14336, 32, 32, 128256, **_build_gqa_config(8, 8192)),
    "Llama-3.1-70B": _build_config("Llama", 8192, 28672, 80, 64, 128256, **_LLAMA_3_1),
    "Qwen-7B": _build_config("Qwen", 4096, 22016, 32, 32, 151936, **_QWEN),
    "Qwen-14B": _build_config("Qwen", 5120, 27392, 40, 40, 152064, **_QWEN),
    "Qwen-72B": _build_config("Qwen", 8192, 49152, 80, 64, 152064, **_QWEN | {"seq_length": 32768}),
    "Qwen2.5-7B": _build_config(
        "Qwen2", 3584, 18944, 28, 28, 152064, **_build_gqa_config(4, 32768), **_NO_WINDOW
    ),
    "Qwen2.5-14B": _build_config(
        "Qwen2", 5120, 13824, 48, 40, 152064, **_build_gqa_config(8, 32768)
    ),
    "Qwen2.5-72B": _build_config(
        "Qwen2", 8192, 29568, 80, 64, 152064, **_build_gqa_config(8, 32768)
    ),
    "Baichuan2-7B": _build_config("Baichuan", 4096, 11008, 32, 32, 125696, **_BAICHUAN),
    "Baichuan2-13B": _build_config("Baichuan", 5120, 13696, 40, 40, 125696, **_BAICHUAN),
    "Mixtral-8x7B": _build_config(
        "Mixtral", 4096, 14336, 32, 32, 32000, **_build_gqa_config(8, 32768)
    )
    | {"num_local_experts": 8, "sliding_window": None},
    "DeepSeek-V2-Lite": _build_config(
        "DeepseekV2", 2048, 10944, 27, 16, 102400, **_build_gqa_config(16, 163840)
    )
    | _DEEPSEEK
    | {"model_type": "deepseek_v2", "q_lora_rank": None, "first_k_dense_replace": 1}
    | {"moe_intermediate_size": 1408, "n_routed_experts": 64, "n_shared_experts": 2},
    "DeepSeek-V3": _build_config(
        "DeepseekV3", 7168, 18432, 61, 128, 129280, **_build_gqa_config(128, 163840)
    )
    | _DEEPSEEK
    | {"model_type": "deepseek_v3", "q_lora_rank": 1536, "first_k_dense_replace": 3}
    | {"moe_intermediate_size": 2048, "n_routed_experts": 256, "n_shared_experts": 1}
    | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}},
}


def write_model(directory: Path, config: ConfigDict) -> Path:
    directory.mkdir(parents=True)
    shards: list[ConfigDict] = [{}]
    end = 0
    for name, shape in _get_tensor_shapes(config).items():
        is_packed = "quantization_config" in config and "_proj" in name
        dtype, width = ("F8_E4M3", 1) if is_packed else ("BF16", 2)
        if end > _SHARD_BYTES:
            shards.append({})
            end = 0
        span = [end, end := end + math.prod(shape) * width]
        shards[-1][f"{name}.weight"] = {"dtype": dtype, "shape": shape, "data_offsets": span}

    weight_map: dict[str, str] = {}
    for number, tensors in enumerate(shards, start=1):
        path = directory / f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_sparse_shard(path, tensors)
        weight_map |= dict.fromkeys(tensors, path.name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "tokenizer.json").write_text("{}")
    return directory


def _write_sparse_shard(path: Path, tensors: ConfigDict) -> None:
    header = json.dumps(tensors).encode()
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + max(each["data_offsets"][1] for each in tensors.values()))


def _get_tensor_shapes(config: ConfigDict) -> Shapes:
    hidden = config["hidden_size"]
    shapes = {name: [config["vocab_size"], hidden] for name in ("model.embed_tokens", "lm_head")}
    for layer in range(config["num_hidden_layers"]):
        norms = {"input_layernorm": [hidden], "post_attention_layernorm": [hidden]}
        parts = norms | _get_attention_shapes(config) | _get_mlp_shapes(config, layer)
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in parts.items()}
    return shapes


def _get_attention_shapes(config: ConfigDict) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if rank := config.get("kv_lora_rank"):
        nope_size, rotary, value = (
            config[f"{part}_head_dim"] for part in ("qk_nope", "qk_rope", "v")
        )
        query_rank = config["q_lora_rank"]
        return {
            **({"q_a_proj": [query_rank, hidden]} if query_rank else {}),
            "q_proj": [heads * (nope_size + rotary), query_rank or hidden],
            "kv_a_proj": [rank + rotary, hidden],
            "kv_b_proj": [heads * (nope_size + value), rank],
            "o_proj": [hidden, heads * value],
        }
    kv_size = hidden // heads * config.get("num_key_value_heads", heads)
    rows = {"q_proj": hidden, "k_proj": kv_size, "v_proj": kv_size, "o_proj": hidden}
    return {name: [count, hidden] for name, count in rows.items()}


def _get_mlp_shapes(config: ConfigDict, layer: int) -> Shapes:
    """Return one layer's MLP shapes, with its experts stacked in one tensor."""
    width, experts = config["intermediate_size"], config.get("num_local_experts", 1)
    if config["model_type"] == "qwen":
        width //= 2
    if layer >= config.get("first_k_dense_replace", math.inf):
        width = config["moe_intermediate_size"]
        experts = config["n_routed_experts"] + config["n_shared_experts"]
    shape = [experts * width, config["hidden_size"]]
    return {"gate_proj": shape, "up_proj": shape, "down_proj": shape[::-1]}
