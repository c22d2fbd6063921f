"""One engine's share of the device, and the model that currently runs in it."""

import asyncio
import logging
import time
from collections.abc import Callable

from llm_core.errors import LLMServiceError
from llm_runtime.engines.interface import EngineInfo
from llm_runtime.engines.pool import WorkerPool, get_stall_timeout
from llm_runtime.engines.worker import EngineWorker
from llm_runtime.metrics import RuntimeMetrics
from llm_runtime.repository.preparation import ModelVersion

log = logging.getLogger(__name__)

# A client that does not read its finished response must not keep other models waiting.
STALE_LEASE_SECONDS = 30


class LoadedModel:
    """A version's turn in an engine. Each request holds a lease on it."""

    def __init__(
        self, version: ModelVersion, worker: EngineWorker, info: EngineInfo, metrics: RuntimeMetrics
    ) -> None:
        settings = version.frontend.files.settings
        self.version = version
        self.pool = WorkerPool(
            [worker],
            concurrency=settings.concurrency,
            max_waiting=settings.max_waiting,
            metrics=metrics,
        )
        self.served_model = version.frontend.create_served_model(info, self.pool, metrics)
        self.loaded_at = self.released_at = self._leased_at = time.monotonic()
        self.is_draining = False  # if set, new requests wait for the model's next turn
        self.is_obsolete = False  # its files have changed, so no request will name it again
        self._lease_count = 0

    @property
    def is_busy(self) -> bool:
        last_activity_time = max(self._leased_at, self.pool.last_progress_time)
        is_stale = time.monotonic() - last_activity_time > STALE_LEASE_SECONDS
        return bool(self.pool.load or (self._lease_count and not is_stale))

    def acquire_lease(self) -> None:
        self._lease_count += 1
        self._leased_at = time.monotonic()

    def release_lease(self) -> None:
        self._lease_count -= 1
        self.released_at = time.monotonic()


class EngineSlot:
    def __init__(self, worker: EngineWorker, engine_key: str, memory_bytes: int) -> None:
        self.worker = worker
        self.engine_key = engine_key
        self.memory_bytes = memory_bytes
        self.info: EngineInfo | None = None  # None until the engine has started
        self.weights_key: str | None = None
        self.version_key: str | None = None  # of the current or the last turn
        self.incompatible_weights_keys: set[str] = set()
        self.model: LoadedModel | None = None
        self.is_loading = True
        self._output_task: asyncio.Task[None] | None = None

    @property
    def is_busy(self) -> bool:
        return self.is_loading or bool(self.model and self.model.is_busy)

    @property
    def is_draining(self) -> bool:
        return bool(self.model and self.model.is_draining)

    @property
    def is_vacant(self) -> bool:
        return not self.is_loading and (not self.model or self.model.is_obsolete)

    def can_swap_to(self, version: ModelVersion) -> bool:
        return (
            self.engine_key == version.engine_key
            and (not self.info or self.info.can_swap)
            and version.weights_key not in self.incompatible_weights_keys
        )

    def begin_turn(
        self, version: ModelVersion, metrics: RuntimeMetrics, on_failure: Callable[[], None]
    ) -> LoadedModel:
        """Forward the engine's outputs to `version`'s requests, until `end_turn` or a failure."""
        assert self.info
        self.version_key = version.key
        self.model = model = LoadedModel(version, self.worker, self.info, metrics)
        stall_timeout = get_stall_timeout(version.frontend.files.settings, self.info)

        async def forward_outputs() -> None:
            try:
                await model.pool.run(stall_timeout)
            except Exception as error:
                is_expected = isinstance(error, LLMServiceError)
                log.error("%s failed: %s", version.name, error, exc_info=not is_expected)
                if not is_expected:
                    model.pool.fail("the server failed")
                if self.model is model:  # after `end_turn`, the next load stops the engine
                    on_failure()

        self._output_task = asyncio.create_task(forward_outputs())
        return model

    def end_turn(self) -> None:
        if model := self.model:
            self.model = None
            # A stale lease must not submit to the next model's weights.
            model.pool.fail(f"{model.version.name} was unloaded while the request was idle")
        if self._output_task:
            self._output_task.cancel()

    async def wait_until_detached(self) -> None:
        """Wait until nothing reads the worker's socket, after `end_turn`."""
        if self._output_task:
            await asyncio.wait([self._output_task])

    async def stop(self) -> None:
        await self.wait_until_detached()
        await asyncio.to_thread(self.worker.stop)
        self.worker.close()
