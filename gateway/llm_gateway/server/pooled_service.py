"""One service on a pool's router, with its own ports, keys, limits, usage, metrics and queue."""

import asyncio
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace

import aiohttp

from llm_core.contracts.model_pool import LOAD_FAILED_CODE, get_model_key
from llm_core.contracts.pool_routes import LoadResult, ModelVersion, PoolRoute, RouteReport
from llm_core.contracts.rate_limits import RateLimits
from llm_core.errors import ModelNotFoundError, UnavailableError
from llm_core.http.api_keys import ApiKeyStore
from llm_core.http.asgi import Receive, RequestBodyReader, Scope, Send, send_error
from llm_core.http.server import HttpServer
from llm_core.telemetry.middleware import TelemetryMiddleware
from llm_gateway.access.key_names import find_unknown_key_names
from llm_gateway.access.rate_limit import RateLimitPolicy
from llm_gateway.access.shared_limits import PeerEndpoint, SharedLimits
from llm_gateway.access.usage_meter import UsageMeter
from llm_gateway.discovery.kube_client import InClusterClient
from llm_gateway.discovery.usage_writer import UsageWriter
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_gateway.server.app import GatewayApp
from llm_gateway.server.config import GatewayConfig
from llm_gateway.server.middleware import add_middleware
from llm_gateway.upstream.model_registry import ModelRegistry
from llm_gateway.upstream.model_states import ModelStateTracker
from llm_gateway.upstream.pooled_model import PooledModel
from llm_gateway.upstream.trial_load import run_trial_load

_MAX_ERROR_LENGTH = 600  # all reports share the Lease's 256 KiB of annotations


@dataclass(frozen=True)
class SharedResources:
    """What all the services on one router share."""

    config: GatewayConfig
    tracker: ModelStateTracker
    session: aiohttp.ClientSession
    tasks: asyncio.TaskGroup
    body_reader: RequestBodyReader  # one budget bounds the process's memory
    telemetry: TelemetryMiddleware
    kube_client: InClusterClient


