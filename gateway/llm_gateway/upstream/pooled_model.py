"""One service's view of a model pool, whose replicas it shares with the pool's other services."""

from collections.abc import Mapping

from llm_core.balancing import InFlightRequest, PromptHashes
from llm_core.contracts.model_pool import DESCRIPTOR_HEADER, ModelState, get_model_key
from llm_core.contracts.pool_routes import PoolRoute
from llm_gateway.upstream.canary import CanarySplit, Version
from llm_gateway.upstream.model_states import ModelStateTracker
from llm_gateway.upstream.pool import ReplicaPool
from llm_gateway.upstream.replica import Replica


class _PooledVersion(Version):
    def __init__(self, name: str, descriptor: str, tracker: ModelStateTracker) -> None:
        super().__init__(name, {DESCRIPTOR_HEADER: descriptor})
        self._model_key, self._tracker = get_model_key(descriptor), tracker

    def is_loaded(self, replica: Replica) -> bool:
        status = self._tracker.get_status(replica, self._model_key)
        return status is not None and status.state is ModelState.LOADED


class PooledModel(ReplicaPool):
    """It has ready replicas while the pool has, and a version of the model is serving."""

    def __init__(self, name: str, tracker: ModelStateTracker) -> None:
        shared = tracker.pool
        super().__init__(name, *shared.settings)
        self._tracker, self._shared = tracker, shared
        shared.change_listeners.add(self._refresh_ready_replicas)

    @property
    def is_down(self) -> bool:
        return self._shared.is_down or self.request_queue.is_closed  # closed by a failed load

    def set_route(self, route: PoolRoute) -> None:
        serving, candidate, canary = route.serving, route.candidate, route.canary
        self.model_headers = {DESCRIPTOR_HEADER: serving.descriptor} if serving else {}
        self.route_generation += 1
        self.can_get_new_version = not route.has_failed
        self.canary = (
            CanarySplit(
                canary,
                _PooledVersion(canary.stable_version, serving.descriptor, self._tracker),
                _PooledVersion(canary.canary_version, candidate.descriptor, self._tracker),
                self.canary,
            )
            if serving and candidate and canary
            else None
        )
        self._refresh_ready_replicas()

    def close(self) -> None:
        self._shared.change_listeners.discard(self._refresh_ready_replicas)

    def start_request(self) -> None:
        super().start_request()
        self._shared.start_request()

    def finish_request(self) -> None:
        super().finish_request()
        self._shared.finish_request()

    async def select_replica(
        self, prompt_hashes: PromptHashes, headers: Mapping[str, str], replicas: list[Replica]
    ) -> InFlightRequest[Replica]:
        model_key = get_model_key(headers[DESCRIPTOR_HEADER])
        return await self._shared.select_replica(
            prompt_hashes.apply_salt(model_key.encode()),
            headers,
            self._tracker.select_replicas(model_key, replicas),
        )

    def _refresh_ready_replicas(self) -> None:
        self.ready_replicas = self._shared.ready_replicas if self.model_headers else []
        self.cache_vary = self._shared.cache_vary
        if self.ready_replicas:
            self.request_queue.release_waiters()
