"""What the API needs from a server's models, whether it has one model or a repository."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from llm_core.contracts.model_pool import ModelState
from llm_core.errors import UnavailableError
from llm_core.http.api_keys import ApiKeyStore
from llm_core.settings import Settings
from llm_runtime.engines.interface import EngineInfo
from llm_runtime.engines.pool import WorkerPool
from llm_runtime.metrics import RuntimeMetrics
from llm_runtime.model.sampling_defaults import SamplingDefaults
from llm_runtime.model.served_model import ServedModel

log = logging.getLogger(__name__)


class ModelSelector(NamedTuple):
    """How a request names its model. A server with one model ignores it."""

    descriptor: str | None = None  # the value of a router's header
    name: str | None = None


@dataclass(frozen=True)
class ModelSummary:
    name: str
    created: int
    engine_info: EngineInfo | None = None  # unknown until the model has been loaded
    sampling_defaults: SamplingDefaults = field(default_factory=SamplingDefaults)
    state: ModelState | None = None  # only in a repository
    error: str | None = None


class ModelProvider(ABC):
    """Tracks readiness and in-flight requests, from startup until draining or failure."""

    def __init__(self, settings: Settings, keys: ApiKeyStore) -> None:
        self.settings = settings
        self.keys = keys
        self.stage = "starting"
        self.failure: BaseException | None = None
        self.shutdown_event = asyncio.Event()
        self._in_flight_count = 0
        self._idle_event = asyncio.Event()
        self._idle_event.set()
        self.metrics = RuntimeMetrics()
        self.metrics.waiting.set_function(self.count_waiting_requests)
        self.metrics.running.set_function(self.count_running_sequences)
        self.metrics.cache_usage.set_function(
            lambda: max((pool.cache_usage for pool in self.list_pools()), default=0)
        )

    @abstractmethod
    async def run(self) -> None:
        """Serve until cancelled, or until `failure` is set."""

    @abstractmethod
    def acquire_model(
        self, selector: ModelSelector
    ) -> contextlib.AbstractAsyncContextManager[ServedModel]:
        """Wait until the model is loaded, and keep it loaded during the block."""

    @abstractmethod
    async def list_models(self, descriptor: str | None = None) -> list[ModelSummary]: ...

    @abstractmethod
    async def describe_model(self, selector: ModelSelector) -> ModelSummary: ...

    @abstractmethod
    def list_pools(self) -> Sequence[WorkerPool]: ...

    @property
    def resume_fingerprint(self) -> str | None:
        """The fingerprint of every response, if they all have the same."""
        return None

    @property
    def is_paused(self) -> bool:
        """Whether new requests have to wait for an engine's restart."""
        return False

    @property
    def is_ready(self) -> bool:
        return self.stage == "ready"

    def require_ready(self) -> None:
        if not self.is_ready:
            raise UnavailableError(f"the server is not accepting requests (status: {self.stage})")

    def count_waiting_requests(self) -> int:
        return sum(pool.waiting_count for pool in self.list_pools())

    def count_running_sequences(self) -> int:
        return sum(pool.running_count for pool in self.list_pools())

    @contextlib.contextmanager
    def admit_request(self) -> Iterator[None]:
        """Count a request as in flight, so that draining waits for it."""
        self.require_ready()
        self._in_flight_count += 1
        self._idle_event.clear()
        try:
            yield
        finally:
            self._in_flight_count -= 1
            if not self._in_flight_count:
                self._idle_event.set()

    def drain(self) -> None:
        log.info("Draining %d requests", self._in_flight_count)
        self.stage = "draining"
        self.shutdown_event.set()

    async def wait_until_idle(self) -> None:
        await self._idle_event.wait()

    def _set_stage(self, stage: str) -> None:
        if not self.shutdown_event.is_set():
            self.stage = stage
            log.info(stage.capitalize())

    def _fail(self, error: BaseException) -> None:
        self.failure, self.stage = error, "failed"
        self.shutdown_event.set()
