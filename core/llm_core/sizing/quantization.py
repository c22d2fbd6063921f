"""Which quantization modes a device and a model allow, and how `auto` is resolved."""

from pathlib import Path
from typing import Any, NamedTuple

from llm_core.errors import ModelError, SettingError
from llm_core.model_files import model_directory
from llm_core.model_files.model_directory import SMOOTHQUANT_FILE

# For each weight of a linear layer, including the amortized scales.
BITS_PER_WEIGHT = {"ifq": 8, "ifq_nf4": 5, "fp8": 8, "smoothquant": 8}
# NVIDIA's compute capabilities, times ten. Blackwell has no kernel for int8 activations.
_GPU_REQUIREMENTS = {
    "ifq": (range(75, 1000), "a Turing GPU or a newer one"),
    "ifq_nf4": (range(70, 1000), "a Volta GPU or a newer one"),
    "fp8": (range(89, 1000), "an Ada or Hopper GPU, or a newer one"),
    "smoothquant": (range(75, 100), "a GPU from Turing to Hopper"),
}
_EXPERT_COUNT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


class DeviceInfo(NamedTuple):
    kind: str  # "cuda", or a processor's architecture
    capability: int | None = None  # a GPU's compute capability times ten, if known


class CheckpointInfo(NamedTuple):
    """The properties of a checkpoint that determine its quantization mode."""

    source: str  # a directory or a hub id
    config: dict[str, Any]
    has_original_weights: bool = True
    has_smoothquant_weights: bool = False

    @classmethod
    def from_directory(cls, directory: Path) -> "CheckpointInfo":
        """Read `directory`. vLLM's own server may pass a hub id, which gives an empty config."""
        config = model_directory.read_config(directory) if directory.is_dir() else {}
        has_smoothquant_weights = (directory / SMOOTHQUANT_FILE).exists()
        has_original_weights = not has_smoothquant_weights or bool(
            model_directory.list_weight_files(directory)
        )
        return cls(str(directory), config, has_original_weights, has_smoothquant_weights)


def may_load_smoothquant(mode: str) -> bool:
    return mode in ("smoothquant", "auto")


def resolve_quantization_mode(mode: str, checkpoint: CheckpointInfo, device: DeviceInfo) -> str:
    """Return the effective mode, which is never `auto`. Raise if `mode` cannot run."""
    if mode == "auto":
        preferred_modes = ["smoothquant", "ifq"] if checkpoint.has_smoothquant_weights else ["ifq"]
        mode = next(
            (
                candidate
                for candidate in preferred_modes
                if not _describe_incompatibility(candidate, checkpoint, device)
            ),
            "none",
        )
    elif mode != "none" and (
        incompatibility := _describe_incompatibility(mode, checkpoint, device)
    ):
        raise SettingError(f"QUANTIZATION={mode} {incompatibility}")

    if mode == "smoothquant" and not checkpoint.has_smoothquant_weights:
        raise ModelError(
            f"{checkpoint.source} has no {SMOOTHQUANT_FILE}; write it with "
            f"`llmservice quantize {checkpoint.source}`, or use QUANTIZATION=ifq"
        )
    if mode != "smoothquant" and not checkpoint.has_original_weights:
        raise ModelError(
            f"the only weights in {checkpoint.source} are {SMOOTHQUANT_FILE}; "
            "use QUANTIZATION=smoothquant, or put the original weights back"
        )
    return mode


def check_deepspeed_int8(checkpoint: CheckpointInfo) -> None:
    """Raise if DS_DTYPE=int8 cannot run. It is `ifq` for linear layers only, on any device."""
    if incompatibility := describe_model_incompatibility("ifq", checkpoint, on_gpu=False):
        raise SettingError(
            f"DS_DTYPE=int8 {incompatibility}; unset it, or use the angel-vllm image"
        )


def describe_model_incompatibility(
    mode: str, checkpoint: CheckpointInfo, *, on_gpu: bool
) -> str | None:
    config = model_directory.get_text_config(checkpoint.config)
    if config.get("quantization_config"):
        return f"needs an unquantized checkpoint, and {checkpoint.source} is quantized already"
    has_experts = any(config.get(name) not in (None, 0, 1) for name in _EXPERT_COUNT_KEYS)
    if has_experts and not (on_gpu and mode in ("ifq", "fp8")):
        return "cannot quantize a mixture of experts, as only ifq and fp8 on a GPU can"
    return None


def _describe_incompatibility(
    mode: str, checkpoint: CheckpointInfo, device: DeviceInfo
) -> str | None:
    on_gpu = device.kind == "cuda"
    incompatibility = _describe_device_incompatibility(
        mode, device
    ) or describe_model_incompatibility(mode, checkpoint, on_gpu=on_gpu)
    return incompatibility and f"{incompatibility}; use auto, which picks what can run, or none"


def _describe_device_incompatibility(mode: str, device: DeviceInfo) -> str | None:
    capabilities, required_gpu = _GPU_REQUIREMENTS[mode]
    if device.kind == "cuda":
        if device.capability is None or device.capability in capabilities:
            return None
        return f"needs {required_gpu}, and this one has compute capability {device.capability / 10}"
    if mode == "fp8":
        return f"needs {required_gpu}, and there is none"
    if device.kind != "x86_64":
        return f"needs an NVIDIA GPU or an x86-64 processor, and this is {device.kind}"
    return None
