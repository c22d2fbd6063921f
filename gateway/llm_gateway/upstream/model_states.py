"""Tracks which models a pool's replicas hold, and selects replicas accordingly."""

import asyncio
import time
import zlib
from collections.abc import Mapping

import msgspec

from llm_core.contracts.model_pool import STATUS_PATH, ModelState, ModelStatus, PoolStatus
from llm_gateway.upstream.pool import ReplicaPool
from llm_gateway.upstream.replica import Replica

_POLL_INTERVAL_SECONDS = 0.5
_POLL_TIMEOUT_SECONDS = 3
# How many more of this router's requests a replica that has the model loaded must be running,
# before the model spreads to one in each other state.
_LOAD_COSTS = {
    ModelState.LOADED: 0,
    ModelState.LOADING: 0,
    ModelState.CACHED: 4,
    ModelState.ON_DISK: 8,
    ModelState.FAILED: 1_000_000,
}


class ModelStateTracker:
    def __init__(self, pool: ReplicaPool) -> None:
        self.pool = pool
        self._models_by_replica: dict[Replica, Mapping[str, ModelStatus]] = {}
        # When this router last started a load, which an earlier poll cannot show.
        self._load_start_times: dict[Replica, dict[str, float]] = {}

    def get_status(self, replica: Replica, model_key: str) -> ModelStatus | None:
        return self._models_by_replica.get(replica, {}).get(model_key)

    def select_replicas(self, model_key: str, replicas: list[Replica]) -> list[Replica]:
        """Return those of `replicas` that have the model loaded, or one that should load it."""
        costs = {replica: _LOAD_COSTS[self._get_state(replica, model_key)] for replica in replicas}
        model_seed = zlib.crc32(model_key.encode())
        # Rendezvous hashing breaks ties, so that all routers load a model on the same replica.
        best = min(
            replicas,
            key=lambda replica: (
                costs[replica] + replica.in_flight_count,
                costs[replica],
                hash((model_seed, replica.hash_seed)),
            ),
        )
        if not costs[best]:
            return [replica for replica in replicas if not costs[replica]]
        if self._get_state(best, model_key) is not ModelState.FAILED:
            self._load_start_times.setdefault(best, {})[model_key] = time.monotonic()
        return [best]

    def find_load_error(self, model_key: str) -> str | None:
        """Return a replica's reason if the model has failed to load, and no replica holds it."""
        replicas = self.pool.ready_replicas
        statuses = [*filter(None, (self.get_status(replica, model_key) for replica in replicas))]
        if any(status.state in (ModelState.LOADED, ModelState.CACHED) for status in statuses):
            return None
        return next((item.error for item in statuses if item.state is ModelState.FAILED), None)

    async def run(self) -> None:
        """Poll the ready replicas until cancelled."""
        while True:
            await asyncio.gather(*map(self._poll_replica, self.pool.ready_replicas))
            for entries in (self._models_by_replica, self._load_start_times):
                for replica in entries.keys() - self.pool.ready_replicas:
                    del entries[replica]
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)

    def _get_state(self, replica: Replica, model_key: str) -> ModelState:
        if model_key in self._load_start_times.get(replica, ()):
            return ModelState.LOADING
        status = self.get_status(replica, model_key)
        return status.state if status else ModelState.ON_DISK

    async def _poll_replica(self, replica: Replica) -> None:
        # A request that was selected just before this poll may not have arrived yet.
        horizon = time.monotonic() - _POLL_INTERVAL_SECONDS
        body = await replica.fetch(STATUS_PATH, {}, _POLL_TIMEOUT_SECONDS)
        try:
            self._models_by_replica[replica] = msgspec.json.decode(body, type=PoolStatus).models
        except ValueError:
            return  # keep the last state; the health check decides whether the replica is down
        start_times = self._load_start_times.get(replica, {})
        self._load_start_times[replica] = {
            key: start_time for key, start_time in start_times.items() if start_time > horizon
        }
