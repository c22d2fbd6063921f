"""The SmoothQuant checkpoint: its layout, and the fingerprints of its source weights."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from llm_core.errors import ModelError
from llm_core.model_files import model_directory
from llm_runtime.smoothquant_tensors import (
    LAYER_TENSORS,
    QWEIGHT_TENSOR,
    SCALES_TENSOR,
    SMOOTHING_TENSOR,
)

_VERSION = "1"
_VERSION_KEY = "llmservice.version"
_SOURCE_KEY = "llmservice.source"
_FLOAT_DTYPES = ("F16", "BF16", "F32")
# Part of the format: changing these would invalidate the fingerprints of existing files.
_SAMPLE_BYTES = 4096
_UNIFORM_SAMPLE_COUNT = 64
_PICKLE_SAMPLE_COUNT = 1024


def build_metadata(directory: Path) -> dict[str, str]:
    """Build the safetensors metadata that identifies the current weights in `directory`."""
    sources = [
        _compute_file_fingerprint(path) for path in model_directory.list_weight_files(directory)
    ]
    return {"format": "pt", _VERSION_KEY: _VERSION, _SOURCE_KEY: json.dumps(sources)}


def validate_checkpoint(directory: Path) -> None:
    """Reject a checkpoint that has an unknown layout or was made from different weights."""
    path = directory / model_directory.SMOOTHQUANT_FILE
    model_directory.check_weight_file(path)
    header = model_directory.read_safetensors_header(path)
    if (version := header.metadata.get(_VERSION_KEY, _VERSION)) != _VERSION:
        raise ModelError(f"{path} is in version {version} of its format; upgrade llmservice")
    _validate_layout(path, header.tensors)
    if mismatch := _find_mismatched_source(directory, header.metadata.get(_SOURCE_KEY)):
        raise ModelError(
            f"{path} was made from other weights than {mismatch}; "
            f"run `llmservice quantize {directory}` again, or delete it"
        )


def _find_mismatched_source(directory: Path, recorded_fingerprints: str | None) -> str | None:
    """Return the weight file or layer in `directory` that the checkpoint was not made from."""
    if not recorded_fingerprints:  # another tool's file
        from llm_runtime.quantization.source_weights import find_mismatched_layer  # imports torch

        return find_mismatched_layer(directory)
    for weight_path in model_directory.list_weight_files(directory):
        if _compute_file_fingerprint(weight_path) not in recorded_fingerprints:
            return weight_path.name
    return None


def _validate_layout(path: Path, tensors: dict[str, Any]) -> None:
    layers: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors.items():
        layer, _, part = name.rpartition(".")
        layers.setdefault(layer, {})[part] = tensor
    quantized = {name: parts for name, parts in layers.items() if _is_quantized(parts)}
    if not quantized:
        raise _build_layout_error(path, tensors, list(tensors)[:8])
    for name, parts in quantized.items():
        if not _is_well_formed(parts):
            raise _build_layout_error(path, tensors, [f"{name}.{part}" for part in parts])


def _is_quantized(parts: dict[str, Any]) -> bool:
    return any(
        part in LAYER_TENSORS or tensor["dtype"] in ("I8", "U8") for part, tensor in parts.items()
    )


def _is_well_formed(parts: dict[str, Any]) -> bool:
    if parts.keys() - {"bias"} != set(LAYER_TENSORS):
        return False
    values, scales, smoothing = (parts[part] for part in LAYER_TENSORS)
    if values["dtype"] != "I8" or len(values["shape"]) != 2:
        return False
    output_size, input_size = values["shape"]
    return (
        scales["shape"] in ([output_size], [output_size, 1])
        and smoothing["shape"] in ([input_size], [1, input_size])
        and scales["dtype"] in _FLOAT_DTYPES
        and smoothing["dtype"] in _FLOAT_DTYPES
    )


def _build_layout_error(path: Path, tensors: dict[str, Any], names: Iterable[str]) -> ModelError:
    description = ", ".join(
        f"{name} ({tensors[name]['dtype']} {tensors[name]['shape']})" for name in names
    )
    return ModelError(
        f"{path} has an unknown layout, with {description or 'no tensors'}; each linear layer "
        f"needs {QWEIGHT_TENSOR} (I8 [out, in]), {SCALES_TENSOR} ([out, 1]) and "
        f"{SMOOTHING_TENSOR} ([in]), so write it again with `llmservice quantize`"
    )


def _compute_file_fingerprint(path: Path) -> str:
    """Hash samples of the file's content.

    Copying changes modification times, and hashing the whole file would double the startup time.
    """
    size = path.stat().st_size
    if path.suffix == ".safetensors":
        header = model_directory.read_safetensors_header(path)
        offsets = [header.size + tensor["data_offsets"][0] for tensor in header.tensors.values()]
        offsets += range(0, size, size // _UNIFORM_SAMPLE_COUNT + 1)
    else:
        offsets = list(range(0, size, size // _PICKLE_SAMPLE_COUNT + 1))
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for offset in sorted(offsets):
            file.seek(offset)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()
