"""The context length that each engine derives from a model's files."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

from llm_core.model_files.architectures import get_model_family
from llm_core.model_files.file_io import read_json
from llm_core.sizing.hf_config import HfConfig, get_language_config, get_positive_int

_FALLBACK_LENGTH = 2048  # both engines use it for a model that declares no length
_MAX_ROPE_FACTOR = 2**31
_LENGTH_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")
_VLLM_LENGTH_KEYS = (
    *_LENGTH_KEYS,
    *("seq_length", "max_target_positions", "max_seq_length", "seq_len"),
)
# With these RoPE types, vLLM takes the configured length as scaled already.
_VLLM_PRESCALED_ROPE_TYPES = (
    *("su", "longrope", "llama3", "proportional"),
    *("yarn", "deepseek_yarn", "deepseek_llama_scaling"),
)
_VLLM_DEFAULT_LENGTH_CAPS = {"embedding_gemma2": 8192}
# Their position ids start after the padding token's id.
_PADDING_OFFSET_TYPES = (
    *("camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "mpnet", "roberta"),
    *("roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "xmod"),
)


class ContextLength(NamedTuple):
    default: int  # with MAX_MODEL_LEN unset
    maximum: int | None  # the largest MAX_MODEL_LEN, if the model has a limit


class EncoderLimits(NamedTuple):
    """Limits from files other than config.json, which only vLLM applies. 0 means none."""

    max_seq_length: int = 0  # from sentence_bert_config.json
    tokenizer_max_length: int = 0


def get_context_length(config: HfConfig, engine: str, limits: EncoderLimits) -> ContextLength:
    if engine == "deepspeed":
        maximum = get_deepspeed_max_length(config)
        trained_length = get_positive_int(config, "context_length")  # RWKV's, not a hard limit
        return ContextLength(maximum or max(trained_length, _FALLBACK_LENGTH), maximum)
    if get_model_family(config):  # vLLM reads the project's translation of its configuration
        length = _get_scaled_length(get_language_config(config))
        return ContextLength(length or _FALLBACK_LENGTH, length or None)
    return _get_vllm_context_length(config, limits)


def get_deepspeed_max_length(model_config: HfConfig) -> int | None:
    config = get_language_config(model_config)
    length = _get_scaled_length(config)
    if config.get("model_type") in _PADDING_OFFSET_TYPES:
        padding_id = config.get("pad_token_id")
        return max(0, length - 1 - (padding_id if type(padding_id) is int else 1)) or None
    if "relative_attention_num_buckets" in config:
        return None  # T5's files give only the length that it was first trained on
    rope_type, rope = _get_rope_type(_get_rope_config(config)), _get_rope_config(config)
    if rope_type in ("longrope", "su", "dynamic"):
        # Past this length transformers changes the rotation, and does so for the whole batch.
        keys = ("original_max_position_embeddings", "max_position_embeddings")
        length = get_positive_int(config | rope, *keys) or length
    return length or None


def _get_vllm_context_length(model_config: HfConfig, limits: EncoderLimits) -> ContextLength:
    """Compute the length as `_get_and_verify_max_len` in vllm/config/model.py does."""
    config = get_language_config(model_config)
    declared_length = get_positive_int(config, "model_max_length")
    lengths = (get_positive_int(config, key) for key in _VLLM_LENGTH_KEYS)
    length = declared_length or min(filter(None, lengths), default=0)
    length = min(filter(None, (length, limits.tokenizer_max_length)), default=0)
    if not length and not limits.max_seq_length:
        return ContextLength(_FALLBACK_LENGTH, None)

    rope = _get_rope_config(config)
    # The configuration may hold one RoPE section for each layer type.
    ropes = [section for section in rope.values() if isinstance(section, dict)] or [rope]
    unscaled = [each for each in ropes if _get_rope_type(each) not in _VLLM_PRESCALED_ROPE_TYPES]
    factors = [1.0, *(_get_rope_factor(config, each) for each in unscaled if "factor" in each)]
    default = length = limits.max_seq_length or int(length * factors[-1])
    if any(_get_rope_type(layer_rope) in ("longrope", "su") for layer_rope in ropes):
        default = get_positive_int(config, "original_max_position_embeddings") or length
    cap = _VLLM_DEFAULT_LENGTH_CAPS.get(str(model_config.get("model_type")), default)
    return ContextLength(min(default, cap), max(length, declared_length))


def _get_scaled_length(config: HfConfig) -> int:
    length = get_positive_int(config, "model_max_length", "seq_length", *_LENGTH_KEYS)
    rope = _get_rope_config(config)
    if (rope_type := _get_rope_type(rope)) not in ("linear", "dynamic", "yarn"):
        return length  # the other types include their factor already
    if rope_type == "yarn" and "factor" in rope:
        length = get_positive_int(rope, "original_max_position_embeddings") or length
    return int(length * _get_rope_factor(config, rope))


def _get_rope_config(config: HfConfig) -> HfConfig:
    rope = config.get("rope_scaling") or config.get("rope_parameters")
    return rope if isinstance(rope, dict) else {}


def _get_rope_type(rope: HfConfig) -> Any:
    return rope.get("rope_type") or rope.get("type")


def _get_rope_factor(config: HfConfig, rope: HfConfig) -> float:
    if "gemma3" in str(config.get("model_type")):
        return 1  # its max_position_embeddings is scaled already
    factor = rope.get("factor")
    return factor if isinstance(factor, int | float) and 1 <= factor < _MAX_ROPE_FACTOR else 1


MODULES_FILE = "modules.json"
# In vLLM's order of preference.
ENCODER_CONFIG_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
_TOKENIZER_CONFIG_FILE = "tokenizer_config.json"


def read_encoder_limits(
    config: HfConfig, names: Collection[str], get_path: Callable[[str], Path]
) -> EncoderLimits:
    """Read sentence-transformers' limits. `get_path` maps one of `names` to a local path."""

    def read_size(name: str | None, key: str) -> int:
        return get_positive_int(read_json(get_path(name)), key) if name and name in names else 0

    encoder_config = next((name for name in ENCODER_CONFIG_FILES if name in names), None)
    has_absolute_positions = config.get("position_embedding_type") == "absolute"
    return EncoderLimits(
        read_size(encoder_config, "max_seq_length"),
        read_size(_TOKENIZER_CONFIG_FILE if has_absolute_positions else None, "model_max_length"),
    )
