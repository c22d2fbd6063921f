"""Loads LoRA adapters unmerged, so that they share one copy of the base model's weights.

PEFT's own layers cannot wrap a sharded or packed layer.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from llm_core.errors import ModelError
from llm_runtime.engines.deepspeed.model.layers import LoraAdapter, LoraWeights
from llm_runtime.families import lora
from llm_runtime.families.mapping import FamilyMapping

_LORA_WEIGHT_PATTERN = re.compile(r"base_model\.model\.(.+)\.lora_[AB]\.weight")
# PEFT saves these unchanged weights with an adapter that targets the LM head.
_BASE_WEIGHT_PATTERN = re.compile(r".+\.base_layer\.weight")
# These modify the base weights, so their adapters do not apply to the original base model.
_BASE_MODIFYING_INIT_METHODS = ("pissa", "olora", "corda", "loftq", "lora_ga")
_DEFAULT_ALPHA = 8


def load_lora_adapter(directory: Path, mapping: FamilyMapping | None) -> LoraAdapter:
    config, tensors = lora.load_lora_checkpoint(directory, mapping)
    if unsupported_feature := _find_unsupported_feature(config, list(tensors)):
        raise ModelError(
            f"{directory} is not a plain LoRA adapter: {unsupported_feature}; merge it first"
        )
    weights_by_layer = {}
    for layer in {match[1] for match in map(_LORA_WEIGHT_PATTERN.fullmatch, tensors) if match}:
        lora_a, lora_b = (
            tensors.get(f"base_model.model.{layer}.lora_{suffix}.weight") for suffix in "AB"
        )
        if lora_a is None or lora_b is None:
            raise ModelError(f"{directory} lacks lora_A or lora_B for {layer}; copy it again")
        weights_by_layer[layer] = LoraWeights(
            lora_a, lora_b.float() * _compute_scaling(config, layer, rank=len(lora_a))
        )
    return LoraAdapter(directory, weights_by_layer)


def _find_unsupported_feature(config: dict[str, Any], tensor_names: list[str]) -> str | None:
    if str(init_method := config.get("init_lora_weights")).startswith(_BASE_MODIFYING_INIT_METHODS):
        return f"it sets init_lora_weights={init_method}"
    for key in ("use_dora", "alora_invocation_tokens", "layer_replication", "target_parameters"):
        if config.get(key):
            return f"it sets {key}"
    non_lora_names = (name for name in tensor_names if not _LORA_WEIGHT_PATTERN.fullmatch(name))
    return next(
        (f"it has {name}" for name in non_lora_names if not _BASE_WEIGHT_PATTERN.fullmatch(name)),
        None,
    )


def _compute_scaling(config: dict[str, Any], layer: str, *, rank: int) -> float:
    from peft.utils.other import get_pattern_key  # a slow import, which most models never need

    alphas = config.get("alpha_pattern") or {}
    alpha = alphas.get(get_pattern_key(alphas, layer), config.get("lora_alpha", _DEFAULT_ALPHA))
    return float(alpha / (math.sqrt(rank) if config.get("use_rslora") else rank))


def validate_adapter_shapes(adapter: LoraAdapter, layer_shapes: Mapping[str, list[int]]) -> None:
    """Raise unless every adapter weight matches one of the unsharded `layer_shapes`.

    Otherwise an adapter of another model would be partially applied.
    """
    for name, (lora_a, lora_b) in adapter.weights_by_layer.items():
        # In any order, since GPT-2 keeps its weights transposed.
        if sorted(layer_shapes.get(name, ())) != sorted((len(lora_b), lora_a.shape[1])):
            raise ModelError(
                f"{adapter.directory} was trained on another model: this one has no {name} with "
                f"{lora_a.shape[1]} inputs and {len(lora_b)} outputs; "
                "set BASE_MODEL_PATH to its base"
            )
