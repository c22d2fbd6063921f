"""Formats the vLLM engine's memory usage report and out-of-memory errors."""

import re
from pathlib import Path

from vllm.v1.engine.core import EngineCore

from llm_core.sizing.quantization import CheckpointInfo, resolve_quantization_mode
from llm_runtime.engines import memory
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.vllm.backend import get_backend

_UPSTREAM_ADVICE_PATTERN = re.compile(
    r"\. (?:Try|Decrease|Increase|Please|See|If|Of the|The KV cache gets|The extensible)"
)


def format_memory_usage(core: EngineCore, engine_config: EngineConfig) -> str:
    backend, config = get_backend(), core.vllm_config
    kv_cache_bytes, other_bytes = backend.measure_memory(core)
    bytes_per_weight = backend.get_bytes_per_weight(config.model_config)
    weight_bytes = memory.estimate_weight_bytes(
        engine_config, _get_quantization_mode(engine_config), bytes_per_weight
    )
    return memory.format_memory_usage(
        weight_bytes=weight_bytes,
        kv_cache_bytes=kv_cache_bytes,
        overhead_bytes=other_bytes - weight_bytes,
        total_bytes=backend.get_total_memory(),
        context_length=config.model_config.max_model_len,
        dtype=config.model_config.dtype,
    )


def format_oom_message(error_text: str, engine_config: EngineConfig) -> str:
    backend, mode = get_backend(), _get_quantization_mode(engine_config)
    quantization_recommendations = {"none": ["QUANTIZATION=ifq"], "ifq_nf4": []}.get(
        mode, ["QUANTIZATION=ifq_nf4"]
    )
    memory_recommendation, *other_recommendations = backend.MEMORY_RECOMMENDATIONS
    # vLLM's first sentences give the cache sizes. The rest recommends flags that `run` lacks.
    cause = _UPSTREAM_ADVICE_PATTERN.split(error_text)[0].rstrip(".")
    return memory.format_oom_message(
        cause,
        weight_bytes=memory.estimate_weight_bytes(engine_config, mode),
        total_bytes=backend.get_total_memory(),
        recommendations=[
            memory_recommendation,
            *quantization_recommendations,
            "a smaller MAX_MODEL_LEN",
            *other_recommendations,
        ],
    )


def _get_quantization_mode(engine_config: EngineConfig) -> str:
    checkpoint_info = CheckpointInfo.from_directory(Path(engine_config.model_directory))
    return resolve_quantization_mode(
        engine_config.settings["quantization"], checkpoint_info, get_backend().get_device()
    )
