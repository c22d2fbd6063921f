"""A rank other than 0. It runs its shard of the model, and serves only the probes over HTTP."""

import asyncio
import logging

from fastapi import FastAPI, Response
from fastapi.responses import JSONResponse

from llm_core.contracts import container
from llm_core.settings import Settings
from llm_runtime.distributed.connection import (
    FailureMessage,
    LeaveMessage,
    RankConnection,
    ServingMessage,
)
from llm_runtime.distributed.rendezvous import connect_to_leader
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.worker import EngineWorker
from llm_runtime.model.manager import fetch_model_files
from llm_runtime.model.model_files import ModelFiles

log = logging.getLogger(__name__)

_READY_STAGE = "ready"


class FollowerNode:
    def __init__(self, settings: Settings, files: ModelFiles | None, worker: EngineWorker) -> None:
        self.stage = "starting"
        self.failure: BaseException | None = None
        self.shutdown_event = asyncio.Event()
        self._settings = settings
        self._files = files
        self._worker = worker
        self._connection: RankConnection | None = None
        self._idle_event = asyncio.Event()
        self._idle_event.set()

    def create_app(self) -> FastAPI:
        app = FastAPI(openapi_url=None)

        @app.get(container.LIVENESS_PATH)
        async def get_liveness() -> Response:
            return JSONResponse({"status": self.stage}, 503 if self.failure else 200)

        @app.get(container.READINESS_PATH)
        async def get_readiness() -> Response:
            return JSONResponse({"status": self.stage}, 200 if self.stage == _READY_STAGE else 503)

        return app

    def drain(self) -> None:
        """Ask rank 0 to drain. This rank keeps running, since in-flight requests need it."""
        self._set_stage("draining")
        self.shutdown_event.set()
        if self._connection:
            self._connection.send(LeaveMessage())

    async def wait_until_idle(self) -> None:
        await self._idle_event.wait()

    async def run(self) -> None:
        try:
            await self._join_and_serve()
        except Exception as error:
            if self._connection:
                self._connection.send(FailureMessage(str(error)))
            if not self.shutdown_event.is_set():  # while draining, rank 0's exit is expected
                self.failure, self.stage = error, "failed"
                self.shutdown_event.set()

    async def _join_and_serve(self) -> None:
        if not self._files:
            self._set_stage("finding the model's files")
            await fetch_model_files(self._settings)
        self._set_stage("joining the group")
        self._connection = await connect_to_leader(self._settings)
        engine_config = await self._connection.receive(EngineConfig)
        self._set_stage("loading the weights")
        try:
            async with asyncio.TaskGroup() as tasks:
                # On a follower, `load` never returns: it raises if the engine fails.
                tasks.create_task(self._worker.load(engine_config))
                await self._connection.receive(ServingMessage)
                self._idle_event.clear()
                self._set_stage(_READY_STAGE)
                await self._connection.receive(FailureMessage)
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    def _set_stage(self, stage: str) -> None:
        if not self.shutdown_event.is_set():
            self.stage = stage
            log.info(stage.capitalize())
