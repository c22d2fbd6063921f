"""Renames and splits a family's tensors as they are read. Nothing is written to disk."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from llm_core.errors import ModelError
from llm_core.model_files import model_directory
from llm_runtime.families.mapping import FamilyMapping
from llm_runtime.smoothquant_tensors import LAYER_TENSORS, SMOOTHING_TENSOR

Tensor = Any
type NamedTensors = Iterable[tuple[str, Tensor]]

# A layer's tensors, by their output dimension. GPTQ and AWQ pack outputs into int32 columns.
_UNSPLIT_TENSORS = ("lora_A", "g_idx", SMOOTHING_TENSOR)
_ROW_SPLIT_TENSORS = ("weight", "bias", "lora_B", "lora_magnitude_vector", *LAYER_TENSORS)
_COLUMN_SPLIT_TENSORS = ("qzeros", "scales")


def read_weights(directory: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield the memory-mapped tensors in `directory` under their original names."""
    from transformers.modeling_utils import load_state_dict

    for path in model_directory.list_weight_files(directory):
        yield from load_state_dict(str(path), weights_only=True).items()


def map_weights(weights: NamedTensors, mapping: FamilyMapping) -> Iterator[tuple[str, Tensor]]:
    """Apply `mapping` to model or LoRA tensors. Already mapped tensors are unchanged."""
    for source_name, tensor in weights:
        name = _apply_renames(source_name, mapping)
        if name.endswith(".inv_freq"):  # the engines recompute the rotary frequencies
            continue
        if layer := _find_fused_layer(name, mapping):
            yield from _split_fused_tensor(name, tensor, layer, mapping)
        elif mapping.should_normalize_lm_head and name.endswith("lm_head.weight"):
            yield name, torch.nn.functional.normalize(tensor.float())
        else:
            yield name, tensor


def map_module_name(source_name: str, mapping: FamilyMapping) -> list[str]:
    """Return the full names of the modules that replace the module `source_name`."""
    name = _apply_renames(f"{source_name}.", mapping)
    if layer := _find_fused_layer(name, mapping):
        return [
            name.replace(layer, target_layer)[:-1] for target_layer in mapping.fused_layers[layer]
        ]
    return [name[:-1]]


def _apply_renames(name: str, mapping: FamilyMapping) -> str:
    for old, new in mapping.renames.items():
        name = name.replace(old, new)
    return name


def _find_fused_layer(name: str, mapping: FamilyMapping) -> str | None:
    return next((layer for layer in mapping.fused_layers if f".{layer}." in name), None)


def _split_fused_tensor(
    name: str, tensor: Tensor, layer: str, mapping: FamilyMapping
) -> Iterator[tuple[str, Tensor]]:
    rows_by_layer = mapping.fused_layers[layer]
    output_size = sum(map(len, rows_by_layer.values()))
    tensor_kind = name.partition(f".{layer}.")[2].partition(".")[0]
    for target_layer, rows in rows_by_layer.items():
        if tensor_kind in _UNSPLIT_TENSORS:
            value = tensor.clone()  # loaders may modify it in place
        elif tensor_kind in _COLUMN_SPLIT_TENSORS or tensor.dtype == torch.int32:
            value = _slice_packed_columns(name, tensor, rows, output_size)
        elif tensor_kind in _ROW_SPLIT_TENSORS and tensor.shape[:1] == (output_size,):
            value = tensor[rows.start : rows.stop] if isinstance(rows, range) else tensor[rows]
        else:
            raise ModelError(
                f"{name} has shape {list(tensor.shape)}, but {model_directory.CONFIG_FILE} implies "
                f"{output_size} outputs; check that the config and the weights belong together"
            )
        yield name.replace(layer, target_layer), value


def _slice_packed_columns(
    name: str, tensor: Tensor, rows: Sequence[int], output_size: int
) -> Tensor:
    if not isinstance(rows, range):
        raise ModelError(
            f"{name} is packed, and cannot be reordered as this family needs; "
            "serve the 16-bit checkpoint with QUANTIZATION=ifq or ifq_nf4"
        )
    pack_factor = output_size // tensor.shape[1]
    return tensor[:, rows.start // pack_factor : rows.stop // pack_factor].contiguous()
