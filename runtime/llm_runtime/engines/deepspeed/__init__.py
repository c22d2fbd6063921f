"""The DeepSpeed engine. No other package imports DeepSpeed.

DeepSpeed shards a transformers model across ranks (`model/`), and this package adds continuous
batching. In each step `scheduler` selects chunks of tokens and allocates KV cache blocks from
`block_pool`, a runner (`runners/`) executes the forward passes, and `sequences` samples the
results. `tensor_parallel` repeats each runner call on the other ranks. This module implements
`EnginePackage` and imports DeepSpeed lazily, because the API server's process imports it too.
"""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from llm_core.errors import EngineError, SettingError
from llm_core.sizing.quantization import CheckpointInfo, check_deepspeed_int8
from llm_runtime import hardware
from llm_runtime.torch_libraries import block_incompatible_torch_libraries

if TYPE_CHECKING:
    from llm_core.settings import Settings
    from llm_runtime.engines.interface import Engine, EngineConfig
    from llm_runtime.prompts.prompt_builder import PromptBuilder


def validate_settings(settings: Settings) -> None:
    # The server imports transformers, which would import torchvision.
    block_incompatible_torch_libraries()
    if importlib.util.find_spec("deepspeed") is None:
        raise EngineError("DeepSpeed is not installed; install this package's deepspeed extra")
    if settings.ds_dtype == "int8" and hardware.get_device().kind not in ("cuda", "x86_64"):
        raise SettingError("DS_DTYPE=int8 needs an NVIDIA GPU or an x86-64 processor; unset it")


def validate_model(settings: Settings, model: CheckpointInfo) -> None:
    if settings.ds_dtype == "int8":
        check_deepspeed_int8(model)


def import_engine() -> Callable[[EngineConfig], Engine[Any]]:
    prepare_environment()
    from llm_runtime.engines.deepspeed.loading import load_engine

    return load_engine


def get_engine_key(engine_config: EngineConfig) -> str:
    """Return a key that no other model has: this engine does not swap weights."""
    return engine_config.model_key


def create_parser_factory(settings: Settings, prompt_builder: PromptBuilder) -> None:
    """Return None: tool calls and reasoning need vLLM's parsers, which this engine lacks."""


def prepare_environment() -> None:
    """Set the environment variables that DeepSpeed needs. Call this before importing it."""
    block_incompatible_torch_libraries()
    defaults = {
        "DS_ACCELERATOR": "cuda" if hardware.list_visible_gpus() else "cpu",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        # All ranks are on one machine, so they listen on loopback only.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    os.environ.update(defaults | os.environ)
