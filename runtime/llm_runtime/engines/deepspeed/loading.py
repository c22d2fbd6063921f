"""Loads the engine from an `EngineConfig`, and turns load failures into one-line errors."""

import logging
import os
from pathlib import Path

import torch

from llm_core.errors import LLMServiceError, ModelError
from llm_core.settings import Settings
from llm_runtime.engines import memory
from llm_runtime.engines.deepspeed import capacity
from llm_runtime.engines.deepspeed.allocation_limit import create_allocation_limit
from llm_runtime.engines.deepspeed.engine import DeepSpeedEngine
from llm_runtime.engines.deepspeed.model.loader import load_sharded_model
from llm_runtime.engines.deepspeed.runner_factory import create_runner
from llm_runtime.engines.deepspeed.runners.interface import ModelRunner
from llm_runtime.engines.deepspeed.tensor_parallel import TensorParallelRunner
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.families.loading import describe_load_error
from llm_runtime.weight_loading.mapped_tensors import copy_mapped_tensors

log = logging.getLogger(__name__)


def get_device_type() -> str:
    return os.environ["DS_ACCELERATOR"]


def load_engine(engine_config: EngineConfig) -> DeepSpeedEngine:
    engine = _create_engine(engine_config)
    engine.adapter_cache.preload(engine_config)
    return engine


def _create_engine(engine_config: EngineConfig) -> DeepSpeedEngine:
    settings = Settings.model_validate(engine_config.settings)
    device = get_device_type()
    allocation_limit = create_allocation_limit(engine_config, device)
    runner = (
        load_runner(engine_config)
        if engine_config.tensor_parallel_size == 1
        else TensorParallelRunner(engine_config, device, lambda: load_runner(engine_config))
    )
    return DeepSpeedEngine(runner, settings, allocation_limit)


def load_runner(engine_config: EngineConfig) -> ModelRunner:
    """Load this rank's shard of the model, and create its runner."""
    settings = Settings.model_validate(engine_config.settings)
    try:
        model = load_sharded_model(engine_config, settings, get_device_type())
        copy_mapped_tensors()  # before the runner sizes its cache from the free memory
        runner = create_runner(model, settings, Path(engine_config.model_directory))
    except Exception as error:
        if isinstance(error.__cause__ or error, MemoryError) or memory.is_oom_error(str(error)):
            mode = "ifq" if settings.ds_dtype == "int8" else "none"
            weight_bytes = memory.estimate_weight_bytes(engine_config, mode)
            raise ModelError(
                capacity.format_oom_message(str(error), settings, get_device_type(), weight_bytes)
            ) from None
        if isinstance(error, LLMServiceError):
            raise
        log.debug("The model could not be loaded", exc_info=True)
        cause = describe_load_error(
            error, Path(engine_config.model_directory), trust_remote_code=settings.trust_remote_code
        )
        if engine_config.tensor_parallel_size > 1:
            cause += "; if DeepSpeed cannot split this model, use TP=1"
        raise ModelError(f"DeepSpeed cannot run {engine_config.model_directory}: {cause}") from None
    if not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0:
        log.info(capacity.format_memory_usage(model, runner.capabilities))
    return runner
