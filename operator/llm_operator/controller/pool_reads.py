"""Reads a pool's state, and its services' ports, from the cache."""

from collections.abc import Callable

from pydantic import ValidationError

from llm_core.contracts.pool_routes import PoolRoute, parse_route
from llm_operator.api.llmpool import LLM_POOL_VALIDATOR
from llm_operator.api.llmservice import LLMService
from llm_operator.controller.cache import ObjectCache
from llm_operator.controller.ports import PortAllocator
from llm_operator.kube.accessors import is_terminating
from llm_operator.kube.kinds import LLM_POOL, SERVICE, Kind, ObjectKey
from llm_operator.manifests.pool import build_workload_metadata
from llm_operator.state.observed import build_observed_state
from llm_operator.state.pool import PoolState, build_pool_state
from llm_operator.state.routers import RouterState


class PoolReader:
    def __init__(self, cache: ObjectCache, enqueue: Callable[[ObjectKey, Kind], None]) -> None:
        self._cache = cache
        self._enqueue = enqueue
        self._port_allocator = PortAllocator()
        self._states: dict[ObjectKey, PoolState] = {}

    def refresh_state(self, pool_key: ObjectKey) -> PoolState | None:
        """Return the pool's state, and enqueue its services if that has changed.

        Most of a pool's events come from traffic, and must not reconcile each of its services.
        """
        state = self._read_state(pool_key)
        previous = self._states.pop(pool_key, None)
        if state != previous:
            for key in self._cache.list_pooled_services(pool_key):
                self._enqueue(key, LLM_POOL)
        elif state and previous:
            for name, reports in state.canary_reports.items():
                if reports != previous.canary_reports.get(name):
                    self._enqueue(ObjectKey(pool_key.namespace, name), LLM_POOL)
        if state:
            self._states[pool_key] = state
        return state

    def get_port(self, service: LLMService, pool_key: ObjectKey) -> int:
        """Return the port in the service's live route, or allocate one."""
        metadata = service.metadata
        route = self._find_route(ObjectKey(metadata.namespace, metadata.name))
        if route and route.uid == metadata.uid:
            self._port_allocator.record_port(pool_key, route.uid, route.port)
            return route.port
        routes = filter(None, map(self._find_route, self._cache.list_pooled_services(pool_key)))
        live_owners = {route.port: route.uid for route in routes}
        return self._port_allocator.allocate_port(pool_key, metadata.uid, live_owners)

    def _find_route(self, key: ObjectKey) -> PoolRoute | None:
        live = self._cache.get(SERVICE, key)
        return parse_route(live["metadata"].get("annotations", {})) if live else None

    def _read_state(self, pool_key: ObjectKey) -> PoolState | None:
        objects_by_kind = self._cache.get_service_objects(pool_key)
        resource = next(iter(objects_by_kind.get(LLM_POOL, [])), None)
        if resource is None or is_terminating(resource):
            return None
        try:
            pool = LLM_POOL_VALIDATOR.validate_python(resource)
        except ValidationError:
            return None  # the pool's own status has the cause
        metadata = build_workload_metadata(pool)
        observed = build_observed_state(metadata, objects_by_kind, resource)
        return build_pool_state(pool, RouterState(metadata, observed))
