"""Decides which LoRA adapters an engine keeps loaded."""

import logging
import time
from collections.abc import Collection
from pathlib import Path
from typing import Protocol

from llm_core.errors import EngineError, LLMServiceError, ModelError, summarize_exception
from llm_runtime.engines.interface import AdapterRef, EngineConfig

log = logging.getLogger(__name__)

MAX_IDLE_ADAPTERS = 64
# The previous version of a directory stays, for the requests that were queued when it changed.
_MAX_IDLE_VERSIONS = 1
# A load blocks the running requests, so one that failed is not repeated for each request.
_FAILURE_RETRY_SECONDS = 5


class AdapterStore(Protocol):
    """The adapters that an engine holds in its own memory."""

    def load(self, adapter: AdapterRef) -> None: ...

    def unload(self, adapter: AdapterRef) -> None:
        """Free `adapter`, which may be absent or partly loaded."""


class AdapterCache:
    """An LRU cache that never evicts an adapter while a request uses it."""

    def __init__(self, store: AdapterStore, capacity: int = MAX_IDLE_ADAPTERS) -> None:
        self._store = store
        self._capacity = capacity
        self._loaded: dict[str, AdapterRef] = {}  # by key, least recently used first
        self._failures: dict[str, tuple[float, str]] = {}  # the retry time and the reason, by key

    def preload(self, engine_config: EngineConfig) -> None:
        """Load the adapters of `engine_config`, if it asks for that. Raise ModelError."""
        self._capacity = max(self._capacity, len(engine_config.adapters))
        if engine_config.preloads_adapters:
            for name, path in engine_config.adapters.items():
                self.load(AdapterRef.from_directory(name, Path(path)), ())

    def clear(self) -> None:
        self._failures.clear()
        while self._loaded:
            self._store.unload(self._loaded.popitem()[1])

    def touch(self, adapter: AdapterRef) -> bool:
        """Mark `adapter` as the most recently used one. Return False if it is not loaded."""
        if is_loaded := adapter.key in self._loaded:
            self._loaded[adapter.key] = self._loaded.pop(adapter.key)
        return is_loaded

    def load(self, adapter: AdapterRef, keys_in_use: Collection[str | None]) -> None:
        """Load `adapter`, or raise ModelError and leave the other adapters as they are."""
        now = time.monotonic()
        self._failures = {key: entry for key, entry in self._failures.items() if entry[0] > now}
        if adapter.key not in self._failures and (reason := self._try_load(adapter)):
            self._store.unload(adapter)
            self._failures[adapter.key] = time.monotonic() + _FAILURE_RETRY_SECONDS, reason
        if failure := self._failures.get(adapter.key):
            raise ModelError(f"the adapter {adapter.name} cannot be loaded: {failure[1]}")
        log.info("Loaded the adapter %s (%s)", adapter.name, adapter.fingerprint)
        self._loaded.pop(adapter.key, None)
        idle = [loaded for key, loaded in self._loaded.items() if key not in keys_in_use]
        superseded = [loaded for loaded in idle if loaded.path == adapter.path]
        for evicted in {*superseded[:-_MAX_IDLE_VERSIONS], *idle[: -self._capacity]}:
            self._store.unload(self._loaded.pop(evicted.key))
        self._loaded[adapter.key] = adapter

    def _try_load(self, adapter: AdapterRef) -> str | None:
        """Return the reason if `adapter` cannot be loaded."""
        try:
            self._store.load(adapter)
        except EngineError:
            raise
        except Exception as error:
            return describe_adapter_error(error)
        return None


def describe_adapter_error(error: Exception) -> str:
    return str(error) if isinstance(error, LLMServiceError) else summarize_exception(error)
