"""Keeps one idle engine process, so that a new engine does not wait for its imports."""

from collections.abc import Mapping

from llm_runtime.engines.worker import EngineWorker


class WorkerSupply:
    def __init__(self, engine: str, environment: Mapping[str, str]) -> None:
        self._engine, self._environment = engine, environment
        self._workers: list[EngineWorker] = []
        self._spare: EngineWorker | None = self._start_worker()

    def take_worker(self) -> EngineWorker:
        spare, self._spare = self._spare, None
        return spare if spare and spare.is_running else self._start_worker()

    def start_spare(self) -> None:
        """Call this after a load, so that the imports do not compete with it for the CPUs."""
        self._spare = self._spare or self._start_worker()

    def stop_workers(self) -> None:
        for worker in self._workers:
            worker.stop()

    def _start_worker(self) -> EngineWorker:
        worker = EngineWorker(self._engine, self._environment)
        self._workers = [*(other for other in self._workers if other.is_running), worker]
        return worker
