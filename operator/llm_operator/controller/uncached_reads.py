"""Fetches the cluster state that no watch covers, only when a reconcile needs it."""

import asyncio
import time
from collections.abc import AsyncIterator
from datetime import datetime, timedelta
from typing import cast

from llm_operator.api.llmservice import LLMService
from llm_operator.config import OperatorConfig
from llm_operator.controller.download_progress import DownloadProgressReader
from llm_operator.diagnosis.containers import is_being_created
from llm_operator.diagnosis.scheduling import get_scheduling_error
from llm_operator.kube.accessors import (
    get_creation_time,
    get_name,
    get_node_name,
    is_multi_node_claim,
    is_ready,
    is_terminated,
    is_terminating,
    uses_claim,
)
from llm_operator.kube.client import KubeClient
from llm_operator.kube.kinds import (
    CSI_DRIVER,
    EVENT,
    NAMESPACE,
    NODE,
    PERSISTENT_VOLUME_CLAIM,
    POD,
    ObjectKey,
)
from llm_operator.kube.objects import Event, Metadata, Node, PersistentVolumeClaim, Pod, Resource
from llm_operator.manifests.gpus import SERVERLESS_LABEL, SERVERLESS_LABEL_VALUE
from llm_operator.manifests.metadata import MODEL_COMPONENT, ROUTER_COMPONENT, get_manifest_hash
from llm_operator.manifests.node_cache import uses_node_cache
from llm_operator.manifests.spec_hash import get_desired_version, get_spec_hash
from llm_operator.manifests.volumes import CFS_DRIVER, build_model_volume, get_storage_hosts
from llm_operator.state.groups import build_pod_groups
from llm_operator.state.node_resources import get_allocatable_gpus, get_requested_gpus
from llm_operator.state.observed import ClusterContext, ObservedState
from llm_operator.state.stored_status import has_failed_permanently, is_check_pending

_NODE_CACHE_TTL_SECONDS = 2
_STUCK_THRESHOLD = timedelta(seconds=3)  # the minimum age of a stuck object
_MAX_EVENT_LOOKUPS = 3  # further objects usually have the same cause


