"""Reads the weights that a SmoothQuant checkpoint is made from, and compares it with them."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors import safe_open

from llm_core.model_files.model_directory import SMOOTHQUANT_FILE
from llm_runtime.families import find_family_mapping
from llm_runtime.families.weights import map_weights, read_weights
from llm_runtime.smoothquant_tensors import LAYER_TENSORS, QWEIGHT_TENSOR

_SAMPLED_ROW_COUNT = 16
# The mean error, in quantization steps. Rounding gives 0.25; the rest allows for 16-bit scales.
_MAX_MEAN_ERROR = 0.4


def read_source_tensors(directory: Path) -> Iterator[tuple[str, Any]]:
    """Yield the original tensors under the names that engines load."""
    if mapping := find_family_mapping(directory):
        # The engines normalize the LM head while loading, so it can stay in 16 bits here.
        return map_weights(
            read_weights(directory), replace(mapping, should_normalize_lm_head=False)
        )
    return read_weights(directory)


def find_mismatched_layer(directory: Path) -> str | None:
    """Return a quantized layer whose first rows are not a rounding of the original weights."""
    with safe_open(directory / SMOOTHQUANT_FILE, "pt") as file:
        stored_names = set(file.keys())
        for name, weight in read_source_tensors(directory):
            layer, _, kind = name.rpartition(".")
            if kind != "weight" or f"{layer}.{QWEIGHT_TENSOR}" not in stored_names:
                continue
            values, scales, smoothing = (
                file.get_slice(f"{layer}.{part}") for part in LAYER_TENSORS
            )
            if values.get_shape() != list(weight.shape):
                return layer
            rows = slice(_SAMPLED_ROW_COUNT)
            row_scales = scales[rows].float().reshape(-1, 1)
            smoothed = weight[rows].float() * smoothing[:].float().reshape(1, -1)
            error = (smoothed - values[rows] * row_scales).abs()
            if error.mean() > _MAX_MEAN_ERROR * row_scales.mean():
                return layer
    return None
