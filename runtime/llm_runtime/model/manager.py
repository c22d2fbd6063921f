"""The lifecycle of a server's only model: loading, serving, and then draining or failing."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from llm_core.errors import LLMServiceError
from llm_core.http.api_keys import ApiKeyStore
from llm_core.settings import Settings
from llm_runtime.engines.pool import WorkerPool
from llm_runtime.engines.worker import EngineWorker
from llm_runtime.engines.worker_supply import WorkerSupply
from llm_runtime.model.engine_supervisor import EngineSupervisor
from llm_runtime.model.frontend import ModelFrontend
from llm_runtime.model.live_adapters import AdapterWatcher, wait_for_adapters_file
from llm_runtime.model.model_files import ModelFiles, find_model_files
from llm_runtime.model.provider import ModelProvider, ModelSelector, ModelSummary
from llm_runtime.model.request_gate import RequestGate
from llm_runtime.model.served_model import ServedModel
from llm_runtime.model.threads import run_in_daemon_thread


class ModelManager(ModelProvider):
    def __init__(
        self,
        settings: Settings,
        files: ModelFiles | None,
        keys: ApiKeyStore,
        workers: Sequence[EngineWorker],
        tensor_parallel_size: int,
        supplies: Sequence[WorkerSupply] = (),
    ) -> None:
        """If `files` is None, `run` downloads the model first. `supplies` replace `workers`."""
        super().__init__(settings, keys)
        self._files = files
        self._workers, self._supplies = workers, supplies
        self._gate = RequestGate(settings.max_waiting + settings.concurrency * len(workers))
        self._tensor_parallel_size = tensor_parallel_size
        self._model: ServedModel | None = None

    @property
    def resume_fingerprint(self) -> str:
        return self.get_model().fingerprint

    @property
    def is_paused(self) -> bool:
        return self._gate.is_closed

    def get_model(self) -> ServedModel:
        self.require_ready()
        assert self._model
        return self._model

    @contextlib.asynccontextmanager
    async def acquire_model(self, selector: ModelSelector) -> AsyncIterator[ServedModel]:
        await self._gate.acquire_lease()
        try:
            assert self._model  # the request has been admitted
            yield self._model
        finally:
            self._gate.release_lease()

    async def list_models(self, descriptor: str | None = None) -> list[ModelSummary]:
        model = self.get_model()
        return [_summarize_model(model, name) for name in model.names]

    async def describe_model(self, selector: ModelSelector) -> ModelSummary:
        model = self.get_model()
        return _summarize_model(model, model.resolve_name(selector.name)[0])

    def list_pools(self) -> list[WorkerPool]:
        return [self._model.pool] if self._model else []

    def count_waiting_requests(self) -> int:
        return super().count_waiting_requests() + self._gate.waiting_count

    async def run(self) -> None:
        """Load the model and forward its outputs, until cancelled or until the engine fails."""
        try:
            async with asyncio.TaskGroup() as tasks:
                await self._serve_model(tasks)
        except ExceptionGroup as errors:
            error = errors.exceptions[0]
            if not isinstance(error, LLMServiceError) and self._model:
                self._model.pool.fail("the server failed")
            self._fail(error)

    async def _serve_model(self, tasks: asyncio.TaskGroup) -> None:
        """Serve the model, and with ADAPTERS_FILE, its successor after each change."""
        self._set_stage("finding the model's files")
        files = self._files or await fetch_model_files(self.settings)

        self._set_stage("loading the tokenizer")
        frontend = await run_in_daemon_thread(lambda: ModelFrontend(files))

        adapter_directories = {}
        if path := files.settings.adapters_file:
            self._set_stage("waiting for the list of adapters")
            adapter_directories = await wait_for_adapters_file(path)

        self._set_stage("loading the weights")
        engines = EngineSupervisor(
            frontend,
            self._workers,
            self._supplies,
            tensor_parallel_size=self._tensor_parallel_size,
            gate=self._gate,
            metrics=self.metrics,
            tasks=tasks,
        )
        model = await engines.start(adapter_directories)
        if path:
            self._set_stage("loading the adapters")
            await AdapterWatcher(model, path, engines, self._set_model).run()
        else:
            self._set_model(model)

    def _set_model(self, model: ServedModel) -> None:
        if self._model is None:
            self._set_stage("ready")
        self._model = model


async def fetch_model_files(settings: Settings) -> ModelFiles:
    return await run_in_daemon_thread(lambda: find_model_files(settings, download=True))


def _summarize_model(model: ServedModel, name: str) -> ModelSummary:
    return ModelSummary(name, model.created, model.engine_info, model.sampling_defaults[name])
