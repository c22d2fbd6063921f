"""A transformer's dimensions, under the many names that `config.json` gives them."""

import math
from dataclasses import dataclass, replace

from llm_core.model_files.architectures import is_whisper
from llm_core.sizing.context_length import get_deepspeed_max_length
from llm_core.sizing.hf_config import (
    MAX_CONFIG_INT,
    HfConfig,
    count_cached_layers,
    get_language_config,
    get_positive_int,
    get_sliding_window,
)

_GEMMA4_TYPES = ("gemma4", "diffusion_gemma", "embedding_gemma2")
_VOCAB_PADDING = 64  # vLLM pads the vocabulary to a multiple of this before sharding it


@dataclass(frozen=True)
class ModelDimensions:
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    embedding_table_count: int  # two, unless the head is tied to the embeddings
    head_count: int
    kv_head_count: int
    head_size: int
    kv_latent_size: int  # with latent attention, what a token caches in place of keys and values
    full_layer_count: int
    sliding_layer_count: int
    sliding_window: int
    sliding_kv_head_count: int
    sliding_head_size: int
    encoder_token_count: int = 0  # the positions that Whisper's cross-attention caches
    max_context_length: int | None = None  # DeepSpeed's limit, which `read_engine_dimensions` sets
    can_replicate_kv_heads: bool = True  # allows more ranks than KV heads

    def is_divisible_by(self, rank_count: int) -> bool:
        """Return whether tensor parallelism can shard every layer evenly."""
        padded_vocab_size = math.ceil(self.vocab_size / _VOCAB_PADDING) * _VOCAB_PADDING
        are_kv_heads_replicated = (
            self.can_replicate_kv_heads and rank_count % self.kv_head_count == 0
        )
        are_kv_heads_divisible = are_kv_heads_replicated or self.kv_head_count % rank_count == 0
        common_divisor = math.gcd(self.head_count, self.intermediate_size, padded_vocab_size)
        return are_kv_heads_divisible and common_divisor % rank_count == 0

    def count_kv_cache_values(self, token_count: int, rank_count: int = 1) -> int:
        """Count the values that one rank caches for a sequence.

        Each rank holds at least one KV head. A latent cache is replicated, not sharded.
        """
        full_values_per_token = (
            self.kv_latent_size or 2 * math.ceil(self.kv_head_count / rank_count) * self.head_size
        )
        sliding_values_per_token = (
            self.kv_latent_size
            or 2 * math.ceil(self.sliding_kv_head_count / rank_count) * self.sliding_head_size
        )
        window_token_count = min(token_count, self.sliding_window)
        return (
            full_values_per_token * self.full_layer_count * (token_count + self.encoder_token_count)
            + sliding_values_per_token * self.sliding_layer_count * window_token_count
        )


def read_dimensions(model_config: HfConfig) -> ModelDimensions | None:
    """Read the dimensions, or return None if the configuration does not determine the cache."""
    config = get_language_config(model_config)
    if isinstance(attention := config.get("attn_config"), dict):  # MPT and DBRX
        config = attention | config
    hidden_size = get_positive_int(config, "hidden_size", "n_embd", "d_model", "dim", "n_embed")
    head_count = get_positive_int(config, "num_attention_heads", "n_head", "n_heads", "num_heads")
    layer_counts = count_cached_layers(config)
    if not (hidden_size and head_count and layer_counts):
        return None
    full_layer_count, sliding_layer_count = layer_counts
    full_layer = config | _get_full_layer_overrides(config)
    # vLLM expands MiniCPM3's latent, and caches keys and values.
    kv_lora_rank = (
        0 if config.get("model_type") == "minicpm3" else get_positive_int(config, "kv_lora_rank")
    )
    return ModelDimensions(
        hidden_size=hidden_size,
        intermediate_size=_get_intermediate_size(config) or 4 * hidden_size,
        vocab_size=get_positive_int(config, "padded_vocab_size", "vocab_size"),
        embedding_table_count=1 if config.get("tie_word_embeddings", True) else 2,
        head_count=head_count,
        kv_head_count=_get_kv_head_count(full_layer) or head_count,
        head_size=_get_head_size(full_layer) or hidden_size // head_count,
        kv_latent_size=kv_lora_rank and kv_lora_rank + get_positive_int(config, "qk_rope_head_dim"),
        full_layer_count=full_layer_count,
        sliding_layer_count=sliding_layer_count,
        sliding_window=get_sliding_window(config) or MAX_CONFIG_INT,
        sliding_kv_head_count=get_positive_int(config, "swa_num_key_value_heads")
        or _get_kv_head_count(config)
        or head_count,
        sliding_head_size=get_positive_int(config, "swa_head_dim")
        or _get_head_size(config)
        or hidden_size // head_count,
        encoder_token_count=get_positive_int(config, "max_source_positions")
        if is_whisper(config)
        else 0,
    )


def read_engine_dimensions(model_config: HfConfig, engine: str) -> ModelDimensions | None:
    """Read the dimensions as `engine` applies them. DeepSpeed caches beyond a sliding window."""
    dimensions = read_dimensions(model_config)
    if dimensions is None or engine != "deepspeed":
        return dimensions
    return replace(
        dimensions,
        sliding_window=MAX_CONFIG_INT,
        max_context_length=get_deepspeed_max_length(model_config),
        can_replicate_kv_heads=False,
    )


def _get_intermediate_size(config: HfConfig) -> int:
    width = get_positive_int(config, "intermediate_size", "ffn_hidden_size", "n_inner", "d_ff")
    return width // 2 if config.get("model_type") == "qwen" else width  # it counts both halves


def _get_kv_head_count(config: HfConfig) -> int:
    if config.get("multi_query") and not config.get("new_decoder_architecture"):
        return 1  # Falcon 7B and StarCoder
    if config.get("multi_query_attention"):  # ChatGLM
        return get_positive_int(config, "multi_query_group_num")
    return get_positive_int(
        config,
        "num_key_value_heads",
        "num_kv_heads",
        "n_head_kv",
        "kv_n_heads",
        "num_attention_groups",
    )


def _get_head_size(config: HfConfig) -> int:
    latent_keys = ("qk_nope_head_dim", "qk_rope_head_dim")
    latent_head_size = sum(get_positive_int(config, key) for key in latent_keys)
    return latent_head_size or get_positive_int(
        config, "attention_head_dim", "head_dim", "kv_channels", "d_kv"
    )


def _get_full_layer_overrides(config: HfConfig) -> HfConfig:
    """Return the head sizes of Gemma 4's full-attention layers, which differ from the others'."""
    by_layer = config.get("per_layer_config")
    if str(config.get("model_type")).startswith(_GEMMA4_TYPES) and isinstance(by_layer, dict):
        return next(
            (layer_config for layer_config in by_layer.values() if isinstance(layer_config, dict)),
            {},
        )
    overrides = {"head_dim": get_positive_int(config, "global_head_dim")}
    if config.get("attention_k_eq_v", True):
        overrides["num_key_value_heads"] = get_positive_int(config, "num_global_key_value_heads")
    return {name: value for name, value in overrides.items() if value}
