"""Families with Llama's architecture and a different `model_type`."""

from dataclasses import replace
from typing import Any

from llm_runtime.families.mapping import FamilyMapping, SourceCheckpoint

_REQUIRED_SIZE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
)
_OPTIONAL_KEYS = (
    "hidden_act",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_scaling",
    "rope_theta",
    "tie_word_embeddings",
)


def build_llama_config(source: SourceCheckpoint) -> dict[str, Any]:
    context_length = source.get_positive_int(
        "max_position_embeddings", "model_max_length", default=2048
    )
    return {
        "model_type": "llama",
        "max_position_embeddings": context_length,
        **{key: source.get_positive_int(key) for key in _REQUIRED_SIZE_KEYS},
        **source.get_passthrough_config(*_OPTIONAL_KEYS),
    }


def build_aquila_mapping(source: SourceCheckpoint) -> FamilyMapping:
    return FamilyMapping(build_llama_config(source))


def build_internlm_mapping(source: SourceCheckpoint) -> FamilyMapping:
    config = build_llama_config(source) | {"attention_bias": source.config.get("bias", True)}
    # InternLM's "dynamic" rotary type differs from the default only beyond max_position_embeddings.
    if isinstance(rotary := source.config.get("rotary"), dict):
        config["rope_theta"] = replace(source, config=rotary).get_positive_float("base", 10_000)
    return FamilyMapping(config, template="internlm-chat")
