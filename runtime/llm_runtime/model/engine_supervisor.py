"""Starts the engine processes of a server's only model, and restarts them with other LoRA buffers.

The server stays ready through a restart. Running requests finish first, and new ones wait.
"""

import asyncio
import itertools
import logging
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from llm_core.contracts.container import RESTART_GROUP_FILE_VARIABLE
from llm_core.errors import EngineError, LLMServiceError, ModelError
from llm_core.model_files.fingerprint import verify_fingerprint
from llm_core.units import GIB
from llm_runtime import hardware
from llm_runtime.engines.interface import AdapterRef, EngineInfo, EngineRequest
from llm_runtime.engines.pool import WorkerPool, get_stall_timeout
from llm_runtime.engines.worker import EngineWorker
from llm_runtime.engines.worker_supply import WorkerSupply
from llm_runtime.metrics import RuntimeMetrics
from llm_runtime.model.fingerprint import compute_resume_fingerprint
from llm_runtime.model.frontend import ModelFrontend
from llm_runtime.model.lora_buffers import LoraPlan, LoraPlanner
from llm_runtime.model.request_gate import RequestGate
from llm_runtime.model.served_model import ServedModel
from llm_runtime.model.threads import run_in_daemon_thread

log = logging.getLogger(__name__)

_IMPORT_MEMORY_BYTES = 2 * GIB  # an upper bound for an engine process with no model
_GROUP_MARGIN_SECONDS = 30  # for the previous group's running requests
_untracked_request_ids = itertools.count(-1, -1)  # the pool's are positive


class EngineSupervisor:
    def __init__(
        self,
        frontend: ModelFrontend,
        workers: Sequence[EngineWorker],
        supplies: Sequence[WorkerSupply],
        *,
        tensor_parallel_size: int,
        gate: RequestGate,
        metrics: RuntimeMetrics,
        tasks: asyncio.TaskGroup,
    ) -> None:
        """Without `supplies`, the engines never restart. An engine's failure ends `tasks`."""
        self._frontend = frontend
        self._workers, self._supplies = workers, supplies
        self._next_workers: Sequence[EngineWorker] = ()
        self._tensor_parallel_size = tensor_parallel_size
        self._gate, self._metrics, self._tasks = gate, metrics, tasks
        self._planner = LoraPlanner(frontend.files, can_restart=bool(supplies))

    async def start(self, adapter_directories: Mapping[str, str]) -> ServedModel:
        """Load the model, with buffers for as many adapters as the engines can start with."""
        frontend, start_time = self._frontend, time.monotonic()
        *_, info = await asyncio.gather(
            run_in_daemon_thread(lambda: frontend.parser_factory),
            run_in_daemon_thread(lambda: frontend.resume_fingerprint),
            self._load_first_working_plan(adapter_directories),
        )
        self._load_seconds = time.monotonic() - start_time
        settings = frontend.files.settings
        self._pool = WorkerPool(
            self._workers,
            concurrency=settings.concurrency,
            max_waiting=settings.max_waiting,
            metrics=self._metrics,
        )
        self._output_task = self._tasks.create_task(
            self._pool.run(get_stall_timeout(settings, info))
        )
        return frontend.create_served_model(info, self._pool, self._metrics)

    async def validate_adapter(self, adapter: AdapterRef) -> None:
        await asyncio.to_thread(self._planner.validate_adapter, adapter.path)

    async def load_adapter(self, adapter: AdapterRef) -> None:
        """Load `adapter` on every worker, since its files may be gone when one first needs it."""
        for worker in self._workers:
            worker.send(EngineRequest([], adapter=adapter, id=next(_untracked_request_ids)))
        group = self._pool.submit([EngineRequest([], adapter=adapter)])
        try:
            await group.wait_for_outputs()
        finally:
            self._pool.close(group)

    async def needs_restart(self, adapter_directories: Mapping[str, str]) -> bool:
        return await asyncio.to_thread(self._planner.needs_restart, adapter_directories)

    async def read_restart_delay(self) -> float:
        """Return the seconds to wait. Replicas get a list together, and must not all pause."""
        group_index = await asyncio.to_thread(_read_restart_group)
        delay = group_index * (self._load_seconds + _GROUP_MARGIN_SECONDS)
        log.info("The adapters need other LoRA buffers, so the engine restarts in %.0f s", delay)
        return delay

    async def prepare_restart(self) -> bool:
        """Do what can overlap with serving. Return False if the engines must not be stopped."""
        try:
            await asyncio.to_thread(self._verify_model_files)
            if hardware.get_free_memory(1.0) > _IMPORT_MEMORY_BYTES * len(self._supplies):
                self._next_workers = self._take_workers()
                await asyncio.gather(*(worker.wait_for_imports() for worker in self._next_workers))
        except LLMServiceError as error:
            log.warning("Not restarting the engine: %s", error)
            self._planner.restart_error = str(error)
            await _stop_workers(self._next_workers)
            self._next_workers = ()
            return False
        return True

    @asynccontextmanager
    async def restart(self, adapter_directories: Mapping[str, str]) -> AsyncIterator[ServedModel]:
        """Yield the model on new engines. New requests wait until the block ends."""
        log.info("Restarting the engine; new requests wait")
        async with self._gate.hold_requests(self._pool):
            self._pool.fail("the engine restarted while the request was idle")
            self._output_task.cancel()
            await self._replace_workers()
            yield await self.start(adapter_directories)
        log.info("Restarted the engine")

    async def _load_first_working_plan(self, adapter_directories: Mapping[str, str]) -> EngineInfo:
        *plans, last_plan = await asyncio.to_thread(self._planner.list_plans, adapter_directories)
        for plan in plans:
            try:
                return await self._load_plan(plan)
            except EngineError as error:
                log.warning("The engine failed with LoRA rank %d: %s", plan.buffers.rank, error)
                self._planner.record_failure(plan.buffers, error)
                await self._replace_workers()
        return await self._load_plan(last_plan)

    async def _load_plan(self, plan: LoraPlan) -> EngineInfo:
        engine_infos = await asyncio.gather(
            *(
                worker.load(self._frontend.build_engine_config(self._tensor_parallel_size, plan))
                for worker in self._workers
            )
        )
        self._planner.current_buffers = plan.buffers
        # Each worker fits its context to its own memory, and any of them may get any request.
        return min(engine_infos, key=lambda info: info.context_length)

    async def _replace_workers(self) -> None:
        await _stop_workers(self._workers)  # first, since the next ones need their memory
        self._workers, self._next_workers = self._next_workers or self._take_workers(), ()

    def _take_workers(self) -> list[EngineWorker]:
        return [supply.take_worker() for supply in self._supplies]

    def _verify_model_files(self) -> None:
        """Raise ModelError if new engines would load other files than the current ones did."""
        verify_fingerprint(os.environ)
        frontend = self._frontend
        template = frontend.prompt_builder.template_source
        if compute_resume_fingerprint(frontend.files, template) != frontend.resume_fingerprint:
            raise ModelError(f"the files in {frontend.files.base_directory} have changed")
        for adapter in frontend.files.adapters.values():
            adapter.verify_files()


async def _stop_workers(workers: Sequence[EngineWorker]) -> None:
    await asyncio.gather(*(asyncio.to_thread(worker.stop) for worker in workers))
    for worker in workers:
        worker.close()


def _read_restart_group() -> int:
    with suppress(KeyError, OSError, ValueError):
        return int(Path(os.environ[RESTART_GROUP_FILE_VARIABLE]).read_text())
    return 0