class UncachedReader:
    def __init__(self, client: KubeClient, config: OperatorConfig) -> None:
        self._client = client
        self._config = config
        self._nodes: list[Node] = []
        self._nodes_expiry_time = 0.0
        self._node_list_lock = asyncio.Lock()
        self._download_reader = DownloadProgressReader()

    async def fetch_cluster_context(
        self, service: LLMService, observed: ObservedState, now: datetime
    ) -> ClusterContext:
        spec, namespace = service.spec, service.metadata.namespace
        pods = observed.get_pods(MODEL_COMPONENT)
        is_preflight_pending = spec.preflight and not (
            _has_revision_for_spec(service) or has_failed_permanently(service)
        )
        has_unschedulable_pod = any(map(get_scheduling_error, pods))
        is_cluster_scoped = not self._config.namespaces
        needs_volume = is_cluster_scoped and bool(get_storage_hosts(spec.model))
        may_add_node_cache = is_cluster_scoped and self._may_add_node_cache(service, observed)
        needs_node_cache = may_add_node_cache or (
            is_cluster_scoped
            and any(uses_node_cache(revision["data"]) for revision in observed.controller_revisions)
        )

        needs_nodes = (
            is_cluster_scoped and spec.gpu and (is_preflight_pending or has_unschedulable_pod)
        )
        nodes = await self._list_gpu_nodes() if needs_nodes else None
        pvc = spec.model.pvc if is_preflight_pending else None
        claim = await self._get_claim(ObjectKey(namespace, pvc.claim_name)) if pvc else None
        return ClusterContext(
            nodes=nodes,
            free_gpus=await self._count_free_gpus(nodes, pods)
            if nodes and has_unschedulable_pod
            else {},
            events=await self._fetch_latest_events(namespace, _find_stuck_objects(observed, now)),
            claim=claim,
            pods_using_claim=await self._list_pods_using_claim(namespace, claim) if claim else (),
            has_cfs_driver=needs_volume and await self._has_cfs_driver(),
            is_namespace_restricted=needs_volume and await self._is_namespace_restricted(namespace),
            namespace_uid=await self._get_namespace_uid(namespace) if needs_node_cache else None,
            has_serverless_nodes=may_add_node_cache and await self._has_serverless_nodes(),
            downloads=await self._download_reader.fetch_downloads(pods),
        )

    def _may_add_node_cache(self, service: LLMService, observed: ObservedState) -> bool:
        """Return whether this reconcile may build a template that downloads the model."""
        versions = (get_spec_hash(revision["data"]) for revision in observed.controller_revisions)
        return (
            self._config.storage.node_cache.enabled
            and "emptyDir" in build_model_volume(service)
            and get_desired_version(service) not in versions
        )

    async def _get_namespace_uid(self, name: str) -> str | None:
        namespace = await self._client.get(NAMESPACE, ObjectKey("", name))
        return str(namespace["metadata"]["uid"]) if namespace else None

    async def _has_serverless_nodes(self) -> bool:
        selector = f"{SERVERLESS_LABEL}={SERVERLESS_LABEL_VALUE}"
        return any([True async for _ in self._client.list_objects(NODE, labelSelector=selector)])

    async def _get_claim(self, key: ObjectKey) -> PersistentVolumeClaim | None:
        claim = await self._client.get(PERSISTENT_VOLUME_CLAIM, key)
        return cast("PersistentVolumeClaim | None", claim)

    def _list_pods(self, namespace: str = "", **query: str) -> AsyncIterator[Pod]:
        return cast("AsyncIterator[Pod]", self._client.list_objects(POD, namespace, **query))

    async def _list_gpu_nodes(self) -> list[Node]:
        """List the GPU nodes, cached briefly because one change can requeue every service."""
        async with self._node_list_lock:
            if time.monotonic() > self._nodes_expiry_time:
                self._nodes = [
                    _trim_node(node)
                    async for node in cast("AsyncIterator[Node]", self._client.list_objects(NODE))
                    if get_allocatable_gpus(node, self._config.gpu)
                ]
                self._nodes_expiry_time = time.monotonic() + _NODE_CACHE_TTL_SECONDS
        return self._nodes

    async def _count_free_gpus(self, nodes: list[Node], pods: list[Pod]) -> dict[str, int]:
        """Count the free GPUs on the nodes of `pods`. Only needed during a rollout."""
        if len({get_manifest_hash(pod) for pod in pods}) < 2:
            return {}
        node_names = {get_node_name(pod) for pod in pods}
        gpu_config = self._config.gpu
        free_gpus = {}
        for node in nodes:
            if (name := get_name(node)) in node_names:
                node_pods = self._list_pods(fieldSelector=f"spec.nodeName={name}")
                requested_gpus = [
                    get_requested_gpus(pod, gpu_config)
                    async for pod in node_pods
                    if not is_terminated(pod)
                ]
                free_gpus[name] = get_allocatable_gpus(node, gpu_config) - sum(requested_gpus)
        return free_gpus

    async def _list_pods_using_claim(
        self, namespace: str, claim: PersistentVolumeClaim
    ) -> list[Pod]:
        if is_multi_node_claim(claim):
            return []
        return [pod async for pod in self._list_pods(namespace) if uses_claim(pod, claim)]

    async def _fetch_latest_events(
        self, namespace: str, stuck_objects: list[Resource]
    ) -> dict[str, Event]:
        latest_by_uid = {}
        for live in stuck_objects[:_MAX_EVENT_LOOKUPS]:
            uid = live["metadata"]["uid"]
            object_events = self._client.list_objects(
                EVENT, namespace, fieldSelector=f"involvedObject.uid={uid}"
            )
            # The scheduler's Events may be recorded or updated after the kubelet's.
            if events := [
                event
                async for event in cast("AsyncIterator[Event]", object_events)
                if event.get("reason") not in ("Scheduled", "FailedScheduling")
            ]:
                latest_by_uid[uid] = max(
                    events, key=lambda event: int(event["metadata"]["resourceVersion"])
                )
        return latest_by_uid

    async def _has_cfs_driver(self) -> bool:
        return await self._client.get(CSI_DRIVER, ObjectKey("", CFS_DRIVER)) is not None

    async def _is_namespace_restricted(self, name: str) -> bool:
        namespace = cast("Resource | None", await self._client.get(NAMESPACE, ObjectKey("", name)))
        labels = namespace["metadata"].get("labels", {}) if namespace else {}
        return bool(labels.get("pod-security.kubernetes.io/enforce") == "restricted")


def _has_revision_for_spec(service: LLMService) -> bool:
    rollout = service.status.rollout
    if service.status.adapter_sets and not is_check_pending(service):
        return True  # the revision may be one that was built for other adapters
    return rollout is not None and rollout.version == get_desired_version(service)


def _find_stuck_objects(observed: ObservedState, now: datetime) -> list[Resource]:
    pods = observed.get_pods(MODEL_COMPONENT)
    creating_pods = [
        pod
        for pod in (*pods, *observed.get_pods(ROUTER_COMPONENT))
        if is_being_created(pod) and not (is_ready(pod) or is_terminating(pod))
    ]
    groups = build_pod_groups(observed.stateful_sets, pods)
    incomplete_stateful_sets = [
        group.stateful_set for group in groups if len(group.pods) < group.size
    ]
    return [
        live
        for live in (*creating_pods, *incomplete_stateful_sets)
        if now - get_creation_time(live) > _STUCK_THRESHOLD
    ]


def _trim_node(node: Node) -> Node:
    metadata: Metadata = {"name": get_name(node), "labels": node["metadata"].get("labels", {})}
    return {"metadata": metadata, "status": {"allocatable": node["status"]["allocatable"]}}
