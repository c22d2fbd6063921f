"""What a LoRA adapter's files require of the engine and of the base model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llm_core.errors import ModelError
from llm_core.model_files import model_directory

# vLLM allocates its adapter buffers at startup, for one of these ranks.
VLLM_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
DEFAULT_VLLM_RANK = 16  # the minimum for an engine that gets more adapters later

_DEFAULT_RANK = 8
_EMBEDDING_MODULES = ("embed_tokens", "lm_head")
_QUERY_TENSOR_SUFFIX = ".self_attn.q_proj.lora_A.weight"


def get_rank(adapter_config: Mapping[str, Any]) -> int:
    """Return the largest rank of any of the adapter's layers."""
    rank_pattern = adapter_config.get("rank_pattern") or {}
    ranks = [adapter_config.get("r", _DEFAULT_RANK)]
    ranks += rank_pattern.values() if isinstance(rank_pattern, dict) else [rank_pattern]
    if not all(isinstance(rank, int) and rank > 0 for rank in ranks):
        raise ModelError("r and rank_pattern in adapter_config.json must be positive integers")
    return int(max(ranks))


def round_up_vllm_rank(rank: int) -> int:
    if rank > max(VLLM_RANKS):
        raise ModelError(
            f"LoRA rank {rank} exceeds vLLM's maximum of {max(VLLM_RANKS)}; "
            "merge the adapter into its base model first"
        )
    return min(size for size in VLLM_RANKS if size >= rank)


def targets_embeddings(adapter_config: Mapping[str, Any]) -> bool:
    return any(name in str(adapter_config.get("target_modules")) for name in _EMBEDDING_MODULES)


def validate_hidden_size(directory: Path, model_config: Mapping[str, Any]) -> None:
    """Raise if the adapter's query projections have another width than the base model.

    vLLM pads a narrower adapter with zeros, and applies it.
    """
    hidden_size = model_config.get("hidden_size")
    if not hidden_size or "vision_config" in model_config:  # a tower has its own width
        return
    for path in model_directory.list_weight_files(directory):
        if path.suffix != ".safetensors":
            continue
        for name, tensor in model_directory.read_safetensors_header(path).tensors.items():
            shape = tensor.get("shape")
            if not (name.endswith(_QUERY_TENSOR_SUFFIX) and shape and isinstance(shape, list)):
                continue
            if shape[-1] not in (hidden_size, model_config.get("attention_hidden_size")):
                raise ModelError(
                    f"{directory} was trained on another model: {name} has the shape "
                    f"{shape}, and this model's hidden size is {hidden_size}"
                )
