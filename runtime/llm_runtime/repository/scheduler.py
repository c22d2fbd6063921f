"""Gives models turns on the device, in the order of their oldest waiting requests.

A loaded model admits requests at once. When another model waits for its engine, it keeps admitting
them until its time slice ends, and then drains: admitted requests finish, and new ones wait for its
next turn. A model that is loaded admits all of its waiting requests as one batch. So a request
waits, for each model ahead of it, at most one load, one time slice and the requests admitted in it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from dataclasses import dataclass, field, replace
from functools import partial

import msgspec

from llm_core.contracts.model_pool import ModelState
from llm_core.errors import EngineError, ModelError, TooManyRequestsError
from llm_core.settings import Settings
from llm_runtime.engines.worker_supply import WorkerSupply
from llm_runtime.metrics import RuntimeMetrics
from llm_runtime.repository.device_memory import DeviceMemory
from llm_runtime.repository.engine_slot import EngineSlot, LoadedModel
from llm_runtime.repository.host_cache import HostCache
from llm_runtime.repository.load_history import LoadHistory
from llm_runtime.repository.placement import Placement, plan_placement
from llm_runtime.repository.preparation import FilesChangedError, ModelVersion

log = logging.getLogger(__name__)

# How long a contended model may be idle within its time slice, for its callers' next requests.
LINGER_SECONDS = 0.05
_POLL_SECONDS = 0.02
_LOAD_TIMEOUT_SECONDS = 1800


@dataclass
class _PendingLoad:
    version: ModelVersion
    waiters: dict[asyncio.Future[LoadedModel], None] = field(default_factory=dict)
    queued_at: float = field(default_factory=time.monotonic)
    is_loading: bool = False
    has_crashed_swap: bool = False

    def pop_waiters(self) -> list[asyncio.Future[LoadedModel]]:
        waiters, self.waiters = self.waiters, {}
        return [waiter for waiter in waiters if not waiter.done()]

    def admit_waiters(self, model: LoadedModel) -> None:
        for waiter in self.pop_waiters():
            model.acquire_lease()
            waiter.set_result(model)

    def reject_waiters(self, error: Exception) -> None:
        for waiter in self.pop_waiters():
            waiter.set_exception(error)


class ModelScheduler:
    def __init__(
        self,
        settings: Settings,
        memory: DeviceMemory,
        workers: WorkerSupply,
        metrics: RuntimeMetrics,
    ) -> None:
        self._settings, self._memory = settings, memory
        self._workers, self._metrics = workers, metrics
        self._slots: list[EngineSlot] = []
        self.cache = HostCache(memory.weight_cache_bytes)
        self.history = LoadHistory()
        self._queue: dict[str, _PendingLoad] = {}  # by version key, oldest first
        # A starting engine measures the free memory, and a load from disk borrows some.
        self._is_cold_load_running = False
        self._change_event = asyncio.Event()
        self._tasks = asyncio.TaskGroup()
        metrics.loaded_models.set_function(lambda: len(self.list_loaded_models()))
        metrics.weight_cache_bytes.set_function(lambda: self.cache.used_bytes * memory.rank_count)

    @property
    def waiting_count(self) -> int:
        return sum(len(pending.waiters) for pending in self._queue.values())

    def list_loaded_models(self) -> list[LoadedModel]:
        return [slot.model for slot in self._slots if slot.model]

    def get_state(self, version: ModelVersion) -> ModelState:
        if self._find_slot(version):
            return ModelState.LOADED
        if version.key in self._queue:
            return ModelState.LOADING
        is_cached = any(self._has_weights(slot, version) for slot in self._slots)
        return ModelState.CACHED if is_cached else ModelState.ON_DISK

    async def acquire_lease(self, version: ModelVersion) -> LoadedModel:
        """Wait for the model's turn. The caller must pass the result to `release_lease`."""
        self.cache.touch_tokenizers(version.key)
        if (slot := self._find_slot(version)) and slot.model and not slot.is_draining:
            slot.model.acquire_lease()
            return slot.model
        pending = self._queue.setdefault(version.key, _PendingLoad(version))
        if len(pending.waiters) >= max(1, self._settings.max_waiting):
            raise TooManyRequestsError(
                f"{len(pending.waiters)} requests are waiting for {version.name} to load "
                f"(limit MAX_WAITING={self._settings.max_waiting}); try again shortly"
            )
        waiter: asyncio.Future[LoadedModel] = asyncio.get_running_loop().create_future()
        pending.waiters[waiter] = None
        self._change_event.set()
        try:
            return await waiter
        except asyncio.CancelledError:
            pending.waiters.pop(waiter, None)
            if not waiter.cancelled() and not waiter.exception():
                self.release_lease(waiter.result())
            raise

    def release_lease(self, model: LoadedModel) -> None:
        model.release_lease()
        if self._queue:
            self._change_event.set()

    def retire_version(self, version: ModelVersion) -> None:
        """Prefer the engine of a version whose files have changed, for the next load."""
        if (slot := self._find_slot(version)) and slot.model:
            slot.model.is_obsolete = True

    async def run(self) -> None:
        async with self._tasks:
            while True:
                self._change_event.clear()
                self._schedule_loads()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_POLL_SECONDS if self._queue else None):
                        await self._change_event.wait()

    def _find_slot(self, version: ModelVersion) -> EngineSlot | None:
        return next(
            (slot for slot in self._slots if slot.model and slot.model.version.key == version.key),
            None,
        )

    def _has_weights(self, slot: EngineSlot, version: ModelVersion) -> bool:
        key = version.weights_key
        return slot.weights_key == key or self.cache.contains(slot, key)

    def _schedule_loads(self) -> None:
        claimed_slots: set[EngineSlot] = set()
        for key, pending in list(self._queue.items()):
            if pending.is_loading:
                continue
            if not pending.waiters:
                del self._queue[key]
            elif not (slot := self._find_slot(pending.version)):
                claimed_slots.update(self._schedule_load(pending, claimed_slots))
            elif slot.model and not (slot in claimed_slots and slot.is_draining):
                self._queue.pop(key).admit_waiters(slot.model)  # no earlier model needs the slot
        now = time.monotonic()
        for slot in self._slots:
            if model := slot.model:
                has_slice_ended = now >= model.loaded_at + self._settings.model_time_slice
                model.is_draining = slot in claimed_slots and has_slice_ended

    def _schedule_load(
        self, pending: _PendingLoad, claimed_slots: set[EngineSlot]
    ) -> list[EngineSlot]:
        """Start the load if its slots are free. Otherwise return them, to be drained."""
        version = pending.version
        placement = plan_placement(version, self._slots, claimed_slots, self._memory, self.cache)
        if not placement:
            return []
        if error := self.history.find_rejection(version.key, placement):
            del self._queue[version.key]
            pending.reject_waiters(error)
            return []
        slots = list(placement.slots)
        is_cold = placement.memory_bytes is not None or not self._has_weights(slots[0], version)
        if is_cold and self._is_cold_load_running:
            return [slot for slot in slots if slot.is_draining]
        if any(slot.is_busy or self._is_lingering(slot, pending) for slot in slots):
            return slots
        pending.is_loading = True
        self._is_cold_load_running |= is_cold
        for slot in slots:
            slot.end_turn()
        self._start_load(pending, placement, is_cold=is_cold)
        return []

    def _is_lingering(self, slot: EngineSlot, pending: _PendingLoad) -> bool:
        if not (model := slot.model):
            return False
        slice_end_time = model.loaded_at + self._settings.model_time_slice
        linger_end_time = min(model.released_at + LINGER_SECONDS, slice_end_time)
        return model.released_at > pending.queued_at and time.monotonic() < linger_end_time

    def _start_load(self, pending: _PendingLoad, placement: Placement, *, is_cold: bool) -> None:
        version = pending.version
        if placement.memory_bytes is None:
            (slot,) = placement.slots
            slot.is_loading = True
            keep_weights = self.cache.reserve_swap(
                slot, version.weights_key, version.demand.weight_bytes
            )
            load = self._swap_model(slot, pending, keep_weights=keep_weights)
            source = "disk" if is_cold else "host_memory"
        else:
            for evicted_slot in placement.slots:
                self._remove_slot(evicted_slot)
            slot = EngineSlot(
                self._workers.take_worker(), version.engine_key, placement.memory_bytes
            )
            self._slots.append(slot)
            load, source = self._start_engine(slot, pending, placement), "new_engine"
        self._tasks.create_task(self._finish_load(slot, pending, load, source))

    async def _finish_load(
        self,
        slot: EngineSlot,
        pending: _PendingLoad,
        load: Coroutine[None, None, bool],
        source: str,
    ) -> None:
        """Await `load`, which returns False if the model must be placed again."""
        version, start_time = pending.version, time.monotonic()
        try:
            if await load:
                model = slot.begin_turn(version, self._metrics, partial(self._replace_slot, slot))
                pending.admit_waiters(model)
                self.history.record_success(version.key)
                duration = time.monotonic() - start_time
                self._metrics.model_load_time.labels(source).observe(duration)
                log.info("Loaded %s in %.2f s (source: %s)", version.name, duration, source)
        except FilesChangedError as error:
            pending.reject_waiters(error)
        except Exception as error:
            self.history.record_failure(
                version.key, error, has_crashed_swap=pending.has_crashed_swap
            )
            pending.reject_waiters(error)
        finally:
            self.cache.evict_excess()
            if not pending.waiters:
                del self._queue[version.key]
            slot.is_loading = pending.is_loading = False
            self._is_cold_load_running &= source == "host_memory"
            self._change_event.set()

    async def _swap_model(
        self, slot: EngineSlot, pending: _PendingLoad, *, keep_weights: bool
    ) -> bool:
        version = pending.version
        await slot.wait_until_detached()
        try:
            async with _limit_load_time():
                result = await slot.worker.swap(version.engine_config, keep_weights=keep_weights)
        except EngineError as error:
            log.warning("The engine failed while it loaded %s: %s", version.name, error)
            pending.has_crashed_swap = True
            await self._stop_slot(slot)
            return False
        self.cache.record_engine_tokenizer(
            slot, version.key, result.tokenizer_bytes // self._memory.rank_count
        )
        try:
            await version.verify_files()  # the engine may have read parts of two versions
            if result.error and not result.is_incompatible:
                raise ModelError(result.error)
        except ModelError:
            self._discard_weights(slot, version)
            raise
        if result.is_incompatible:
            log.warning("%s needs another engine: %s", version.name, result.error)
            slot.incompatible_weights_keys.add(version.weights_key)
            self._discard_weights(slot, version)
        self.cache.record_size(slot, result.host_bytes)
        return not result.error

    async def _start_engine(
        self, slot: EngineSlot, pending: _PendingLoad, placement: Placement
    ) -> bool:
        version, config = pending.version, pending.version.engine_config
        await asyncio.gather(*(evicted_slot.stop() for evicted_slot in placement.slots))
        limits = self._memory.get_limit_settings(
            self._settings.engine, version.demand, slot.memory_bytes
        )
        try:
            async with _limit_load_time():
                slot.info = await slot.worker.load(
                    msgspec.structs.replace(config, settings=config.settings | limits)
                )
            await version.verify_files()
        except Exception as error:
            await self._stop_slot(slot)
            await version.verify_files()  # a copy that began during the load looks corrupt
            usable_bytes = self._memory.usable_bytes
            if "out of memory" not in str(error) or slot.memory_bytes >= usable_bytes:
                raise
            log.warning("%s needs more memory than estimated: %s", version.name, error)
            demand = version.demand._replace(min_bytes=usable_bytes, desired_bytes=usable_bytes)
            pending.version = replace(version, demand=demand)
            return False
        finally:
            self._workers.start_spare()
        slot.weights_key = version.weights_key
        return True

    def _discard_weights(self, slot: EngineSlot, version: ModelVersion) -> None:
        slot.weights_key = None
        self.cache.evict(slot, version.weights_key)

    def _replace_slot(self, slot: EngineSlot) -> None:
        """Handle the failure of a running engine. Its models load again when they are requested."""
        slot.model, slot.is_loading = None, True  # its memory is in use until it has stopped
        self._tasks.create_task(self._stop_slot(slot))

    async def _stop_slot(self, slot: EngineSlot) -> None:
        await slot.stop()
        self._remove_slot(slot)
        self._change_event.set()

    def _remove_slot(self, slot: EngineSlot) -> None:
        self._slots.remove(slot)
        self.cache.remove_slot(slot)


@contextlib.asynccontextmanager
async def _limit_load_time() -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(_LOAD_TIMEOUT_SECONDS):
            yield
    except TimeoutError:
        raise EngineError(f"the model did not load within {_LOAD_TIMEOUT_SECONDS} s") from None
