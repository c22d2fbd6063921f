"""Creates the configured pools, and starts the background tasks that keep them up to date."""

import asyncio
import contextlib
import logging
from collections.abc import Mapping
from functools import partial

import aiohttp

from llm_core.contracts.router_contract import ROUTER_TOKEN_HEADER
from llm_core.errors import UnavailableError
from llm_core.http.asgi import RequestBodyReader
from llm_core.openai import protocol
from llm_core.telemetry.middleware import TelemetryMiddleware
from llm_gateway.access.key_names import find_unknown_key_names, log_unknown_key_names
from llm_gateway.access.shared_limits import SharedLimits
from llm_gateway.access.usage_meter import UsageMeter
from llm_gateway.discovery.canary import CanaryDiscovery
from llm_gateway.discovery.demand import DemandReporter
from llm_gateway.discovery.endpoints import create_replica_watcher
from llm_gateway.discovery.kube_client import InClusterClient
from llm_gateway.discovery.peers import create_peer_watcher
from llm_gateway.discovery.pool_routes import create_route_watcher
from llm_gateway.discovery.reports import (
    report_canary_state,
    report_pool_state,
    report_unknown_key_names,
)
from llm_gateway.discovery.shared_services import create_shared_service_watcher
from llm_gateway.discovery.usage_writer import UsageWriter
from llm_gateway.hosted import HostedModelCatalog
from llm_gateway.proxy.metrics import GatewayMetrics
from llm_gateway.server.config import (
    GatewayConfig,
    PeeringConfig,
    RouterConfig,
    SharedGatewayConfig,
)
from llm_gateway.server.pool_router import PoolRouter
from llm_gateway.server.pooled_service import SharedResources
from llm_gateway.upstream.model_registry import ModelRegistry
from llm_gateway.upstream.model_states import ModelStateTracker
from llm_gateway.upstream.pool import ReplicaPool, TenantEndpoint, TenantPool

log = logging.getLogger(__name__)

_INITIAL_PROBE_TIMEOUT_SECONDS = 1


