"""Reads values from `config.json` as transformers does, without importing it."""

from typing import Any

from llm_core.model_files.architectures import is_whisper
from llm_core.model_files.model_directory import get_text_config

HfConfig = dict[str, Any]

MAX_CONFIG_INT = 2**31

_DEFAULT_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "head_dim", "vocab_size", "max_position_embeddings", "sliding_window"),
)
# transformers 4 omits these defaults from a nested `text_config`, as in LLaVA and Gemma 3.
TEXT_CONFIG_DEFAULTS = {
    model_type: dict(zip(_DEFAULT_KEYS, values, strict=True))
    for model_type, values in {
        "cohere2": (8192, 22_528, 40, 64, None, None, 256_000, 8192, 4096),
        "gemma": (3072, 24_576, 28, 16, 16, 256, 256_000, 8192, None),
        "gemma2": (2304, 9216, 26, 8, 4, 256, 256_000, 8192, 4096),
        "gemma3_text": (2304, 9216, 26, 8, 4, 256, 262_208, 131_072, 4096),
        "llama": (4096, 11_008, 32, 32, None, None, 32_000, 2048, None),
        "mistral": (4096, 14_336, 32, 32, 8, None, 32_000, 131_072, 4096),
        "qwen2": (4096, 22_016, 32, 32, 32, None, 151_936, 32_768, None),
    }.items()
}
_WHISPER_KEYS = {
    "intermediate_size": "decoder_ffn_dim",
    "num_attention_heads": "decoder_attention_heads",
    "num_hidden_layers": "decoder_layers",
}


def get_language_config(model_config: HfConfig) -> HfConfig:
    """Return the language model's configuration, with the defaults that its file omits."""
    if is_whisper(model_config):  # its num_hidden_layers is the encoder's
        return model_config | {key: model_config.get(name) for key, name in _WHISPER_KEYS.items()}
    if isinstance(thinker := model_config.get("thinker_config"), dict):  # Qwen Omni
        model_config = thinker
    nested = model_config.get("text_config")
    model_type = nested.get("model_type") if isinstance(nested, dict) else None
    if defaults := TEXT_CONFIG_DEFAULTS.get(str(model_type)):
        return {**model_config, **defaults, **model_config["text_config"]}
    return get_text_config(model_config)


def get_positive_int(config: HfConfig, *names: str) -> int:
    """Return the value of the first of `names` that is a positive integer, or 0."""
    values = (config.get(name) for name in names)
    return next((value for value in values if type(value) is int and 0 < value < MAX_CONFIG_INT), 0)


FULL_ATTENTION_LAYER_TYPES = ("full_attention", "attention", "indexed_attention", "hybrid")
SLIDING_WINDOW_LAYER_TYPES = ("sliding_attention", "chunked_attention", "hybrid_sliding")
UNCACHED_LAYER_TYPES = ("linear_attention", "mamba", "conv", "mlp", "moe")

_STATE_SPACE_KEYS = ("mamba_", "ssm_", "linear_conv_", "state_size")
# One layer in this many has full attention. Older configurations omit the period.
_FULL_LAYER_PERIODS = {"gemma2": 2, "gemma3": 6, "gemma3_text": 6}


def get_sliding_window(config: HfConfig) -> int:
    return get_positive_int(config, "sliding_window", "sliding_window_size", "attention_chunk_size")


def count_cached_layers(config: HfConfig) -> tuple[int, int] | None:
    """Count the layers that cache every token, and those that cache a window. None if unknown."""
    layer_types = config.get("layer_types") or config.get("layers_block_type")
    if isinstance(layer_types, list):
        known_types = FULL_ATTENTION_LAYER_TYPES + SLIDING_WINDOW_LAYER_TYPES + UNCACHED_LAYER_TYPES
        if not all(layer_type in known_types for layer_type in layer_types):
            return None
        # The last layers of Gemma 3n and Gemma 4 read the cache of earlier ones.
        shared_count = get_positive_int(config, "num_kv_shared_layers")
        layer_types = layer_types[: len(layer_types) - shared_count]
        return (
            sum(map(layer_types.count, FULL_ATTENTION_LAYER_TYPES)),
            sum(map(layer_types.count, SLIDING_WINDOW_LAYER_TYPES)),
        )
    if isinstance(pattern := config.get("hybrid_override_pattern"), str):  # Nemotron-H
        return pattern.count("*"), 0
    layer_count = get_positive_int(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    if not layer_count:
        return None
    if period := get_positive_int(config, "full_attention_interval", "attn_layer_period"):
        return layer_count // period, 0  # Qwen3-Next and Jamba
    if config.get("model_type") == "falcon_h1":  # each layer has attention beside its Mamba mixer
        return layer_count, 0
    if any(key.startswith(_STATE_SPACE_KEYS) for key in config):
        return None
    if not get_positive_int(config, "sliding_window") or config.get("use_sliding_window") is False:
        return layer_count, 0
    default_period = _FULL_LAYER_PERIODS.get(str(config.get("model_type")), 0)
    period = get_positive_int(config, "sliding_window_pattern") or default_period
    full_count = layer_count // period if period else 0
    return full_count, layer_count - full_count
