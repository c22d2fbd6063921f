"""Selects the runner for a model, and sizes its KV cache."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import DynamicCache, DynamicLayer
from transformers.cache_utils import DynamicSlidingWindowLayer

from llm_core.settings import Settings
from llm_runtime.engines.deepspeed import capacity
from llm_runtime.engines.deepspeed.block_pool import count_blocks
from llm_runtime.engines.deepspeed.model.sharded_model import ShardedModel
from llm_runtime.engines.deepspeed.runners.cross_encoder import CrossEncoderRunner
from llm_runtime.engines.deepspeed.runners.cuda_graphs import CudaGraphCache, CudaGraphCapturer
from llm_runtime.engines.deepspeed.runners.embedding import EmbeddingRunner, PoolerConfig
from llm_runtime.engines.deepspeed.runners.encoder_decoder import EncoderDecoderRunner
from llm_runtime.engines.deepspeed.runners.interface import (
    ModelRunner,
    RunnerCapabilities,
    ScheduledChunk,
)
from llm_runtime.engines.deepspeed.runners.paged import PagedRunner
from llm_runtime.engines.deepspeed.runners.paged_cache import PagedCache, get_bytes_per_block
from llm_runtime.engines.deepspeed.runners.sequential import SequentialRunner

# These have no position_ids input and need none: they use only relative positions.
_RELATIVE_POSITION_MODEL_TYPES = {"bloom", "mpt", "mt5", "t5", "umt5"}
_PAGEABLE_LAYER_TYPES = {"full_attention", "sliding_attention"}


def create_runner(model: ShardedModel, settings: Settings, directory: Path) -> ModelRunner:
    """Create and warm up the runner, so that an unsupported model fails at startup."""
    context_length = capacity.resolve_context_length(model.config, settings.max_model_len)
    capabilities = RunnerCapabilities(
        task="generate" if model.can_generate else "embed",
        device=model.device,
        vocabulary_size=model.vocabulary_size,
        context_length=context_length,
        block_count=count_blocks(context_length) * settings.max_batch_size,
        decoder_start_token_id=model.decoder_start_token_id,
    )
    runner: ModelRunner
    with torch.inference_mode():
        if model.is_cross_encoder:
            runner = CrossEncoderRunner(model, replace(capabilities, task="rerank"))
        elif not model.can_generate:
            runner = _create_embedding_runner(model, capabilities, directory)
        elif sample_cache := _probe_pageable_cache(model):
            runner = _create_paged_runner(model, capabilities, settings, sample_cache)
        else:
            runner = SequentialRunner(model, capabilities)
        _run_warmup(runner, model)
    return runner


def _run_warmup(runner: ModelRunner, model: ShardedModel) -> None:
    encoder_token_ids = [] if model.decoder_start_token_id is None else [0]
    for start in range(2 if model.can_generate else 1):
        chunk = ScheduledChunk(
            id=0, token_ids=[0], start=start, blocks=[0], encoder_token_ids=encoder_token_ids
        )
        runner.run([chunk])
    runner.free_sequence(0)


def _create_embedding_runner(
    model: ShardedModel, capabilities: RunnerCapabilities, directory: Path
) -> ModelRunner:
    config = model.config
    pooler_config = PoolerConfig.from_directory(directory, is_causal=model.is_causal)
    dimensions = getattr(config, "matryoshka_dimensions", None) or ()
    if not dimensions and getattr(config, "is_matryoshka", False):
        dimensions = range(1, config.hidden_size + 1)
    capabilities = replace(
        capabilities,
        should_normalize=pooler_config.should_normalize,
        supported_dimensions=dimensions,
    )
    return EmbeddingRunner(model, capabilities, pooler_config)


def _create_paged_runner(
    model: ShardedModel, capabilities: RunnerCapabilities, settings: Settings, sample_cache: Any
) -> ModelRunner:
    block_bytes = get_bytes_per_block(sample_cache)
    context_length, block_count = capacity.compute_kv_cache_size(
        model, settings, capabilities.context_length, block_bytes
    )
    capabilities = replace(
        capabilities,
        context_length=context_length,
        block_count=block_count,
        cache_bytes=block_count * block_bytes,
        is_paged=True,
        # With an encoder or dynamic NTK, cached keys depend on more than the preceding tokens.
        supports_prefix_caching=model.decoder_start_token_id is None and not model.has_dynamic_ntk,
    )
    cache = PagedCache(sample_cache, block_count)
    if model.decoder_start_token_id is not None:
        return EncoderDecoderRunner(model, capabilities, cache)
    can_capture_graphs = (
        model.device == "cuda" and model.rank_count == 1 and model.has_static_shapes
    )
    return PagedRunner(
        model,
        capabilities,
        cache,
        CudaGraphCache(capabilities, CudaGraphCapturer()) if can_capture_graphs else None,
    )


def _probe_pageable_cache(model: ShardedModel) -> Any:
    """Run one token, and return the model's cache if it can be paged and padded, else None."""
    config = model.config
    has_encoder = model.decoder_start_token_id is not None
    has_position_ids = model.has_input("position_ids") and not has_encoder
    if (
        model.is_remote_code
        or not (has_position_ids or config.model_type in _RELATIVE_POSITION_MODEL_TYPES)
        or not set(getattr(config, "layer_types", None) or ()) <= _PAGEABLE_LAYER_TYPES
    ):
        return None
    names = ["input_ids", "decoder_input_ids"] if has_encoder else ["input_ids"]
    token = model.create_tensor([[0]])
    output = model(None, **dict.fromkeys(names, token), prompt_lengths=token + 1, use_cache=True)
    cache = output.get(model.cache_parameter)
    cache = cache.self_attention_cache if has_encoder else cache
    is_pageable = type(cache) is DynamicCache and all(
        type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and layer.is_initialized
        for layer in cache.layers
    )
    return cache if is_pageable else None
