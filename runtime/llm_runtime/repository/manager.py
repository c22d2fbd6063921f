"""Maps each request to a version of one of the repository's models, and records failures."""

import asyncio
import contextlib
import logging
import math
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from functools import partial

from llm_core.contracts import model_pool
from llm_core.contracts.model_pool import (
    ModelDescriptor,
    ModelLoadError,
    ModelState,
    ModelStatus,
    decode_descriptor,
)
from llm_core.errors import LLMServiceError, ModelNotFoundError, RequestError
from llm_core.http.api_keys import ApiKeyStore
from llm_core.settings import Settings
from llm_runtime.engines.interface import EngineInfo
from llm_runtime.engines.pool import WorkerPool
from llm_runtime.engines.worker_supply import WorkerSupply
from llm_runtime.model.provider import ModelProvider, ModelSelector, ModelSummary
from llm_runtime.model.sampling_defaults import SamplingDefaults
from llm_runtime.model.served_model import ServedModel
from llm_runtime.model.threads import run_in_daemon_thread
from llm_runtime.repository.catalog import FileStamps, ModelCatalog
from llm_runtime.repository.device_memory import DeviceMemory
from llm_runtime.repository.engine_slot import LoadedModel
from llm_runtime.repository.preparation import (
    FilesChangedError,
    ModelVersion,
    prepare_version,
    verify_stamps,
)
from llm_runtime.repository.scheduler import ModelScheduler

log = logging.getLogger(__name__)

_WATCH_INTERVAL_SECONDS = 1
_COPY_TIMEOUT_SECONDS = 600  # how long a request waits while its model's files keep changing
_MAX_CONCURRENT_PREPARATIONS = 4
_MAX_RETRY_DELAY_SECONDS = 900
# The host cache bounds the entries' tokenizers. These bound the rest, and the size of the status.
_MAX_IDLE_ENTRIES = {ModelState.CACHED: 64, ModelState.ON_DISK: 16, ModelState.FAILED: 1024}


@dataclass(frozen=True)
class _Failure:
    message: str
    stamps: FileStamps
    time: float
    retry_delay: float
    version_key: str | None  # None if the preparation failed


@dataclass
class _Entry:
    """What is known about the model that one directory name or one descriptor selects."""

    source: str | ModelDescriptor
    version: ModelVersion | None = None
    engine_info: EngineInfo | None = None
    failure: _Failure | None = None
    last_failure: _Failure | None = None  # kept during a retry, until a load succeeds
    preparation: asyncio.Task[ModelVersion] | None = None
    request_count: int = 0

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.name