class PooledService:
    """A connection belongs to one instance for life, so it never reaches a port's next owner."""

    def __init__(self, name: str, route: PoolRoute, shared: SharedResources) -> None:
        config = shared.config
        assert config.router
        assert config.router.pool
        self.name, self.route = name, route
        self.metrics = GatewayMetrics()
        self.limits = SharedLimits(
            _get_limit_policy(route), config.router.pod_name, shared.session, shared.tasks
        )
        self.server = HttpServer(
            shared.telemetry.wrap(self._handle_request),
            timeout_lame_duck=config.drain_delay,
        )
        self._shared, self._router_config = shared, config.router
        self._keys = ApiKeyStore(directory=config.router.pool.keys_directory, prefix=f"{name}.")
        self._usage_meter = UsageMeter([name])
        self._usage_writer = UsageWriter(shared.kube_client, name, route.uid, self._usage_meter)
        self._model = PooledModel(name, shared.tracker)
        self._peer_endpoints: Mapping[str, PeerEndpoint] = {}
        self._trial: asyncio.Task[LoadResult] | None = None
        self.metrics.register_pool(self._model)
        self._restart_trial(route.candidate)
        self._apply_route()

    @property
    def model_key(self) -> str | None:
        return get_model_key(self.route.serving.descriptor) if self.route.serving else None

    async def serve(self, listeners: list[socket.socket]) -> None:
        """Serve until `server.should_exit` is set and the requests in flight have ended."""
        background_tasks = [
            self._shared.tasks.create_task(coroutine)
            for coroutine in (
                self._keys.watch_directory(),
                self.limits.run_sync_loop(),
                self._usage_writer.run(),
            )
        ]
        await self.server.serve(listeners)
        await self.limits.sync()
        self._restart_trial(None)
        self._model.close()
        await self._usage_writer.flush_final_usage()
        for task in background_tasks:
            task.cancel()

    def update_route(self, route: PoolRoute) -> None:
        """Apply `route` to new requests. Those in flight continue with their version."""
        previous, self.route = self.route, route
        if route.candidate != previous.candidate:
            self._restart_trial(route.candidate)
        if (policy := _get_limit_policy(route)) != _get_limit_policy(previous):
            self.limits.set_policy(policy)
            self.set_peer_endpoints(self._peer_endpoints)
        self._apply_route()

    def set_peer_endpoints(self, endpoints: Mapping[str, PeerEndpoint]) -> None:
        self._peer_endpoints = endpoints
        own_endpoints = {
            pod_name: endpoint._replace(url=f"{endpoint.url}/{self.name}")
            for pod_name, endpoint in endpoints.items()
        }
        self.limits.set_endpoints(own_endpoints if _get_limit_policy(self.route).has_limits else {})

    def remove(self) -> None:
        """Close the ports, and reject the queued requests."""
        self._model.request_queue.close(lambda: ModelNotFoundError(f"{self.name} was deleted"))
        self.server.config.timeout_lame_duck = 0
        self.server.should_exit = True

    def build_report(self) -> RouteReport:
        results = [self._trial.result()] if self._trial and self._trial.done() else []
        serving, model_key = self.route.serving, self.model_key
        if serving and model_key and (error := self._shared.tracker.find_load_error(model_key)):
            results.append(LoadResult(serving.version, error))
        truncated = (
            LoadResult(result.version, result.error and result.error[:_MAX_ERROR_LENGTH])
            for result in results
        )
        split = self._model.canary
        return RouteReport(
            self.route.digest,
            tuple(truncated),
            split.get_report() if split else None,
            find_unknown_key_names(_get_limit_policy(self.route), self._get_route_keys()),
        )

    def _get_route_keys(self) -> ApiKeyStore:
        return self._keys if self.route.requires_api_key else ApiKeyStore()

    def _restart_trial(self, candidate: ModelVersion | None) -> None:
        if self._trial:
            self._trial.cancel()
            self._trial = None
        if candidate:
            trial = run_trial_load(self._shared.tracker, candidate)
            self._trial = self._shared.tasks.create_task(trial)

    def _apply_route(self) -> None:
        route, queue = self.route, self._model.request_queue
        self._model.set_route(route)
        self.metrics.set_canary_route(self.name, route.canary)
        if route.has_failed and not route.serving:
            message = f"the model of {self.name} cannot be loaded; see `llmservice status`"
            queue.close(lambda: UnavailableError(message, code=LOAD_FAILED_CODE))
        else:
            queue.reopen()
        model_ids = route.serving.model_ids if route.serving else ()
        config = replace(
            self._shared.config,
            router=replace(self._router_config, name=self.name, model_ids=model_ids, pool=None),
            keys=self._get_route_keys(),
            forward_keys=False,  # the pods have no keys, and get a cache scope instead
            public_port=route.public_port,
        )
        registry = ModelRegistry({self.name: self._model}, None, {}, has_tenants=False)
        self._usage_meter.model_ids = model_ids or [self.name]
        meter = self._usage_meter if self._router_config.stores_usage else None
        app = GatewayApp(
            config, registry, self.metrics, self.limits, self._shared.body_reader, meter
        )
        app.is_starting = False
        self._app = add_middleware(app, config)

    async def _handle_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self.route
        is_public = scope["server"][1] == route.public_port
        if is_public and not (route.requires_api_key or route.allows_anonymous):
            # The route and the Service's target port changed at different times. A connection
            # keeps its port, so the retry needs a new one.
            error = UnavailableError(f"the exposure of {self.name} is changing; try again")
            await send_error(send, error, [(b"connection", b"close")])
        else:
            await self._app(scope, receive, send)


def _get_limit_policy(route: PoolRoute) -> RateLimitPolicy:
    defaults = RateLimits(
        route.requests_per_minute, route.tokens_per_minute, route.concurrent_requests
    )
    return RateLimitPolicy(defaults, route.key_limits)
