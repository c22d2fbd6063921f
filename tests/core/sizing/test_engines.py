"""Differences in how vLLM and DeepSpeed run the same model."""

import pytest

from llm_core.settings import Settings
from llm_core.sizing.fit import GpuFit
from llm_core.sizing.gpus import GPU_TYPES
from llm_core.sizing.model_info import ModelMetadata, WeightTotals
from llm_core.sizing.quantization import CheckpointInfo

BASE_CONFIG = {
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
}


def build_fits_for_both_engines(changes, rank_count=1):
    model = ModelMetadata(CheckpointInfo("network", BASE_CONFIG | changes), WeightTotals())
    settings = (Settings(engine=engine, num_gpus=rank_count) for engine in ("vllm", "deepspeed"))
    return [
        GpuFit(model, engine_settings, next(iter(GPU_TYPES)), rank_count)
        for engine_settings in settings
    ]


def test_only_vllm_evicts_tokens_outside_sliding_window():
    fits = build_fits_for_both_engines({"sliding_window": 1024})
    assert [fit.footprint.get_kv_cache_bytes(8192) // 2048 for fit in fits] == [1024, 8192]


@pytest.mark.parametrize(
    ("changes", "contexts"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, [16384, 16384]),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, [16384, 8192]),
        (
            {"rope_scaling": {"type": "longrope"}, "original_max_position_embeddings": 4096},
            [4096, 4096],
        ),
    ],
)
def test_deepspeed_context_length_stops_where_rope_would_change(changes, contexts):
    assert [
        fit.footprint.context_length for fit in build_fits_for_both_engines(changes)
    ] == contexts


@pytest.mark.parametrize(("rank_count", "expected"), [(2, [True, True]), (4, [True, False])])
def test_only_vllm_allows_more_ranks_than_kv_heads(rank_count, expected):
    assert [
        fit.is_evenly_sharded for fit in build_fits_for_both_engines({}, rank_count)
    ] == expected
