"""Builds a second instance of the engine's model from another directory, and frees it."""

import copy
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.model_executor.layers import activation, rotary_embedding
from vllm.model_executor.model_loader import get_model
from vllm.tokenizers import registry as tokenizer_registry
from vllm.transformers_utils.config import checkpoint_has_lm_head
from vllm.transformers_utils.repo_utils import list_repo_files

from llm_runtime.engines.interface import EngineConfig


class IncompatibleWeightsError(Exception):
    """The model is valid, but needs an engine of its own."""


class WeightStore(Protocol):
    """One rank's models in host memory, by `EngineConfig.weights_key`."""

    def save_active(self, key: str) -> None:
        """Store the model that the engine started with."""

    def load(self, key: str, config: VllmConfig) -> None:
        """Store the model that `config` names. This may invalidate the active model."""

    def activate(self, key: str) -> None:
        """Make the next step run the stored model."""

    def drop(self, key: str) -> None:
        """Free the model, if it is stored."""


def derive_config(config: VllmConfig, engine_config: EngineConfig) -> VllmConfig:
    """Return a copy of `config` that names the directories of `engine_config`."""
    derived = copy.copy(config)
    derived.model_config = copy.copy(config.model_config)
    derived.model_config.model = engine_config.model_directory
    derived.model_config.tokenizer = engine_config.tokenizer_directory
    # Layers register themselves here by name, and vLLM rejects a repeated name.
    derived.compilation_config = copy.copy(config.compilation_config)
    derived.compilation_config.static_forward_context = {}
    derived.compilation_config.static_all_moe_layers = []
    return derived


def clear_path_caches() -> None:
    """Discard what vLLM has cached by directory path, since a directory's files can change.

    Its other caches hold only what the engine key covers.
    """
    list_repo_files.cache_clear()
    checkpoint_has_lm_head.cache_clear()
    tokenizer_registry.cached_get_tokenizer.cache_clear()
    tokenizer_registry.cached_resolve_tokenizer_args.cache_clear()


def build_model(config: VllmConfig) -> Any:
    clear_path_caches()
    _clear_module_caches()
    try:
        with set_current_vllm_config(config):
            return get_model(vllm_config=config)
    finally:
        _clear_module_caches()


def _clear_module_caches() -> None:
    """Keep vLLM from sharing modules between instances, since each is released on its own."""
    rotary_embedding._ROPE_DICT.clear()
    activation._ACTIVATION_REGISTRY._dict.clear()
    activation._ACTIVATION_AND_MUL_REGISTRY._dict.clear()


def release_modules(modules: Iterable[torch.nn.Module]) -> None:
    """Free the tensors of `modules` now. Their reference cycles may be in gc's frozen heap."""
    for module in list(modules):
        vars(module).clear()
