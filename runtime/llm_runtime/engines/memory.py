"""Sizes the KV cache on a CPU, and formats both engines' memory reports and OOM errors."""

import re
from collections.abc import Sequence
from pathlib import Path

import psutil

from llm_core.sizing.fit import SERVER_MEMORY_BYTES
from llm_core.sizing.model_source import DirectorySource
from llm_core.units import GIB, format_gib
from llm_runtime import hardware
from llm_runtime.engines.interface import EngineConfig

DEFAULT_KV_CACHE_BYTES = 4 * GIB
_OOM_PATTERN = re.compile(
    r"out of memory|KV cache is needed|No available memory|less than desired|Cannot auto-fit"
    r"|can't allocate memory|Cannot allocate memory|bad_alloc|exceeds available Mamba cache",
    re.IGNORECASE,
)


def get_total_host_memory() -> int:
    """Return the container's memory limit in bytes, or the host's memory if there is no limit."""
    return hardware.get_memory_limit() or psutil.virtual_memory().total


def estimate_weight_bytes(engine_config: EngineConfig, mode: str, bytes_per_weight: int = 2) -> int:
    """Estimate one rank's weight bytes, with `bytes_per_weight` for unquantized weights."""
    return (
        DirectorySource(Path(engine_config.model_directory))
        .read_model_unchecked()
        .get_weight_bytes(mode, bytes_per_weight)
        // engine_config.tensor_parallel_size
    )


def get_available_host_memory(
    *, sequence_bytes: int, activation_bytes: int, process_count: int, utilization: float
) -> int:
    """Return the bytes available for the KV cache of one of `process_count` loaded processes.

    `sequence_bytes` is the cache size of one full context. Without a memory limit the host may be
    shared, so the result is at most the larger of that and `DEFAULT_KV_CACHE_BYTES`.
    """
    if limit := hardware.get_memory_limit():
        bytes_per_process = (limit * utilization - SERVER_MEMORY_BYTES) / process_count
        available_bytes = bytes_per_process - psutil.Process().memory_info().rss - activation_bytes
    else:
        free_bytes = psutil.virtual_memory().available - activation_bytes
        available_bytes = min(
            max(sequence_bytes, DEFAULT_KV_CACHE_BYTES), free_bytes / process_count
        )
    return max(0, int(available_bytes))


def format_memory_usage(
    *,
    weight_bytes: int,
    kv_cache_bytes: int,
    overhead_bytes: float,
    total_bytes: int,
    context_length: int,
    dtype: object,
) -> str:
    return (
        f"Memory: {format_gib(weight_bytes)} of weights, {format_gib(kv_cache_bytes)} of cache and "
        f"{format_gib(max(0, overhead_bytes))} of overhead, of {format_gib(total_bytes)}. "
        f"Context: {context_length} tokens. Computing in {dtype}."
    )


def is_oom_error(error_text: str) -> bool:
    return _OOM_PATTERN.search(error_text) is not None


def format_oom_message(
    cause: str, *, weight_bytes: int, total_bytes: int, recommendations: Sequence[str]
) -> str:
    *others, last = recommendations
    return (
        f"out of memory, with {format_gib(weight_bytes)} of weights on "
        f"{format_gib(total_bytes)} ({cause}); use {', '.join(others)} or {last}"
    )
