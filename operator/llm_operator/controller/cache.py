"""An in-memory cache of every service and its objects, so that a reconcile needs no reads."""

from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple, cast

import msgspec

from llm_operator.diagnosis.workload import get_replica_failure
from llm_operator.kube.drift import has_foreign_fields
from llm_operator.kube.kinds import (
    CUSTOM_KINDS,
    DEPLOYMENT,
    LLM_POOL,
    LLM_SERVICE,
    PERSISTENT_VOLUME,
    POD,
    POD_DISRUPTION_BUDGET,
    Kind,
    KubeObject,
    ObjectKey,
    get_key,
)
from llm_operator.kube.objects import AnyResource, PersistentVolume, Resource, WorkloadController
from llm_operator.manifests.metadata import SERVICE_LABEL, get_pool_workload_name

_DEPLOYMENT_REVISION_ANNOTATION = "deployment.kubernetes.io/revision"


class _CacheEntry(NamedTuple):
    resource_version: int
    service_key: ObjectKey | None
    content: bytes
    """JSON, which takes a seventh of the memory of dicts. Empty for a deleted object."""
    pool_key: ObjectKey | None = None
    """For a pooled LLMService, its pool's service key."""


class ObjectCache:
    """Merges watch events, lists and write responses. The highest resourceVersion wins.

    `on_change` is called with the service's key and the kind of the object that changed. A
    pool's service key has the name of its internal service.
    """

    def __init__(self, on_change: Callable[[ObjectKey, Kind], None]) -> None:
        self._on_change = on_change
        self._entries: dict[Kind, dict[ObjectKey, _CacheEntry]] = defaultdict(dict)
        self._keys_by_service: dict[ObjectKey, set[tuple[Kind, ObjectKey]]] = {}
        self._services_by_pool: dict[ObjectKey, set[ObjectKey]] = {}

    def list_service_keys(self) -> list[ObjectKey]:
        """Return all service keys, including deleted services whose objects still exist."""
        return list(self._keys_by_service)

    def list_pooled_services(self, pool_key: ObjectKey) -> list[ObjectKey]:
        return sorted(self._services_by_pool.get(pool_key, ()))

    def get_service_objects(self, service_key: ObjectKey) -> dict[Kind, list[Resource]]:
        objects_by_kind: dict[Kind, list[Resource]] = {}
        for kind, key in sorted(
            self._keys_by_service.get(service_key, ()), key=lambda member: member[1]
        ):
            objects_by_kind.setdefault(kind, []).append(
                msgspec.json.decode(self._entries[kind][key].content)
            )
        return objects_by_kind

    def get_owner(self, service_key: ObjectKey) -> KubeObject | None:
        """Return the LLMPool or the LLMService that `service_key` identifies."""
        members = self._keys_by_service.get(service_key, ())
        pool_keys = (key for kind, key in members if kind is LLM_POOL)
        pool_key = next(pool_keys, None)
        return self.get(LLM_POOL, pool_key) if pool_key else self.get(LLM_SERVICE, service_key)

    def get(self, kind: Kind, key: ObjectKey) -> KubeObject | None:
        entry = self._entries[kind].get(key)
        return msgspec.json.decode(entry.content) if entry and entry.content else None

    def put(self, kind: Kind, live: AnyResource) -> None:
        key, resource_version = get_key(live), _get_resource_version(live)
        cached = self._entries[kind].get(key)
        if cached is None or cached.resource_version < resource_version:
            content = msgspec.json.encode(_strip_unused_fields(kind, live))
            service_key, pool_key = _get_service_key(kind, live), _get_pool_key(kind, live)
            self._store_entry(
                kind, key, _CacheEntry(resource_version, service_key, content, pool_key)
            )

    def remove(self, kind: Kind, live: KubeObject) -> None:
        """Store a tombstone, so that a late response cannot restore the object."""
        key, resource_version = get_key(live), _get_resource_version(live)
        cached = self._entries[kind].get(key)
        if cached is None or cached.resource_version <= resource_version:
            self._store_entry(kind, key, _CacheEntry(resource_version, None, b""))

    def remove_unlisted(
        self, kind: Kind, namespace: str, listed_keys: Collection[ObjectKey], resource_version: int
    ) -> None:
        """Remove the objects that are absent from a complete list at `resource_version`."""
        for key, entry in list(self._entries[kind].items()):
            if (
                namespace in ("", key.namespace)
                and key not in listed_keys
                and entry.resource_version <= resource_version
            ):
                self._store_entry(kind, key, _CacheEntry(resource_version, None, b""))
                del self._entries[kind][key]

    def _store_entry(self, kind: Kind, key: ObjectKey, entry: _CacheEntry) -> None:
        previous = self._entries[kind].get(key)
        self._entries[kind][key] = entry
        if previous and previous.content == entry.content:
            return
        self._update_pool_index(key, previous.pool_key if previous else None, entry.pool_key)
        if previous and previous.service_key and previous.service_key != entry.service_key:
            members = self._keys_by_service[previous.service_key]
            members.remove((kind, key))
            if not members:
                del self._keys_by_service[previous.service_key]
            self._on_change(previous.service_key, kind)
        if entry.service_key:
            self._keys_by_service.setdefault(entry.service_key, set()).add((kind, key))
            self._on_change(entry.service_key, kind)

    def _update_pool_index(
        self, key: ObjectKey, old_pool_key: ObjectKey | None, new_pool_key: ObjectKey | None
    ) -> None:
        if old_pool_key == new_pool_key:
            return
        if old_pool_key:
            self._services_by_pool[old_pool_key].remove(key)
            if not self._services_by_pool[old_pool_key]:
                del self._services_by_pool[old_pool_key]
            self._on_change(old_pool_key, LLM_SERVICE)
        if new_pool_key:
            self._services_by_pool.setdefault(new_pool_key, set()).add(key)
            self._on_change(new_pool_key, LLM_SERVICE)


