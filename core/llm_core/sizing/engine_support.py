"""Checks that an engine supports a model's type, task, quantization and context length."""

import re
import tomllib
from functools import cache
from importlib.resources import files
from typing import Any

from llm_core.errors import ModelError, SettingError
from llm_core.model_files.architectures import (
    build_remote_code_error,
    check_engine_support,
    get_model_family,
    is_cross_encoder,
)
from llm_core.settings import Settings
from llm_core.sizing.model_info import ModelMetadata

NON_VLLM_QUANT_METHODS = (
    "aqlm",
    "bitnet",
    "bitsandbytes",
    "eetq",
    "higgs",
    "hqq",
    "quanto",
    "vptq",
)

_OTHER_RUNTIME_QUANT_METHODS = ("MLX", "exl2", "exl3")
_CONVERSION_FLAG = re.compile(r"--(convert|runner|hf.overrides)\b")
# By the suffix of the architecture's name.
_UNSERVED_TASKS = {
    ("ForSequenceClassification",): "a text classifier with several labels",
    ("ForRanking",): "a reranker with its own prompt format",
    ("ForTokenClassification", "ForQuestionAnswering"): "a token classifier",
    ("RewardModel", "ForRewardModeling"): "a reward model",
    ("ForImageClassification", "ForVideoClassification"): "an image or video classifier",
    ("ForAudioClassification", "ForCTC"): "a speech model",
}


@cache
def load_built_in_model_types() -> dict[str, set[str]]:
    """Load the model types that transformers supports, and those that vLLM adds."""
    types_by_library = tomllib.loads(files(__package__).joinpath("model_types.toml").read_text())
    return {library: set(names.split()) for library, names in types_by_library.items()}


def is_known_model_type(config: dict[str, Any], engine: str) -> bool:
    built_in = load_built_in_model_types()
    types = built_in["transformers"] | built_in.get(engine, set())
    return get_model_family(config) is not None or str(config.get("model_type")) in types


def check_model_support(config: dict[str, Any], settings: Settings) -> None:
    check_engine_support(config, settings.engine, trust_remote_code=settings.trust_remote_code)
    has_remote_code = (
        isinstance(classes := config.get("auto_map"), dict) and "AutoConfig" in classes
    )
    if (
        has_remote_code
        and not settings.trust_remote_code
        and not is_known_model_type(config, settings.engine)
    ):
        raise build_remote_code_error(f"the model type {config.get('model_type')}")


def validate_task(model: ModelMetadata, settings: Settings) -> None:
    """Raise for a model whose task is not served, unless the engine is to convert it."""
    if is_cross_encoder(model.checkpoint.config):
        return
    if settings.engine == "deepspeed":
        is_converted = model.is_sentence_transformer
    else:
        is_converted = any(map(_CONVERSION_FLAG.match, settings.engine_args))
    for suffixes, description in _UNSERVED_TASKS.items():
        if model.architecture.endswith(suffixes) and not is_converted:
            raise ModelError(
                f"{model.architecture} is {description}; only text generation, embedding, "
                "cross-encoder and Whisper models are served, so run another server with "
                "spec.command"
            )


def validate_checkpoint_quantization(config: dict[str, Any], *, is_stock_vllm: bool) -> None:
    """Raise for an unsupported format. A custom image may add a method through a vLLM plugin."""
    quantization = config.get("quantization_config")
    method = str(quantization.get("quant_method", "")) if isinstance(quantization, dict) else ""
    match config.get("quantization"):
        case {"bits": _, "group_size": _} if not method:
            method = "MLX"
    if method in _OTHER_RUNTIME_QUANT_METHODS or (
        is_stock_vllm and method in NON_VLLM_QUANT_METHODS
    ):
        raise ModelError(
            f"this checkpoint is quantized in {method} format, which the engine does not load; "
            "serve the model's 16-bit release, or an AWQ or GPTQ one"
        )


def check_context_length(model: ModelMetadata, settings: Settings) -> None:
    """Raise if MAX_MODEL_LEN exceeds the model's limit.

    Skipped for the project's own model families and with vLLM flags, which may extend the context.
    """
    config, requested = model.checkpoint.config, settings.max_model_len
    maximum = model.get_context_length(settings.engine).maximum
    if not (maximum and requested) or get_model_family(config) or settings.engine_args:
        return
    if requested > maximum and is_known_model_type(config, settings.engine):
        raise build_context_length_error(requested, maximum)


def build_context_length_error(requested: int, maximum: int) -> SettingError:
    return SettingError(
        f"MAX_MODEL_LEN={requested} is more than the model's context of {maximum} tokens; lower it"
    )
