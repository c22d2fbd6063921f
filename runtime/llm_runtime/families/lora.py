"""Reads a LoRA adapter, and converts one that was trained on a mapped family's original modules."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from llm_core.model_files import model_directory
from llm_runtime.families.mapping import FamilyMapping
from llm_runtime.families.weights import Tensor, map_module_name, map_weights, read_weights

_PEFT_PREFIX = "base_model.model."


class LoraCheckpoint(NamedTuple):
    """A PEFT config and its tensors, with the module names of the model that the engines run."""

    config: dict[str, Any]
    tensors: dict[str, Tensor]


def load_lora_checkpoint(directory: Path, mapping: FamilyMapping | None) -> LoraCheckpoint:
    config, tensors = model_directory.check_adapter(directory), dict(read_weights(directory))
    if mapping is None:
        return LoraCheckpoint(config, tensors)
    adapted_modules = {
        name.removeprefix(_PEFT_PREFIX).partition(".lora_")[0]
        for name in tensors
        if ".lora_" in name
    }
    mapped_modules = {
        module: map_module_name(module, mapping) for module in sorted(adapted_modules)
    }
    config_overrides = {
        "target_modules": [name for names in mapped_modules.values() for name in names],
        "layers_to_transform": None,
        "layers_pattern": None,
        "rank_pattern": _expand_patterns(config.get("rank_pattern") or {}, mapped_modules),
        "alpha_pattern": _expand_patterns(config.get("alpha_pattern") or {}, mapped_modules),
    }
    return LoraCheckpoint(config | config_overrides, dict(map_weights(tensors.items(), mapping)))


def _expand_patterns(
    patterns: dict[str, Any], mapped_modules: dict[str, list[str]]
) -> dict[str, Any]:
    """Resolve PEFT patterns to mapped module names. The first pattern to match a suffix applies."""
    values: dict[str, Any] = {}
    for pattern, value in patterns.items():
        for module, names in mapped_modules.items():
            if re.fullmatch(rf"(.*\.)?({pattern})", module):
                values = dict.fromkeys(names, value) | values
    return values
