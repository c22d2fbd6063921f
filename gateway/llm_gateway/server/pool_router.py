"""A model pool's router, which opens and closes a service's ports as its route comes and goes."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping

from yarl import URL

from llm_core.contracts.model_pool import ModelState
from llm_core.contracts.pool_routes import PodModels, PoolRoute, RouterReport
from llm_core.errors import NotFoundError, SettingError
from llm_core.http.asgi import Receive, Scope, Send, send_error
from llm_gateway.access.shared_limits import PeerEndpoint
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_gateway.server.listeners import open_gateway_listener
from llm_gateway.server.pooled_service import PooledService, SharedResources
from llm_gateway.upstream.replica import Replica

log = logging.getLogger(__name__)

_BIND_RETRY_SECONDS = 1


class PoolRouter:
    def __init__(self, shared: SharedResources) -> None:
        self._shared = shared
        self._services: dict[str, PooledService] = {}
        self._serve_tasks: dict[asyncio.Task[None], PooledService] = {}  # includes removed ones
        self._routes: Mapping[str, PoolRoute] = {}
        self._peer_endpoints: Mapping[str, PeerEndpoint] = {}
        self._last_errors: dict[str, str] = {}
        self._is_draining = False

    def set_routes(self, routes: Mapping[str, PoolRoute]) -> None:
        self._routes = routes
        for name, service in list(self._services.items()):
            route = routes.get(name)
            if not route or (route.uid, route.port) != (service.route.uid, service.route.port):
                log.info("%s is no longer in the pool", name)
                self._services.pop(name).remove()
            elif route != service.route:
                service.update_route(route)
        self._add_missing_services()

    async def run(self) -> None:
        """Poll the replicas, and retry the services that could not be added, until cancelled."""
        self._shared.tasks.create_task(self._shared.tracker.run())
        while True:  # a port stays bound briefly after its service is removed
            await asyncio.sleep(_BIND_RETRY_SECONDS)
            self._add_missing_services()

    def set_endpoints(self, endpoints: Mapping[str, PeerEndpoint]) -> None:
        """Set the routers that share the services' limits, by pod name."""
        self._peer_endpoints = endpoints
        for service in self._services.values():
            service.set_peer_endpoints(endpoints)

    async def serve_peer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Pass a peer's usage report to the service that its path names."""
        if service := self._services.get(scope["path"].removeprefix("/")):
            await service.limits.serve_peer(scope, receive, send)
        else:
            await send_error(send, NotFoundError("this router has no such service"))

    def list_metrics(self) -> list[GatewayMetrics]:
        return [service.metrics for service in self._services.values()]

    def build_report(self) -> RouterReport:
        model_keys = {name: service.model_key for name, service in sorted(self._services.items())}

        def list_services(replica: Replica, state: ModelState) -> tuple[str, ...]:
            return tuple(
                name
                for name, key in model_keys.items()
                if key
                and (status := self._shared.tracker.get_status(replica, key))
                and status.state is state
            )

        return RouterReport(
            {name: service.build_report() for name, service in self._services.items()},
            {
                str(URL(replica.name).host): PodModels(
                    list_services(replica, ModelState.LOADED),
                    list_services(replica, ModelState.CACHED),
                )
                for replica in self._shared.tracker.pool.ready_replicas
            },
        )

    def start_draining(self) -> None:
        self._is_draining = True
        for service in self._services.values():
            service.server.should_exit = True

    def abort_connections(self) -> None:
        for service in self._serve_tasks.values():
            service.server.abort_connections()

    async def wait_until_drained(self) -> None:
        await asyncio.gather(*self._serve_tasks)

    def _add_missing_services(self) -> None:
        if self._is_draining:
            return
        errors = {}
        for name in sorted(self._routes.keys() - self._services.keys()):
            try:
                self._add_service(name, self._routes[name])
            except SettingError as error:
                errors[name] = str(error)
                if errors[name] != self._last_errors.get(name):
                    log.warning("Cannot serve %s, retrying: %s", name, error)
        self._last_errors = errors

    def _add_service(self, name: str, route: PoolRoute) -> None:
        host = self._shared.config.host
        with contextlib.ExitStack() as exit_stack:
            listeners = [
                exit_stack.enter_context(open_gateway_listener(host, port, "the Service's route"))
                for port in (route.port, route.public_port)
            ]
            service = PooledService(name, route, self._shared)
            exit_stack.pop_all()  # the server closes the listeners
        log.info("%s is in the pool, on port %d", name, route.port)
        service.set_peer_endpoints(self._peer_endpoints)
        task = self._shared.tasks.create_task(service.serve(listeners))
        self._services[name] = self._serve_tasks[task] = service
        task.add_done_callback(self._serve_tasks.pop)