def to_pool_key(namespace: str, pool_name: str) -> ObjectKey:
    """Return the service key under which a pool is cached and reconciled."""
    return ObjectKey(namespace, get_pool_workload_name(pool_name))


def _get_pool_key(kind: Kind, live: AnyResource) -> ObjectKey | None:
    pool_name = kind is LLM_SERVICE and cast("KubeObject", live).get("spec", {}).get("pool")
    return to_pool_key(get_key(live).namespace, pool_name) if pool_name else None


def _get_resource_version(live: AnyResource) -> int:
    return int(live["metadata"]["resourceVersion"])


def _get_service_key(kind: Kind, live: AnyResource) -> ObjectKey | None:
    key, metadata = get_key(live), live["metadata"]
    if kind is LLM_SERVICE:
        return key
    if kind is LLM_POOL:
        return to_pool_key(*key)
    # The owner reference takes precedence, because the label may have been edited.
    owners = metadata.get("ownerReferences", [])
    names = (
        get_pool_workload_name(owner["name"]) if owner["kind"] == LLM_POOL.name else owner["name"]
        for owner in owners
        if owner["kind"] in (LLM_SERVICE.name, LLM_POOL.name)
    )
    name = next(names, metadata.get("labels", {}).get(SERVICE_LABEL))
    namespace = (
        cast("PersistentVolume", live)["spec"].get("claimRef", {}).get("namespace")
        if kind is PERSISTENT_VOLUME
        else key.namespace
    )
    return ObjectKey(namespace, name) if namespace and name else None


def _strip_unused_fields(kind: Kind, live: AnyResource) -> KubeObject:
    """Remove the fields that no reconcile reads, so that changes to them trigger none."""
    metadata: KubeObject = dict(live["metadata"])
    if kind in (*CUSTOM_KINDS, POD) or not has_foreign_fields(live):
        metadata.pop("managedFields", None)
        del metadata["resourceVersion"]
    if _DEPLOYMENT_REVISION_ANNOTATION in metadata.get("annotations", {}):
        metadata["annotations"] = dict(metadata["annotations"])
        del metadata["annotations"][_DEPLOYMENT_REVISION_ANNOTATION]
    # List items have no kind or apiVersion.
    trimmed = {**live, **kind.type_meta, "metadata": metadata}
    # Replica counts are computed from the pods.
    if kind is POD_DISRUPTION_BUDGET or (
        kind is DEPLOYMENT and not get_replica_failure(cast("WorkloadController", live))
    ):
        trimmed.pop("status", None)
    return trimmed
