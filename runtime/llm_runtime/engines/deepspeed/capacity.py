"""Determines the context length and the KV cache size, and reports memory usage."""

import logging
from typing import Any

import psutil
import torch

from llm_core.settings import Settings
from llm_core.sizing.context_length import get_deepspeed_max_length
from llm_core.sizing.engine_support import build_context_length_error
from llm_core.units import format_gib
from llm_runtime import hardware
from llm_runtime.engines import memory
from llm_runtime.engines.deepspeed.block_pool import BLOCK_SIZE, count_blocks
from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.deepspeed.runners.interface import RunnerCapabilities

log = logging.getLogger(__name__)

_MEMORY_UTILIZATION = 0.9
_ACTIVATION_BYTES = {"cpu": 2**28, "cuda": 2**31}
_DEFAULT_CONTEXT_LENGTH = 2048


def resolve_context_length(config: Any, requested_length: int | None) -> int:
    """Return `requested_length` or the model's default. Raise if it exceeds the model's limit."""
    max_length = get_deepspeed_max_length(config.to_dict())
    if max_length and requested_length and requested_length > max_length:
        raise build_context_length_error(requested_length, max_length)
    trained_length = getattr(config, "context_length", 0)  # RWKV's; not a hard limit
    return requested_length or max_length or max(trained_length, _DEFAULT_CONTEXT_LENGTH)


def compute_kv_cache_size(
    model: ShardedModel, settings: Settings, context_length: int, block_bytes: int
) -> tuple[int, int]:
    """Return the context length that fits and the block count, which are equal on all ranks."""
    blocks_per_sequence = count_blocks(context_length)
    available_bytes = _get_available_kv_cache_bytes(
        model, settings, blocks_per_sequence * block_bytes
    )
    available_bytes = min(available_bytes, settings.max_kv_cache_bytes or available_bytes)
    block_count = min(available_bytes // block_bytes, blocks_per_sequence * settings.max_batch_size)
    if model.rank_count > 1:
        min_block_count = model.create_tensor([[block_count]])
        torch.distributed.all_reduce(min_block_count, torch.distributed.ReduceOp.MIN)
        block_count = int(min_block_count)
    if block_count >= blocks_per_sequence:
        return context_length, block_count
    if settings.max_model_len or not block_count:
        raise MemoryError(
            f"a context of {context_length} tokens needs "
            f"{format_gib(blocks_per_sequence * block_bytes)} of cache, "
            f"and {format_gib(block_count * block_bytes)} is left"
        )
    log.warning(
        "The KV cache fits only %d tokens of the model's context length of %d",
        block_count * BLOCK_SIZE,
        context_length,
    )
    return block_count * BLOCK_SIZE, block_count


def format_memory_usage(model: ShardedModel, capabilities: RunnerCapabilities) -> str:
    if model.device == "cpu":
        used_bytes = psutil.Process().memory_info().rss  # the cache's pages are not touched yet
    else:
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        used_bytes = total_bytes - free_bytes - capabilities.cache_bytes
    return memory.format_memory_usage(
        weight_bytes=model.weight_bytes,
        kv_cache_bytes=capabilities.cache_bytes,
        overhead_bytes=used_bytes - model.weight_bytes,
        total_bytes=_get_total_memory(model.device),
        context_length=capabilities.context_length,
        dtype=model.dtype,
    )


def format_oom_message(cause: str, settings: Settings, device: str, weight_bytes: int) -> str:
    memory_recommendation = (
        "a higher memory limit" if device == "cpu" else "larger GPUs, more of them with TP"
    )
    quantization_recommendations = [] if settings.ds_dtype == "int8" else ["DS_DTYPE=int8"]
    recommendations = [
        memory_recommendation,
        *quantization_recommendations,
        "a smaller MAX_MODEL_LEN",
    ]
    cause = cause.partition(". Of the")[0]  # drop torch's advice on allocator settings
    return memory.format_oom_message(
        cause,
        weight_bytes=weight_bytes,
        total_bytes=_get_total_memory(device),
        recommendations=recommendations,
    )


def _get_available_kv_cache_bytes(
    model: ShardedModel, settings: Settings, sequence_bytes: int
) -> int:
    activation_bytes = _ACTIVATION_BYTES[model.device]
    if model.device == "cpu":
        hardware.release_free_memory()  # packing weights fragments the heap
        return memory.get_available_host_memory(
            sequence_bytes=sequence_bytes,
            activation_bytes=activation_bytes,
            process_count=settings.worker_num * model.rank_count,
            utilization=_MEMORY_UTILIZATION,
        )
    torch.cuda.empty_cache()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return max(0, int(free_bytes - max(activation_bytes, (1 - _MEMORY_UTILIZATION) * total_bytes)))


def _get_total_memory(device: str) -> int:
    return memory.get_total_host_memory() if device == "cpu" else int(torch.cuda.mem_get_info()[1])
