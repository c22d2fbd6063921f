"""Lists and watches Kubernetes objects, keeping the last state during an API server outage."""

import asyncio
import random
from collections.abc import Callable, Collection

import msgspec
from msgspec import Raw, Struct

from llm_gateway.discovery.kube_client import (
    ApiServerError,
    ApiServerStatus,
    ErrorLogDeduplicator,
    InClusterClient,
)

_PAGE_SIZE = 200
_LIST_TIMEOUT_SECONDS = 30
# The server ends a watch after this time, so one that lasts longer has stalled.
_WATCH_TIMEOUT_SECONDS = 50
_WATCH_GRACE_SECONDS = 5
_RETRY_DELAY_SECONDS = 1


class WatchedMetadata(Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    labels: dict[str, str] = {}
    continue_token: str = msgspec.field(default="", name="continue")


class WatchedObject(Struct):
    metadata: WatchedMetadata


class _AnnotatedMetadata(WatchedMetadata):
    annotations: dict[str, str] = {}


class AnnotatedObject(WatchedObject):
    metadata: _AnnotatedMetadata


class _ListPage(WatchedObject):
    items: list[Raw]


class _WatchEvent(Struct):
    type: str
    object: Raw


class ListWatcher[T: WatchedObject]:
    def __init__(
        self,
        client: InClusterClient,
        path: str,
        labels: dict[str, str],
        object_type: type[T],
        on_change: Callable[[Collection[T]], None],
        *,
        object_name: str | None = None,
    ) -> None:
        self.initial_sync_event = asyncio.Event()
        self._client = client
        self._path = path
        self._selector = {"labelSelector": ",".join(map("=".join, labels.items()))}
        if object_name:  # RBAC can then restrict the watch to that object
            self._selector["fieldSelector"] = f"metadata.name={object_name}"
        self._decode = msgspec.json.Decoder(object_type).decode
        self._on_change = on_change
        self._objects: dict[tuple[str, str], T] = {}
        self._resource_version = ""

    async def run(self) -> None:
        """List and watch until cancelled. After any failure, relist to recover missed events."""
        error_log = ErrorLogDeduplicator(f"watch {self._path}")
        while True:
            try:
                await self._list_objects()
                while True:
                    await asyncio.gather(self._watch_events(), asyncio.sleep(_RETRY_DELAY_SECONDS))
                    error_log.log_recovery()
            except ApiServerError as error:
                error_log.log_error(error)
            # Jitter keeps all routers from relisting at once after an API server restart.
            await asyncio.sleep(_RETRY_DELAY_SECONDS * random.uniform(0.5, 1.5))

    async def _list_objects(self) -> None:
        query = self._selector | {"limit": str(_PAGE_SIZE)}
        objects: list[T] = []
        while True:
            async with self._client.request(
                self._path, query, timeout_seconds=_LIST_TIMEOUT_SECONDS
            ) as response:
                page = msgspec.json.decode(await response.read(), type=_ListPage)
                objects += map(self._decode, page.items)
            if not page.metadata.continue_token:
                break
            query["continue"] = page.metadata.continue_token
        self._objects = {_get_object_key(item): item for item in objects}
        self._resource_version = page.metadata.resource_version
        self._on_change(self._objects.values())
        self.initial_sync_event.set()

    async def _watch_events(self) -> None:
        query = self._selector | {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": self._resource_version,
            "timeoutSeconds": str(_WATCH_TIMEOUT_SECONDS),
        }
        timeout_seconds = _WATCH_TIMEOUT_SECONDS + _WATCH_GRACE_SECONDS
        async with self._client.request(
            self._path, query, timeout_seconds=timeout_seconds
        ) as response:
            async for line in response.content:
                self._handle_event(msgspec.json.decode(line, type=_WatchEvent))

    def _handle_event(self, event: _WatchEvent) -> None:
        if event.type == "ERROR":
            raise ApiServerError(msgspec.json.decode(event.object, type=ApiServerStatus).message)
        metadata = msgspec.json.decode(event.object, type=WatchedObject).metadata
        self._resource_version = metadata.resource_version
        if event.type == "BOOKMARK":
            return
        changed_object = self._decode(event.object)
        if event.type == "DELETED":
            self._objects.pop(_get_object_key(changed_object), None)
        else:
            self._objects[_get_object_key(changed_object)] = changed_object
        self._on_change(self._objects.values())


def _get_object_key(watched_object: WatchedObject) -> tuple[str, str]:
    return watched_object.metadata.namespace, watched_object.metadata.name
