"""The operator process: watches, leader election, reconcile workers, probes and metrics."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from http import HTTPStatus

import kopf
import uvloop
from aiohttp import web
from prometheus_client.aiohttp import make_aiohttp_handler

from llm_core.errors import SettingError
from llm_operator.api.status import get_desired_replicas
from llm_operator.config import OperatorConfig
from llm_operator.controller import metrics
from llm_operator.controller.cache import ObjectCache
from llm_operator.controller.leader_election import LeaderElector
from llm_operator.controller.queue import WorkQueue
from llm_operator.controller.reconciler import Reconciler
from llm_operator.controller.watches import WatchManager
from llm_operator.errors import ApiError, ClusterError
from llm_operator.kube.client import KubeClient, connect
from llm_operator.kube.kinds import LEASE, LLM_POOL, LLM_SERVICE, Kind, ObjectKey


@asynccontextmanager
async def serve_probes(port: int, is_ready: Callable[[], bool]) -> AsyncIterator[None]:
    """Serve /healthz, /readyz and /metrics on `port`.

    Liveness does not depend on the API server, since a restart cannot fix an outage there.
    """

    async def handle_liveness(_: web.Request) -> web.Response:
        return web.Response()

    async def handle_readiness(_: web.Request) -> web.Response:
        return web.Response(status=HTTPStatus.OK if is_ready() else HTTPStatus.SERVICE_UNAVAILABLE)

    app = web.Application()
    app.router.add_get("/healthz", handle_liveness)
    app.router.add_get("/readyz", handle_readiness)
    app.router.add_get("/metrics", make_aiohttp_handler())
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, port=port).start()
        except OSError as error:
            raise SettingError(f"--health-port={port} cannot be used: {error.strerror}") from error
        yield
    finally:
        await runner.cleanup()


logger = logging.getLogger(__name__)

_GC_ALLOCATION_THRESHOLD = 20_000
_CONFLICT_REQUEUE_SECONDS = 1  # the conflicting write's event usually requeues sooner


def run_operator(
    config: OperatorConfig, *, health_port: int | None = None, lease_key: ObjectKey | None = None
) -> None:
    """Run until terminated. With `lease_key`, reconcile only while holding that Lease."""
    kopf.configure(quiet=True, log_format=kopf.LogFormat.JSON)
    logging.getLogger("llm_operator").setLevel(logging.INFO)
    # A reconcile allocates thousands of short-lived objects, so frequent collections waste CPU.
    gc.freeze()
    gc.set_threshold(_GC_ALLOCATION_THRESHOLD)
    uvloop.run(_run_controller(config, health_port, lease_key))


async def _run_controller(
    config: OperatorConfig, health_port: int | None, lease_key: ObjectKey | None
) -> None:
    async with contextlib.AsyncExitStack() as stack:
        api = await stack.enter_async_context(connect())
        for kind in (LLM_SERVICE, LLM_POOL):
            await _require_crd(api, config, kind)
        controller, watches_ready = _Controller(api, config), asyncio.Event()
        if health_port:
            await stack.enter_async_context(serve_probes(health_port, watches_ready.is_set))
        logger.info("watching %s", ", ".join(config.namespaces) or "all namespaces")
        async with asyncio.TaskGroup() as task_group:
            controller_task = task_group.create_task(
                LeaderElector(api, lease_key).run(controller.run_as_leader)
                if lease_key
                else controller.run_as_leader()
            )
            await controller.watches.run(watches_ready, on_exit=controller_task.cancel)


class _Controller:
    def __init__(self, api: KubeClient, config: OperatorConfig) -> None:
        self._queue: WorkQueue[ObjectKey] | None = None
        self._cache = ObjectCache(self._enqueue)
        self.watches = WatchManager(api, self._cache, config.namespaces)
        self._reconciler = Reconciler(
            api, self._cache, config, self._enqueue, self.watches.http_routes
        )
        metrics.QUEUE_DEPTH.set_function(lambda: self._queue.depth if self._queue else 0)

    async def run_as_leader(self) -> None:
        """Reconcile every service until cancelled."""
        logger.info("leading")
        await self.watches.resync()  # the cache must include the previous leader's writes
        self._queue = WorkQueue(self._reconcile)
        for key in self._cache.list_service_keys():
            self._queue.add(key)
        try:
            with metrics.LEADER.track_inprogress():
                await self._queue.run()
        finally:
            self._queue = None
            metrics.SERVICE_COLLECTOR.statuses.clear()

    def _enqueue(self, key: ObjectKey, changed_kind: Kind) -> None:
        if self._queue:
            self._queue.add(key, is_urgent=changed_kind is LEASE and self._is_scaled_to_zero(key))

    def _is_scaled_to_zero(self, key: ObjectKey) -> bool:
        """Return whether the service is at zero, where a Lease update means a queued request."""
        resource = self._cache.get_owner(key)
        return resource is not None and not get_desired_replicas(resource)

    async def _reconcile(self, key: ObjectKey) -> float | None:
        result = "error"
        try:
            with metrics.RECONCILE_SECONDS.time():
                delay = await self._reconciler.reconcile(key)
        except ApiError as error:
            if not error.is_conflict:
                raise
            result, delay = "conflict", _CONFLICT_REQUEUE_SECONDS
        else:
            result = "ok"
        finally:
            metrics.RECONCILES.labels(result).inc()
        return delay


async def _require_crd(api: KubeClient, config: OperatorConfig, kind: Kind) -> None:
    """Raise ClusterError if the CRD of `kind` is missing. kopf would wait for it silently."""
    try:
        await anext(api.list_pages(kind, next(iter(config.namespaces), ""), limit="1"))
    except ApiError as error:
        if error.status != HTTPStatus.NOT_FOUND:
            raise
        raise ClusterError(
            f"the cluster has no {kind.name} resource; install the chart, "
            "or `kubectl apply -f crds/`"
        ) from error