class RepositoryManager(ModelProvider):
    def __init__(
        self, settings: Settings, keys: ApiKeyStore, memory: DeviceMemory, workers: WorkerSupply
    ) -> None:
        super().__init__(settings, keys)
        self._catalog, self._memory = ModelCatalog(settings), memory
        self._scheduler = ModelScheduler(settings, memory, workers, self.metrics)
        # Least recently used first.
        self._entries: OrderedDict[ModelSelector, _Entry] = OrderedDict()
        self._preparation_limit = asyncio.Semaphore(_MAX_CONCURRENT_PREPARATIONS)
        self._created = int(time.time())

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._scheduler.run())
                tasks.create_task(self._watch_files())
                self._set_stage("ready")
        except Exception as error:
            for pool in self.list_pools():
                pool.fail("the server failed")
            self._fail(error)

    @contextlib.asynccontextmanager
    async def acquire_model(self, selector: ModelSelector) -> AsyncIterator[ServedModel]:
        entry = await self._get_entry(selector)
        entry.request_count += 1
        try:
            model = await self._acquire_lease(entry)
            try:
                yield model.served_model
            finally:
                self._scheduler.release_lease(model)
        finally:
            entry.request_count -= 1

    async def load_model(self, descriptor: str) -> ModelStatus:
        """Load a model, even one that has failed recently."""
        selector = ModelSelector(descriptor)
        entry = await self._get_entry(selector)
        if entry.last_failure and entry.last_failure.version_key:
            self._scheduler.history.clear_failure(entry.last_failure.version_key)
        entry.failure = None
        async with self.acquire_model(selector):
            return self._get_status(entry)

    def get_pool_status(self) -> model_pool.PoolStatus:
        return model_pool.PoolStatus(
            {
                model_pool.get_model_key(selector.descriptor): self._get_status(entry)
                for selector, entry in self._entries.items()
                if selector.descriptor
            }
        )

    async def list_models(self, descriptor: str | None = None) -> list[ModelSummary]:
        self.require_ready()
        if descriptor:
            source, entry = (
                decode_descriptor(descriptor),
                self._entries.get(ModelSelector(descriptor)),
            )
            return [self._summarize(name, entry) for name in (source.name, *source.adapters)]
        names = await run_in_daemon_thread(self._catalog.list_names)
        return [
            self._summarize(name, self._entries.get(ModelSelector(name=name))) for name in names
        ]

    async def describe_model(self, selector: ModelSelector) -> ModelSummary:
        summaries = await self.list_models(selector.descriptor)
        if summary := next((item for item in summaries if item.name == selector.name), None):
            return summary
        if selector.descriptor:
            source = decode_descriptor(selector.descriptor)
            if not source.adapters or selector.name in source.aliases:
                return summaries[0]
        raise _build_not_found_error()

    def list_pools(self) -> list[WorkerPool]:
        return [model.pool for model in self._scheduler.list_loaded_models()]

    def count_waiting_requests(self) -> int:
        return super().count_waiting_requests() + self._scheduler.waiting_count

    async def _get_entry(self, selector: ModelSelector) -> _Entry:
        key = ModelSelector(selector.descriptor) if selector.descriptor else selector
        entry = self._entries.get(key)
        if not (entry and entry.version):
            if not key.descriptor:
                await self._require_directory(key.name or "")
            self._remove_idle_entries()
            source = decode_descriptor(key.descriptor) if key.descriptor else key.name or ""
            entry = self._entries.setdefault(key, _Entry(source))
        self._entries.move_to_end(key)
        return entry

    async def _require_directory(self, name: str) -> None:
        if not await run_in_daemon_thread(partial(self._catalog.has_model, name)):
            raise _build_not_found_error()

    async def _acquire_lease(self, entry: _Entry) -> LoadedModel:
        if (failure := entry.failure) and not await _may_retry(failure):
            raise ModelLoadError(failure.message)
        entry.failure = None
        deadline = math.inf
        try:
            while time.monotonic() < deadline:
                with contextlib.suppress(FilesChangedError):
                    return await self._acquire_current_version(entry)
                deadline = min(deadline, time.monotonic() + _COPY_TIMEOUT_SECONDS)
                if isinstance(entry.source, str):
                    await self._require_directory(entry.source)
            raise FilesChangedError(entry.name)
        except RequestError:
            raise
        except Exception as error:
            raise await self._record_failure(entry, error) from None

    async def _acquire_current_version(self, entry: _Entry) -> LoadedModel:
        if not (version := entry.version):
            entry.preparation = entry.preparation or asyncio.create_task(self._prepare(entry))
            version = await asyncio.shield(entry.preparation)
        try:
            if self._scheduler.get_state(version) in (ModelState.CACHED, ModelState.ON_DISK):
                await version.verify_files()  # before another model is unloaded for it
            model = await self._scheduler.acquire_lease(version)
        except FilesChangedError:
            self._retire_version(entry, version)
            raise
        entry.engine_info, entry.last_failure = model.served_model.engine_info, None
        return model

    async def _prepare(self, entry: _Entry) -> ModelVersion:
        """Raise FilesChangedError, after a delay, while the model's files are being written."""
        try:
            stamps = await run_in_daemon_thread(partial(self._catalog.read_stamps, entry.source))
            if settle_delay := stamps.get_settle_delay():
                await asyncio.sleep(settle_delay)
                await verify_stamps(entry.name, stamps)
            try:
                async with self._preparation_limit:
                    version = await run_in_daemon_thread(
                        partial(prepare_version, entry.source, self._catalog, self._memory)
                    )
            except Exception:
                await verify_stamps(entry.name, stamps)  # a copy that has just begun looks corrupt
                raise
        finally:
            entry.preparation = None
        entry.version = version
        size = version.estimate_tokenizer_bytes() // self._memory.rank_count
        self._scheduler.cache.add_tokenizers(version.key, size, partial(self._release_entry, entry))
        return version

    def _release_entry(self, entry: _Entry) -> bool:
        """Free an idle model's tokenizer, for the host cache. Return False if it is in use."""
        if entry.request_count or self._get_state(entry) is ModelState.LOADED:
            return False
        entry.version = None
        return True

    def _discard_version(self, entry: _Entry) -> None:
        if entry.version:
            self._scheduler.cache.remove_tokenizers(entry.version.key)
            entry.version = None

    async def _record_failure(self, entry: _Entry, error: Exception) -> ModelLoadError:
        is_expected = isinstance(error, LLMServiceError)
        message = str(error) if is_expected else f"{type(error).__name__}: {error}"
        version, previous = entry.version, entry.last_failure
        retry_delay: float = model_pool.FAILURE_RETRY_SECONDS
        if version:
            stamps = version.stamps
            if previous and previous.stamps == stamps:  # each attempt may take an engine's turn
                retry_delay = min(2 * previous.retry_delay, _MAX_RETRY_DELAY_SECONDS)
        else:
            stamps = await run_in_daemon_thread(partial(self._catalog.read_stamps, entry.source))
        if not entry.failure:
            log.error("Cannot load %s: %s", entry.name, message, exc_info=not is_expected and error)
            version_key = version.key if version else None
            failure = _Failure(message, stamps, time.monotonic(), retry_delay, version_key)
            entry.failure = entry.last_failure = failure
            self._discard_version(entry)
        return ModelLoadError(message)

    async def _watch_files(self) -> None:
        """Retire loaded versions whose files have changed. Others are checked when requested."""
        while True:
            await asyncio.sleep(_WATCH_INTERVAL_SECONDS)
            for entry in list(self._entries.values()):
                version = entry.version
                is_pinned = isinstance(entry.source, ModelDescriptor) and entry.source.pins
                if version and not is_pinned and self._get_state(entry) is ModelState.LOADED:
                    stamps = await run_in_daemon_thread(version.stamps.read_again)
                    if stamps != version.stamps and not stamps.get_settle_delay():
                        self._retire_version(entry, version)

    def _retire_version(self, entry: _Entry, version: ModelVersion) -> None:
        if entry.version is version:
            log.info("The files of %s have changed", entry.name)
            self._discard_version(entry)
            entry.engine_info = None
            self._scheduler.retire_version(version)

    def _remove_idle_entries(self) -> None:
        for state, max_count in _MAX_IDLE_ENTRIES.items():
            keys = [
                key
                for key, entry in self._entries.items()
                if not entry.request_count and self._get_state(entry) is state
            ]
            for key in keys[:-max_count]:
                self._discard_version(self._entries.pop(key))

    def _get_state(self, entry: _Entry) -> ModelState:
        if entry.version:
            return self._scheduler.get_state(entry.version)
        if entry.preparation:
            return ModelState.LOADING
        return ModelState.FAILED if entry.failure else ModelState.ON_DISK

    def _get_status(self, entry: _Entry) -> ModelStatus:
        return ModelStatus(
            entry.name,
            self._get_state(entry),
            entry.request_count,
            entry.version.frontend.resume_fingerprint if entry.version else None,
            entry.failure.message if entry.failure else None,
        )

    def _summarize(self, name: str, entry: _Entry | None) -> ModelSummary:
        if not entry:
            return ModelSummary(name, self._created, state=ModelState.ON_DISK)
        status, version = self._get_status(entry), entry.version
        defaults = version.frontend.sampling_defaults[name] if version else SamplingDefaults()
        return ModelSummary(
            name, self._created, entry.engine_info, defaults, status.state, status.error
        )


async def _may_retry(failure: _Failure) -> bool:
    return (
        time.monotonic() >= failure.time + failure.retry_delay
        or await run_in_daemon_thread(failure.stamps.read_again) != failure.stamps
    )


def _build_not_found_error() -> ModelNotFoundError:
    return ModelNotFoundError("the requested model was not found; GET /v1/models lists the names")
