import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.model_shapes import CONFIGS
from llm_core.sizing.context_length import EncoderLimits, get_context_length
from llm_core.sizing.dimensions import read_dimensions

KIB = 1024
SMALL_CONFIG = {"hidden_size": 512, "num_attention_heads": 8, "num_hidden_layers": 12}
VALUES_PER_LAYER = 2 * 512


@pytest.mark.parametrize(
    ("name", "bytes_per_token", "context"),
    [
        ("Llama-2-7B", 512 * KIB, 4096),
        ("Llama-2-70B", 320 * KIB, 4096),
        ("Llama-3-8B", 128 * KIB, 8192),
        ("Llama-3.1-70B", 320 * KIB, 131072),
        ("Qwen-7B", 512 * KIB, 8192),
        ("Qwen2.5-7B", 56 * KIB, 32768),
        ("Baichuan2-13B", 800 * KIB, 4096),
        ("Mixtral-8x7B", 128 * KIB, 32768),
        ("DeepSeek-V2-Lite", 31_104, 163840),
        ("DeepSeek-V3", 70_272, 163840),
    ],
)
def test_kv_cache_size_and_context_length_of_known_models(name, bytes_per_token, context):
    dimensions = read_dimensions(CONFIGS[name])
    assert 2 * dimensions.count_kv_cache_values(1000) == 1000 * bytes_per_token
    assert get_context_length(CONFIGS[name], "vllm", EncoderLimits()).default == context


def test_kv_cache_shards_down_to_one_head_and_replicates_latent():
    grouped, latent = (read_dimensions(CONFIGS[name]) for name in ("Llama-2-70B", "DeepSeek-V3"))
    total = grouped.count_kv_cache_values(1)
    assert [total / grouped.count_kv_cache_values(1, ranks) for ranks in (2, 8, 16)] == [2, 8, 8]
    assert latent.count_kv_cache_values(1, 8) == latent.count_kv_cache_values(1)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("Llama-2-70B", [1, 2, 4, 8]), ("Qwen2.5-7B", [1, 2, 4]), ("Baichuan2-13B", [1, 2, 4, 8])],
)
def test_rank_count_must_divide_heads_intermediate_size_and_vocabulary(name, counts):
    assert list(filter(read_dimensions(CONFIGS[name]).is_divisible_by, range(1, 9))) == counts


@pytest.mark.parametrize(
    ("config", "values"),
    [
        ({"n_embd": 512, "n_head": 8, "n_layer": 12}, 12 * VALUES_PER_LAYER * 100),
        ({"text_config": SMALL_CONFIG, "hidden_size": 9}, 12 * VALUES_PER_LAYER * 100),
        (SMALL_CONFIG | {"head_dim": 128}, 12 * 2 * VALUES_PER_LAYER * 100),
        (SMALL_CONFIG | {"multi_query": True, "num_kv_heads": 8}, 12 * VALUES_PER_LAYER // 8 * 100),
        (
            SMALL_CONFIG | {"multi_query_attention": True, "multi_query_group_num": 2},
            12 * 256 * 100,
        ),
        (SMALL_CONFIG | {"sliding_window": 10}, 12 * VALUES_PER_LAYER * 10),
        (
            SMALL_CONFIG | {"sliding_window": 10, "use_sliding_window": False},
            12 * VALUES_PER_LAYER * 100,
        ),
        (
            SMALL_CONFIG | {"sliding_window": 10, "model_type": "gemma2"},
            VALUES_PER_LAYER * (6 * 100 + 6 * 10),
        ),
        (
            SMALL_CONFIG | {"layer_types": ["linear_attention", "full_attention"] * 6},
            6 * VALUES_PER_LAYER * 100,
        ),
        (
            SMALL_CONFIG | {"linear_conv_kernel_dim": 4, "full_attention_interval": 4},
            3 * VALUES_PER_LAYER * 100,
        ),
        (
            SMALL_CONFIG | {"mamba_d_state": 16, "hybrid_override_pattern": "M-*M-*"},
            2 * VALUES_PER_LAYER * 100,
        ),
        (
            SMALL_CONFIG | {"layer_types": ["chunked_attention"], "attention_chunk_size": 10},
            VALUES_PER_LAYER * 10,
        ),
        (
            SMALL_CONFIG | {"layer_types": ["full_attention"], "global_head_dim": 128},
            2 * VALUES_PER_LAYER * 100,
        ),
        (
            SMALL_CONFIG | {"layer_types": ["hybrid_sliding"], "swa_num_key_value_heads": 4},
            VALUES_PER_LAYER // 2 * 100,
        ),
        (
            SMALL_CONFIG
            | {
                "model_type": "minicpm3",
                "kv_lora_rank": 256,
                "qk_nope_head_dim": 96,
                "qk_rope_head_dim": 32,
            },
            12 * 2 * VALUES_PER_LAYER * 100,
        ),
    ],
)
def test_kv_cache_size_follows_attention_layout(config, values):
    assert read_dimensions(config).count_kv_cache_values(100) == values


@pytest.mark.parametrize(
    "config",
    [
        {},
        SMALL_CONFIG | {"mamba_d_state": 16},
        SMALL_CONFIG | {"hidden_size": "8"},
        SMALL_CONFIG | {"layer_types": ["novel"]},
    ],
)
def test_read_dimensions_returns_none_when_cache_is_undetermined(config):
    assert read_dimensions(config) is None


KEYS = [*SMALL_CONFIG, "head_dim", "rope_scaling", "layer_types", "sliding_window", "text_config"]
KEYS += ["factor", "type", "kv_lora_rank", "model_type", "max_position_embeddings", "attn_config"]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["yarn", "qwen"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(KEYS), VALUES, max_size=4))
def test_arbitrary_config_gives_monotonic_cache_size_or_none(changes):
    if dimensions := read_dimensions(SMALL_CONFIG | changes):
        assert 0 <= dimensions.count_kv_cache_values(10) <= dimensions.count_kv_cache_values(20)
        assert dimensions.is_divisible_by(1)
    for engine in ("vllm", "deepspeed"):
        assert get_context_length(SMALL_CONFIG | changes, engine, EncoderLimits()).default > 0
