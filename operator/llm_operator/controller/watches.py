"""Keeps the cache in sync through kopf's watches, with periodic relists for missed events.

Only event handlers are used, because kopf's other handlers write annotations and finalizers.
"""

import asyncio
import contextlib
import itertools
import logging
import ssl
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import kopf

from llm_core.http.tls import disable_strict_verification
from llm_operator.controller.cache import ObjectCache
from llm_operator.controller.listing import relist_objects
from llm_operator.controller.optional_watch import OptionalKindWatch
from llm_operator.errors import ClusterError
from llm_operator.kube.client import PAGE_SIZE, KubeClient
from llm_operator.kube.kinds import CHILD_KINDS, CUSTOM_KINDS, HTTP_ROUTE, POD, Kind, KubeObject
from llm_operator.manifests.metadata import SERVICE_LABEL

logger = logging.getLogger(__name__)

_RESYNC_PERIOD_SECONDS = 300
_RETRY_DELAY_SECONDS = 2
_WATCH_IDLE_TIMEOUT_SECONDS = 70  # a healthy watch receives a bookmark every minute


class WatchManager:
    def __init__(self, client: KubeClient, cache: ObjectCache, namespaces: Sequence[str]) -> None:
        """Watch `namespaces`, or all namespaces if it is empty."""
        self._client = client
        self._cache = cache
        self._namespaces = namespaces
        self.http_routes = OptionalKindWatch(client, cache, HTTP_ROUTE, namespaces)
        kinds = (kind for kind in (*CHILD_KINDS, POD, *CUSTOM_KINDS) if kind is not HTTP_ROUTE)
        self._kinds = [kind for kind in kinds if kind.namespaced or not namespaces]
        self._resync_requested = asyncio.Event()
        self._list_lock = asyncio.Lock()

    async def run(self, ready_flag: asyncio.Event, on_exit: Callable[[], object]) -> None:
        """Watch until SIGTERM or SIGINT.

        kopf then waits for all other tasks, so `on_exit` must stop them.
        """

        async def cleanup(**_: Any) -> None:
            resync_task.cancel()
            http_route_task.cancel()
            on_exit()

        registry = kopf.OperatorRegistry()
        kopf.on.cleanup(registry=registry)(cleanup)
        kopf.on.login(registry=registry)(_load_credentials)
        settings = _build_kopf_settings()
        for kind in self._kinds:
            resource = (kind.group, kind.version, kind.plural)
            kopf.on.event(*resource, id=kind.plural, registry=registry)(
                partial(self._handle_event, kind)
            )
            if kind not in CUSTOM_KINDS:
                settings.watching.label_selectors[resource] = SERVICE_LABEL

        async with asyncio.TaskGroup() as task_group:
            resync_task = task_group.create_task(self._run_resync_loop())
            http_route_task = task_group.create_task(self.http_routes.run())
            await kopf.operator(
                registry=registry,
                settings=settings,
                clusterwide=not self._namespaces,
                namespaces=self._namespaces,
                standalone=True,
                ready_flag=ready_flag,
            )

    async def resync(self, *, include_optional_kinds: bool = True) -> None:
        """Relist every kind, retrying until it succeeds."""
        while True:
            self._resync_requested.clear()
            try:
                async with self._list_lock:
                    for kind, namespace in itertools.product(self._kinds, self._namespaces or [""]):
                        await relist_objects(self._client, self._cache, kind, namespace)
                    if include_optional_kinds:
                        await self.http_routes.probe()
            except ClusterError as error:
                logger.warning("cannot list the services' objects: %s", error)
                await asyncio.sleep(_RETRY_DELAY_SECONDS)
            else:
                return

    async def _run_resync_loop(self) -> None:
        """Resync periodically and after a watch restarts, since it may have missed deletions."""
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._resync_requested.wait(), _RESYNC_PERIOD_SECONDS)
            # Watches that failed together share one resync.
            await asyncio.sleep(_RETRY_DELAY_SECONDS)
            await self.resync(include_optional_kinds=False)

    async def _handle_event(self, kind: Kind, *, event: KubeObject, **_: Any) -> None:
        if event["type"] == "DELETED":
            self._cache.remove(kind, event["object"])
        else:
            self._cache.put(kind, event["object"])
        if event["type"] is None:  # from the initial list of a watch
            self._resync_requested.set()


class _NullDiffBaseStorage(kopf.DiffBaseStorage):
    """Avoids the two copies of each object that kopf makes for a diff that is not used."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None

    def store(self, **_: Any) -> None:
        return None


class _ConnectionInfo(kopf.ConnectionInfo):
    def as_ssl_context(self) -> ssl.SSLContext:
        return disable_strict_verification(super().as_ssl_context())


def _load_credentials(**kwargs: Any) -> kopf.ConnectionInfo | None:
    """Load the pod's service account, or else the current kubeconfig, for kopf's login."""
    credentials = kopf.login_via_client(**kwargs)
    return _ConnectionInfo(**vars(credentials)) if credentials else None


def _build_kopf_settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    # These features would need more RBAC permissions.
    settings.posting.enabled = False
    settings.scanning.disabled = True

    settings.persistence.diffbase_storage = _NullDiffBaseStorage()
    # Each object has a worker task, which keeps its last event in memory until it exits.
    settings.queueing.idle_timeout = 0.05
    settings.watching.inactivity_timeout = _WATCH_IDLE_TIMEOUT_SECONDS
    settings.watching.chunk_size = PAGE_SIZE
    settings.networking.error_backoffs = itertools.repeat(_RETRY_DELAY_SECONDS)
    return settings
