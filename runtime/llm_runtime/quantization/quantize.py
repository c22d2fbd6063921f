"""Writes a model's SmoothQuant checkpoint. Inputs are validated before torch is imported."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from llm_core.errors import ModelError
from llm_core.model_files import model_directory
from llm_core.model_files.model_directory import SMOOTHQUANT_FILE
from llm_core.sizing.quantization import CheckpointInfo, describe_model_incompatibility
from llm_runtime.prompts.model_adapters import match_adapter
from llm_runtime.prompts.tokenizer_files import TokenizerFiles
from llm_runtime.quantization import calibration_data, checkpoint
from llm_runtime.smoothquant_tensors import LAYER_TENSORS
from llm_runtime.torch_libraries import block_incompatible_torch_libraries

if TYPE_CHECKING:
    from llm_runtime.quantization.smoothing import SmoothQuantWeights

# Called with the stage name, the completed step count and the total step count.
type ProgressCallback = Callable[[str, int, int], None]


class QuantizationResult(NamedTuple):
    path: Path
    layer_count: int
    alphas: list[float]
    perplexity_before: float
    perplexity_after: float


def quantize_model(
    directory: Path,
    calibration_file: Path | None,
    report_progress: ProgressCallback,
    *,
    trust_remote_code: bool,
) -> QuantizationResult:
    """Calibrate the model in `directory`, and write its SmoothQuant checkpoint there."""
    _validate_source_model(directory)
    calibration_text = calibration_data.read_calibration_text(
        calibration_file or calibration_data.DEFAULT_TEXT_PATH
    )
    # Fingerprint before loading, in case the weights are replaced during calibration.
    metadata = checkpoint.build_metadata(directory)

    report_progress("Loading", 0, 1)
    block_incompatible_torch_libraries()
    import torch
    import transformers

    from llm_runtime.families.loading import load_model
    from llm_runtime.quantization.calibration import Calibrator, compute_perplexity

    adapter = match_adapter(directory.resolve().name).adapter
    tokenizer = TokenizerFiles.load(directory, adapter, trust_remote_code).tokenizer
    windows, held_out_windows = map(
        torch.tensor, calibration_data.split_into_windows(calibration_text, tokenizer)
    )
    transformers.logging.disable_progress_bar()
    calibrator = Calibrator(load_model(directory, trust_remote_code=trust_remote_code))
    report_progress("Loading", 1, 1)

    def measure_perplexity(stage: str) -> float:
        losses = []
        for loss in calibrator.compute_losses(held_out_windows):
            losses.append(loss)
            report_progress(stage, len(losses), len(held_out_windows))
        return compute_perplexity(losses)

    perplexity_before = measure_perplexity("Perplexity before")
    calibrator.smooth_layers(windows, partial(report_progress, "Smoothing"))
    perplexity_after = measure_perplexity("Perplexity after")
    report_progress("Writing", 0, 1)
    _write_checkpoint(
        _build_checkpoint_tensors(directory, calibrator.quantized_layers), metadata, directory
    )
    report_progress("Writing", 1, 1)
    layer_count = len(calibrator.quantized_layers)
    return QuantizationResult(
        directory / SMOOTHQUANT_FILE,
        layer_count,
        calibrator.alphas,
        perplexity_before,
        perplexity_after,
    )


def _validate_source_model(directory: Path) -> None:
    if model_directory.is_adapter(directory):
        raise ModelError(f"{directory} is an adapter; quantize its base model")
    config = model_directory.check_model(directory)
    if not model_directory.list_weight_files(directory):
        raise ModelError(
            f"the only weights in {directory} are {SMOOTHQUANT_FILE}; restore the original weights"
        )
    if unsupported_reason := describe_model_incompatibility(
        "smoothquant", CheckpointInfo.from_directory(directory), on_gpu=False
    ):
        raise ModelError(f"SmoothQuant {unsupported_reason}")
    if "vision_config" in config or "audio_config" in config:
        raise ModelError(
            f"text cannot calibrate all of {directory}; serve it with QUANTIZATION=ifq"
        )
    if not os.access(directory, os.W_OK):
        raise ModelError(
            f"{directory} is read-only; quantize a copy, or a directory of symlinks to its files"
        )


def _build_checkpoint_tensors(
    directory: Path, quantized_layers: dict[str, SmoothQuantWeights]
) -> dict[str, Any]:
    """Collect all tensors under the names that engines load: the original or the mapped ones."""
    from llm_runtime.quantization.source_weights import read_source_tensors

    tensors, remaining_layers = {}, dict(quantized_layers)
    for name, tensor in read_source_tensors(directory):
        layer = name.removesuffix(".weight")
        # Most checkpoints prefix tensor names with the base model's attribute name.
        unprefixed = layer.partition(".")[2]
        if result := remaining_layers.pop(layer, None) or remaining_layers.pop(unprefixed, None):
            for part, value in zip(LAYER_TENSORS, result, strict=True):
                tensors[f"{layer}.{part}"] = value.contiguous()
        else:
            tensors[name] = tensor.clone().contiguous()  # safetensors rejects shared storage
    if remaining_layers:
        raise ModelError(
            f"{directory} stores {next(iter(remaining_layers))} under a different name "
            "than transformers uses; serve it with QUANTIZATION=ifq"
        )
    return tensors


def _write_checkpoint(tensors: dict[str, Any], metadata: dict[str, str], directory: Path) -> None:
    """Write the checkpoint atomically, so that a failure leaves any previous one intact."""
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        with tempfile.TemporaryDirectory(prefix=".quantize-", dir=directory) as temporary_directory:
            temporary_path = Path(temporary_directory, "checkpoint.tmp")
            save_file(tensors, temporary_path, metadata)
            # Copy the model's permissions: pods rarely run as the file's owner.
            temporary_path.chmod(
                stat.S_IMODE((directory / model_directory.CONFIG_FILE).stat().st_mode)
            )
            with temporary_path.open("rb") as file:
                os.fsync(file.fileno())
            temporary_path.replace(directory / SMOOTHQUANT_FILE)
    except (OSError, SafetensorError) as error:
        raise ModelError(f"{directory / SMOOTHQUANT_FILE} cannot be written: {error}") from None