class GatewayComponents:
    def __init__(
        self,
        config: GatewayConfig,
        session: aiohttp.ClientSession,
        tasks: asyncio.TaskGroup,
        exit_stack: contextlib.AsyncExitStack,
    ) -> None:
        self.metrics = GatewayMetrics()
        pod_name = config.peering.pod_name if config.peering else ""
        self.limits = SharedLimits(config.rate_limits, pod_name, session, tasks)
        self._config = config
        self._session = session
        self._tasks = tasks
        self._exit_stack = exit_stack
        self._pools: list[ReplicaPool] = []
        self._initial_sync_events: list[asyncio.Event] = []
        self._demand_reporter: DemandReporter | None = None
        self._pool_router: PoolRouter | None = None
        self._router_client = config.router and InClusterClient(config.router.service_account)
        self.usage_meter: UsageMeter | None = None
        self._usage_writer: UsageWriter | None = None
        if (router := config.router) and router.stores_usage and not router.pool:
            self.usage_meter = UsageMeter(router.model_ids or [router.name])
        names = [config.router.name] if config.router else config.backends
        self.registry = ModelRegistry(
            {name: self._add_pool(name) for name in names},
            config.catalog,
            config.aliases,
            has_tenants=bool(config.shared_gateway),
        )

    def create_pool_router(self, telemetry: TelemetryMiddleware) -> PoolRouter | None:
        """Return the component that `start` connects to a model pool's services, if any."""
        config = self._config
        if config.router and config.router.pool:
            assert self._router_client
            tracker = ModelStateTracker(self.registry.pools[config.router.name])
            body_reader = RequestBodyReader(UnavailableError)
            self._pool_router = PoolRouter(
                SharedResources(
                    config,
                    tracker,
                    self._session,
                    self._tasks,
                    body_reader,
                    telemetry,
                    self._router_client,
                )
            )
            self.metrics.list_included = self._pool_router.list_metrics
        return self._pool_router

    async def start(self) -> None:
        config, pools = self._config, self.registry.pools
        self._tasks.create_task(config.keys.watch_directory())
        if config.rate_limits.overrides:
            self._tasks.create_task(log_unknown_key_names(config.rate_limits, config.keys))
        if catalog := config.catalog:
            await self._exit_stack.enter_async_context(catalog)
            self._tasks.create_task(catalog.watch_file(self.registry.reserve_hosted_names))
        for name, urls in config.backends.items():
            pools[name].set_replicas(urls)
        for name, fallback_name in config.fallbacks.items():
            if fallback_name in pools:
                pools[name].set_fallback(pools[fallback_name], forwards_key=config.forward_keys)
            elif catalog:
                _set_hosted_fallback(pools[name], catalog, fallback_name)
        if config.router:
            await self._start_router(config.router, pools[config.router.name])
        if config.shared_gateway:
            await self._start_shared_gateway(config.shared_gateway)
        if config.peering:
            await self._start_peering(config.peering)

    async def wait_for_initial_sync(self) -> None:
        """Wait for each watch's initial list, then probe every replica for up to 1 s.

        Otherwise early requests would all go to the first replica or fallback that becomes ready.
        """
        for sync_event in self._initial_sync_events:
            await sync_event.wait()
        replicas = [replica for pool in self._pools for replica in pool.replicas.values()]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_INITIAL_PROBE_TIMEOUT_SECONDS):
                await asyncio.gather(*(replica.probe() for replica in replicas))

    async def report_final_demand(self) -> None:
        """Send the final usage to peers and the final demand to the Lease, before exiting."""
        await self.limits.sync()
        if self._demand_reporter:
            await self._demand_reporter.report_final_demand()

    async def flush_final_usage(self) -> None:
        if self._usage_writer:
            await self._usage_writer.flush_final_usage()

    def _create_pool[T: ReplicaPool](self, pool_type: type[T], name: str) -> T:
        config = self._config
        return pool_type(
            name, config.queue_limits, config.stall_timeout, self._session, self._tasks
        )

    def _add_pool(self, name: str) -> ReplicaPool:
        pool = self._create_pool(ReplicaPool, name)
        self._pools.append(pool)
        self.metrics.register_pool(pool)
        return pool

    async def _start_router(self, router: RouterConfig, pool: ReplicaPool) -> None:
        assert self._router_client
        client = await self._exit_stack.enter_async_context(self._router_client)
        pool.adapter_names = frozenset(router.model_ids[1:])
        if meter := self.usage_meter:
            self._usage_writer = UsageWriter(client, router.name, router.service_uid, meter)
            self._tasks.create_task(self._usage_writer.run())
        if router.token:
            pool.credentials = {ROUTER_TOKEN_HEADER: router.token}
        watcher = create_replica_watcher(
            client, router.pods_service, pool.set_replicas, partial(setattr, pool, "has_failed_pod")
        )
        self._tasks.create_task(watcher.run())
        self._initial_sync_events.append(watcher.initial_sync_event)
        if router.lease_name:
            pool.scales_from_zero = not (router.pool and router.pool.has_fixed_size)
            self._demand_reporter = DemandReporter(client, router.lease_name, router.pod_name, pool)
            self._tasks.create_task(self._demand_reporter.run())
        if self._pool_router:
            self._start_pool_router(self._pool_router, router, client)
        if router.canary:
            self._start_canary_discovery(router, pool, client)
        if lease_name := router.key_limits_lease_name:
            config = self._config
            find_names = partial(find_unknown_key_names, config.rate_limits, config.keys)
            self._tasks.create_task(
                report_unknown_key_names(client, lease_name, router.pod_name, find_names)
            )
        if not (fallback := router.fallback):
            return
        if isinstance(fallback.target, HostedModelCatalog):
            await self._exit_stack.enter_async_context(fallback.target)
            _set_hosted_fallback(pool, fallback.target, fallback.name)
        else:
            fallback_pool = self._create_pool(ReplicaPool, fallback.name)
            fallback_pool.upstream_model = None
            fallback_pool.probe_headers = {protocol.FALLBACK_HEADER.decode(): "probe"}
            fallback_pool.set_replicas([fallback.target])
            self._pools.append(fallback_pool)
            pool.set_fallback(fallback_pool, forwards_key=self._config.forward_keys)

    def _start_pool_router(
        self, pool_router: PoolRouter, router: RouterConfig, client: InClusterClient
    ) -> None:
        assert router.pool
        assert router.lease_name
        watcher = create_route_watcher(client, router.pool.name, pool_router.set_routes)
        self._initial_sync_events.append(watcher.initial_sync_event)
        self._tasks.create_task(watcher.run())
        self._tasks.create_task(pool_router.run())
        self._tasks.create_task(
            report_pool_state(client, router.lease_name, router.pod_name, pool_router.build_report)
        )

    def _start_canary_discovery(
        self, router: RouterConfig, pool: ReplicaPool, client: InClusterClient
    ) -> None:
        assert router.canary
        on_route_change = partial(self.metrics.set_canary_route, pool.name)
        discovery = CanaryDiscovery(client, router.canary.service_name, pool, on_route_change)
        for watcher in discovery.watchers:
            self._initial_sync_events.append(watcher.initial_sync_event)
            self._tasks.create_task(watcher.run())
        self._tasks.create_task(
            report_canary_state(client, router.canary.lease_name, router.pod_name, pool)
        )

    async def _start_shared_gateway(self, shared_gateway: SharedGatewayConfig) -> None:
        client = await self._exit_stack.enter_async_context(
            InClusterClient(shared_gateway.service_account)
        )
        for namespace in shared_gateway.namespaces or [""]:
            watcher = create_shared_service_watcher(
                client, namespace, partial(self._sync_tenants, namespace)
            )
            self._tasks.create_task(watcher.run())
            self._initial_sync_events.append(watcher.initial_sync_event)

    async def _start_peering(self, peering: PeeringConfig) -> None:
        client = await self._exit_stack.enter_async_context(
            InClusterClient(peering.service_account)
        )
        set_endpoints = (self._pool_router or self.limits).set_endpoints
        watcher = create_peer_watcher(client, peering.service_name, peering.port, set_endpoints)
        self._tasks.create_task(watcher.run())
        self._tasks.create_task(self.limits.run_sync_loop())
        self._initial_sync_events.append(watcher.initial_sync_event)

    def _sync_tenants(self, namespace: str, discovered: Mapping[str, TenantEndpoint]) -> None:
        is_reserved = self.registry.is_reserved_name
        endpoints = {
            name: endpoint for name, endpoint in discovered.items() if not is_reserved(name)
        }
        tenants, prefix = self.registry.tenants, namespace and f"{namespace}/"
        for name in [name for name in tenants if name.startswith(prefix) and name not in endpoints]:
            log.info("%s is no longer shared", name)
            tenants.pop(name).close()
            self.metrics.remove_service_series(name)
        for name, endpoint in endpoints.items():
            if name not in tenants:
                log.info("%s is shared", name)
                tenants[name] = self._create_pool(TenantPool, name)
                self.metrics.register_pool(tenants[name])
            tenants[name].update_endpoint(endpoint)


def _set_hosted_fallback(pool: ReplicaPool, catalog: HostedModelCatalog, name: str) -> None:
    pool.get_hosted_fallback = lambda: catalog.models.get(name)  # a reload replaces the models
