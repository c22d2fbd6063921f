"""Which engine loads each model family, and the error when the selected engine cannot.

A model that is not listed is left to the engine's own library.
"""

import shlex
from collections.abc import Mapping
from enum import Enum, auto
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from llm_core.errors import ModelError

_USE_DEEPSPEED_HINT = "use the angel-deepspeed image (ENGINE=deepspeed)"
_TRUST_REMOTE_CODE_HINT = "set TRUST_REMOTE_CODE=1 if you trust that code"
_GLM4_VOCAB_SIZE = 151_552
_MAX_SCANNED_ENTRIES = 200  # a volume's root may hold millions


class LoadMethod(Enum):
    MAPPING = auto()  # both engines, as the Llama or Qwen2 model that it is equivalent to
    TRANSFORMERS = auto()  # DeepSpeed only
    REMOTE_CODE = auto()  # DeepSpeed only, with TRUST_REMOTE_CODE


class ModelFamily(NamedTuple):
    name: str
    load_method: LoadMethod


_T5 = ModelFamily("T5", LoadMethod.TRANSFORMERS)
_FAMILIES_BY_MODEL_TYPE = {
    "aquila": ModelFamily("Aquila", LoadMethod.MAPPING),
    "baichuan": ModelFamily("Baichuan", LoadMethod.MAPPING),
    "chatglm": ModelFamily("ChatGLM2/3", LoadMethod.MAPPING),
    "internlm": ModelFamily("InternLM 1", LoadMethod.MAPPING),
    "qwen": ModelFamily("Qwen 1", LoadMethod.MAPPING),
    "t5": _T5,
    "mt5": _T5,
    "umt5": _T5,
    "mpt": ModelFamily("MPT", LoadMethod.TRANSFORMERS),
    "rwkv": ModelFamily("RWKV", LoadMethod.TRANSFORMERS),
    "codet5p": ModelFamily("CodeT5+ of 2B or more", LoadMethod.REMOTE_CODE),
    "rwkv5": ModelFamily("RWKV 5", LoadMethod.REMOTE_CODE),
    "rwkv6": ModelFamily("RWKV 6", LoadMethod.REMOTE_CODE),
    "yuan": ModelFamily("Yuan 2", LoadMethod.REMOTE_CODE),
}
# Other architectures that use a mapped family's model type, each with a key that only it sets.
_REMOTE_CODE_VARIANTS = (
    ("chatglm", "inner_hidden_size", "ChatGLM 1"),
    ("chatglm", "position_encoding_2d", "ChatGLM 1"),
    ("chatglm", "pre_seq_len", "ChatGLM with a P-tuning prefix"),
    ("chatglm", "quantization_bit", "ChatGLM in its own int4 or int8 format"),
    ("qwen", "visual", "Qwen-VL"),
    ("qwen", "audio", "Qwen-Audio"),
)


def get_model_type(config: Mapping[str, Any]) -> str:
    """Return the model type. Aquila2 34B declares `llama`, with an architecture no engine has."""
    is_aquila = config.get("architectures") == ["AquilaForCausalLM"]
    return "aquila" if is_aquila else str(config.get("model_type"))


def get_model_family(config: Mapping[str, Any]) -> ModelFamily | None:
    """Look up the family of a model's `config.json`. None if it needs no special handling."""
    model_type = get_model_type(config)
    for base_model_type, key, name in _REMOTE_CODE_VARIANTS:
        if model_type == base_model_type and config.get(key):
            return ModelFamily(name, LoadMethod.REMOTE_CODE)
    if model_type == "chatglm" and config.get("padded_vocab_size") == _GLM4_VOCAB_SIZE:
        return None  # GLM-4 has another tokenizer, and vLLM keeps it
    return _FAMILIES_BY_MODEL_TYPE.get(model_type)


def is_cross_encoder(config: Mapping[str, Any]) -> bool:
    """Return whether the model is a sequence classifier with one label, which is its score."""
    match config:
        case {"architectures": [str(name), *_]} if name.endswith("ForSequenceClassification"):
            labels = config.get("id2label")
            return (len(labels) if isinstance(labels, dict) else config.get("num_labels")) == 1
    return False


def is_whisper(config: Mapping[str, Any]) -> bool:
    return config.get("model_type") == "whisper"


def is_mapped_family(config: Mapping[str, Any]) -> bool:
    family = get_model_family(config)
    return family is not None and family.load_method is LoadMethod.MAPPING


def is_built_in_family(config: Mapping[str, Any]) -> bool:
    """Return whether the model loads without its remote code, which no longer runs."""
    family = get_model_family(config)
    return family is not None and family.load_method is not LoadMethod.REMOTE_CODE


def check_engine_support(
    config: Mapping[str, Any], engine: str, *, trust_remote_code: bool
) -> None:
    """Raise a `ModelError` that says what to change, if `engine` cannot load the model."""
    if is_whisper(config) and engine == "deepspeed":
        raise ModelError(
            "the DeepSpeed engine does not serve Whisper models; "
            "use the angel-vllm image (ENGINE=vllm)"
        )
    match get_model_family(config):
        case ModelFamily(name, LoadMethod.MAPPING):
            _check_quantized_format(name, config.get("quantization_config"))
        case ModelFamily(name, LoadMethod.TRANSFORMERS) if engine != "deepspeed":
            raise ModelError(f"vLLM does not load {name} models; {_USE_DEEPSPEED_HINT}")
        case ModelFamily(name, LoadMethod.REMOTE_CODE) if (
            engine != "deepspeed" or not trust_remote_code
        ):
            raise build_remote_code_error(name, engine)


def build_remote_code_error(name: str, engine: str | None = None) -> ModelError:
    """Build the error for a model that needs remote code. Pass `engine` if vLLM cannot run it."""
    hint = (
        f"{_USE_DEEPSPEED_HINT}, and {_TRUST_REMOTE_CODE_HINT}"
        if engine == "vllm"
        else _TRUST_REMOTE_CODE_HINT
    )
    return ModelError(f"{name} loads only through the code in the model directory; {hint}")


def reject_raw_rwkv_checkpoint(path: Path) -> None:
    """Raise if `path` is an RWKV `.pth` file, or a directory with one and no `config.json`."""
    try:
        if (path / "config.json").exists():
            return
        files = islice(path.iterdir(), _MAX_SCANNED_ENTRIES) if path.is_dir() else [path]
        raw_checkpoints = [
            f for f in files if f.suffix == ".pth" and "rwkv" in str(f).lower() and f.exists()
        ]
    except OSError:
        return  # the directory check reports why it cannot be read
    if raw_checkpoints:
        checkpoint = str(min(raw_checkpoints))
        raise ModelError(
            f"{checkpoint} is a raw RWKV checkpoint; convert it with "
            f"`python -m llm_runtime.families.rwkv {shlex.quote(checkpoint)} OUTPUT_DIRECTORY`, "
            f"and {_USE_DEEPSPEED_HINT}"
        )


def _check_quantized_format(name: str, quantization: Any) -> None:
    """Raise unless the format is GPTQ or AWQ, the only ones whose fused layers can be split."""
    if not quantization:
        return
    method = quantization.get("quant_method") if isinstance(quantization, dict) else None
    if method not in ("gptq", "awq"):
        raise ModelError(
            f"this {name} checkpoint is quantized with {method or 'its own code'}, which does not "
            "load; serve the 16-bit one with QUANTIZATION=ifq or ifq_nf4"
        )
