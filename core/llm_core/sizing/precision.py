"""Selects the compute dtype on a GPU, for both the engines and preflight."""

from collections.abc import Mapping
from typing import Any

from llm_core.errors import ModelError, SettingError
from llm_core.model_files.model_directory import get_text_config
from llm_core.settings import Settings

_VLLM_REJECTS_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")
FLOAT16_OVERFLOW_MODEL_TYPES = (*_VLLM_REJECTS_FLOAT16, "gpt_oss", "mt5", "rwkv", "t5", "umt5")
_BFLOAT16_ONLY_MODEL_TYPES = ("deepseek_v4", "deepseek_v41")


def get_requested_dtype(settings: Settings) -> str | None:
    return settings.dtype if settings.ds_dtype in (None, "int8") else settings.ds_dtype


def get_checkpoint_dtype(config: Mapping[str, Any]) -> str | None:
    """Return the dtype that `config.json` declares, at its top level or for its language model."""
    sections = (config, get_text_config(dict(config)))
    values = (section.get(key) for section in sections for key in ("dtype", "torch_dtype"))
    return next((value for value in values if isinstance(value, str)), None)


def requires_bfloat16(config: Mapping[str, Any]) -> bool:
    """Whether vLLM's GPU kernels accept no other dtype: MXFP4 (gpt-oss) and DeepSeek V4."""
    match get_text_config(dict(config)).get("quantization_config"):
        case {"quant_method": "mxfp4"}:
            return True
    return _has_model_type(config, _BFLOAT16_ONLY_MODEL_TYPES)


def get_default_gpu_dtype(config: Mapping[str, Any], *, has_bfloat16: bool) -> str:
    """Return the dtype to compute in when DTYPE is unset. `config` is the model's `config.json`.

    A float32 checkpoint, or one that declares no dtype, gets float16, which keeps three more
    bits of each weight than bfloat16 does.
    """
    if requires_bfloat16(config) or _has_model_type(config, FLOAT16_OVERFLOW_MODEL_TYPES):
        return "bfloat16" if has_bfloat16 else "float32"
    return "bfloat16" if has_bfloat16 and get_checkpoint_dtype(config) == "bfloat16" else "float16"


def validate_vllm_gpu_dtype(
    config: Mapping[str, Any], dtype: str | None, *, has_bfloat16: bool
) -> None:
    """Raise if vLLM would reject the model on this GPU. `dtype` is the DTYPE setting."""
    if requires_bfloat16(config) and not has_bfloat16:
        raise ModelError(
            "this model runs only in bfloat16, which this GPU lacks; use a GPU of compute "
            "capability 8.0 or higher, such as an A10, an L20 or an H100"
        )
    if requires_bfloat16(config) and dtype in ("float16", "float32"):
        raise SettingError(f"DTYPE={dtype} cannot load this model, which needs bfloat16; remove it")
    if dtype == "bfloat16" and not has_bfloat16:
        raise SettingError(
            "DTYPE=bfloat16 needs a GPU of compute capability 8.0 or higher; remove it"
        )
    if dtype == "float16" and config.get("model_type") in _VLLM_REJECTS_FLOAT16:
        raise SettingError(f"DTYPE=float16 overflows in a {config['model_type']} model; remove it")


def _has_model_type(config: Mapping[str, Any], model_types: tuple[str, ...]) -> bool:
    sections = (config, get_text_config(dict(config)))
    return any(section.get("model_type") in model_types for section in sections)
