"""Watches a kind whose CRD may be installed or deleted while the operator runs.

kopf could follow CRDs only by watching all of them, which needs a cluster role. Instead, the API is
probed when a replica becomes leader and when a service needs the kind. A cluster where none does
gets no further request.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Sequence
from http import HTTPStatus

from llm_operator.controller.cache import ObjectCache
from llm_operator.controller.listing import relist_objects
from llm_operator.errors import ApiError, ClusterError
from llm_operator.kube.client import KubeClient
from llm_operator.kube.kinds import Kind
from llm_operator.manifests.metadata import SERVICE_LABEL

logger = logging.getLogger(__name__)

_MIN_PROBE_INTERVAL_SECONDS = 5
_RETRY_DELAY_SECONDS = 2


class OptionalKindWatch:
    def __init__(
        self, client: KubeClient, cache: ObjectCache, kind: Kind, namespaces: Sequence[str]
    ) -> None:
        """Watch `kind` in `namespaces`, or in all namespaces if it is empty."""
        self._client = client
        self._cache = cache
        self._kind = kind
        self._namespaces = namespaces or [""]
        self._installed = asyncio.Event()
        self._probe_lock = asyncio.Lock()
        self._next_probe_time = 0.0

    async def check_installed(self) -> bool:
        """Return whether the CRD exists. Services that wait for it share one probe."""
        async with self._probe_lock:
            if not self._installed.is_set() and time.monotonic() >= self._next_probe_time:
                await self.probe()
                self._next_probe_time = time.monotonic() + _MIN_PROBE_INTERVAL_SECONDS
        return self._installed.is_set()

    async def probe(self) -> None:
        """If the CRD exists, list its objects into the cache and start the watches.

        A missing RBAC rule counts as a missing CRD, so that it blocks no other reconcile.
        """
        try:
            for namespace in self._namespaces:
                if await self._relist(namespace) is None:
                    return
        except ApiError as error:
            if error.status != HTTPStatus.FORBIDDEN:
                raise
            logger.warning("cannot list %s: %s", self._kind.plural, error)
        else:
            self._installed.set()

    async def run(self) -> None:
        """Watch whenever the CRD exists, until cancelled."""
        await asyncio.gather(*map(self._run_watch_loop, self._namespaces))

    async def _run_watch_loop(self, namespace: str) -> None:
        """Each watch ends after a few minutes, so its relist is also the periodic resync."""
        while await self._installed.wait():
            try:
                if resource_version := await self._relist(namespace):
                    await self._watch(namespace, resource_version)
            except ClusterError as error:
                logger.warning("cannot watch %s: %s", self._kind.plural, error)
            await asyncio.sleep(_RETRY_DELAY_SECONDS)

    async def _watch(self, namespace: str, resource_version: str) -> None:
        async for event_type, live in self._client.watch_objects(
            self._kind, namespace, resourceVersion=resource_version, labelSelector=SERVICE_LABEL
        ):
            if event_type == "DELETED":
                self._cache.remove(self._kind, live)
            else:
                self._cache.put(self._kind, live)

    async def _relist(self, namespace: str) -> str | None:
        """Return the list's resourceVersion, or None if the CRD is missing."""
        try:
            return await relist_objects(self._client, self._cache, self._kind, namespace)
        except ApiError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise
        self._installed.clear()
        self._cache.remove_unlisted(self._kind, "", (), resource_version=sys.maxsize)
        return None
