"""Replaces the weights of an idle engine, on all of its ranks."""

import gc
import logging
from typing import Any

from vllm.v1.engine.core import EngineCore

from llm_runtime import hardware
from llm_runtime.engines.interface import EngineConfig, SwapResult
from llm_runtime.engines.memory import is_oom_error
from llm_runtime.engines.vllm import loader
from llm_runtime.engines.vllm.backend import get_backend
from llm_runtime.engines.vllm.swapping.staging import (
    IncompatibleWeightsError,
    WeightStore,
    derive_config,
)

log = logging.getLogger(__name__)

_STORE_ATTRIBUTE = "llmservice_weight_store"


def can_swap_weights(core: EngineCore) -> bool:
    config = core.vllm_config
    speculative_config = config.speculative_config
    has_draft_model = speculative_config and speculative_config.method not in (
        "suffix",
        "custom_class",
    )
    return (
        config.load_config.load_format == loader.LOAD_FORMAT
        and not has_draft_model
        and get_backend().can_swap_weights(config)
    )


class WeightSwapper:
    """An error that this class raises leaves the weights undefined, and must end the process."""

    def __init__(self, core: EngineCore, weights_key: str) -> None:
        self._core = core
        self._active_key: str | None = weights_key
        self._stored_keys: set[str] = set()

    def swap(self, engine_config: EngineConfig, *, keep_active: bool) -> SwapResult:
        """Activate the weights of `engine_config`. After a failure, no weights are active."""
        key, previous_key = engine_config.weights_key, self._active_key
        if key == previous_key:
            return SwapResult()
        self._active_key, host_bytes = None, 0
        if previous_key and not keep_active:
            self.drop(previous_key)
        elif previous_key and previous_key not in self._stored_keys:
            self._call_stores("save_active", previous_key)
            self._stored_keys.add(previous_key)
        if key not in self._stored_keys:
            with get_backend().free_device_memory(self._core):
                results = self._core.collective_rpc(_load_weights, args=(engine_config,))
            if failure := next((result for result in results if result.error), None):
                self.drop(key)  # other ranks may have loaded their shards
                return failure  # type: ignore[no-any-return, unused-ignore]
            self._stored_keys.add(key)
            host_bytes = max(result.host_bytes for result in results)
        self._call_stores("activate", key)
        self._active_key = key
        return SwapResult(host_bytes=host_bytes)

    def drop(self, key: str) -> None:
        if key == self._active_key:
            self._active_key = None
        self._stored_keys.discard(key)
        self._call_stores("drop", key)

    def _call_stores(self, method: str, key: str) -> None:
        self._core.collective_rpc(_call_store, args=(method, key))


def _get_store(worker: Any) -> WeightStore:
    if _STORE_ATTRIBUTE not in vars(worker):
        vars(worker)[_STORE_ATTRIBUTE] = get_backend().create_weight_store(worker)
    store: WeightStore = vars(worker)[_STORE_ATTRIBUTE]
    return store


def _call_store(worker: Any, method: str, key: str) -> None:
    getattr(_get_store(worker), method)(key)


def _load_weights(worker: Any, engine_config: EngineConfig) -> SwapResult:
    """Return an error as a value, since vLLM leaves other ranks' replies unread if one raises."""
    store, initial_bytes = _get_store(worker), hardware.get_anonymous_memory()
    try:
        store.load(engine_config.weights_key, derive_config(worker.vllm_config, engine_config))
        return SwapResult(host_bytes=hardware.get_anonymous_memory() - initial_bytes)
    except Exception as error:
        text = str(error) or repr(error)
        is_incompatible = isinstance(error, IncompatibleWeightsError) or is_oom_error(text)
        log.warning(
            "Loading %s failed", engine_config.model_directory, exc_info=not is_incompatible
        )
        result = SwapResult(
            f"vLLM cannot load {engine_config.model_directory}: {text}", is_incompatible
        )
    gc.collect()  # the partly loaded model, now that the traceback no longer refers to it
    return result
