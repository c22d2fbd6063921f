"""Computes the writes and deletions that turn the observed objects into the desired ones."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import cast

from llm_operator.api.status import AdapterSet
from llm_operator.kube.accessors import get_claim_names, get_name, is_terminating
from llm_operator.kube.drift import build_ownership_patch, is_up_to_date
from llm_operator.kube.kinds import (
    CHILD_KINDS,
    CONTROLLER_REVISION,
    JOB,
    NETWORK_POLICY,
    PERSISTENT_VOLUME,
    PERSISTENT_VOLUME_CLAIM,
    SERVICE,
    Kind,
    KubeObject,
    get_kind,
)
from llm_operator.kube.objects import AnyResource, PersistentVolume, Pod, Resource
from llm_operator.manifests.metadata import (
    OWNER_LABEL,
    get_annotation,
    is_router_object,
)
from llm_operator.manifests.tokens import ROUTER_TOKEN_ANNOTATION, get_stored_token
from llm_operator.rollout.adapters import list_annotation_changes
from llm_operator.rollout.groups import (
    get_controllers_to_retain,
    get_reduced_deployment_replicas,
)
from llm_operator.state.observed import ObservedState
from llm_operator.state.routers import RouterState
from llm_operator.state.workload import WorkloadState

_IMMUTABLE_KINDS = (CONTROLLER_REVISION, PERSISTENT_VOLUME, PERSISTENT_VOLUME_CLAIM, JOB)
"""After creation, only the labels of these kinds are reconciled."""


@dataclass(frozen=True)
class ObjectWrite:
    kind: Kind
    manifest: KubeObject
    live: Resource | None = None
    patch: KubeObject | None = None
    """A merge patch to send first."""
    is_patch_only: bool = False
    is_independent: bool = False
    """Whether to send this write even if an earlier one was rejected."""


def plan_writes(desired: list[KubeObject], observed: ObservedState) -> list[ObjectWrite]:
    live_by_key = {_get_kind_and_name(child): child for child in observed.children}
    writes = (
        plan_write(manifest, live_by_key.get(_get_kind_and_name(manifest))) for manifest in desired
    )
    return sorted(filter(None, writes), key=lambda write: CHILD_KINDS.index(write.kind))


def plan_write(manifest: KubeObject, live: Resource | None) -> ObjectWrite | None:
    kind = get_kind(manifest)
    if live is None:
        return ObjectWrite(kind, manifest)
    if is_terminating(live):
        return None  # it is recreated after the deletion completes
    if kind in _IMMUTABLE_KINDS:
        labels = {"metadata": {"labels": manifest["metadata"]["labels"]}}
        label_write = ObjectWrite(kind, manifest, live, labels, is_patch_only=True)
        return None if is_up_to_date(labels, live) else label_write
    ownership_patch = build_ownership_patch(manifest, live)
    if not ownership_patch and is_up_to_date(manifest, live):
        return None
    return ObjectWrite(kind, manifest, live, ownership_patch, is_independent=True)


def build_annotation_removal(live: Resource | None, annotations: list[str]) -> list[ObjectWrite]:
    if not (live and annotations):
        return []
    return [_build_patch_write(live, {"metadata": {"annotations": dict.fromkeys(annotations)}})]


def build_scale_down_patch(workload: WorkloadState) -> list[ObjectWrite]:
    live, replica_count = workload.deployment, get_reduced_deployment_replicas(workload)
    return (
        [_build_patch_write(live, {"spec": {"replicas": replica_count}})]
        if live and replica_count
        else []
    )


def build_router_token_writes(routers: RouterState, token: str | None) -> list[ObjectWrite]:
    """Annotate the model's pods with `token`, but only after their ConfigMap has changed."""
    if config_map := routers.token_config_map:
        token = get_stored_token(config_map)
    patch = {"metadata": {"annotations": {ROUTER_TOKEN_ANNOTATION: token}}}
    return [
        replace(_build_patch_write(pod, patch), is_independent=True)
        for pod in routers.token_checking_pods
        if get_annotation(pod, ROUTER_TOKEN_ANNOTATION) != token
    ]


def build_adapter_list_writes(pods: list[Pod], sets: list[AdapterSet]) -> list[ObjectWrite]:
    return [
        replace(
            _build_patch_write(pod, {"metadata": {"annotations": changes}}), is_independent=True
        )
        for pod, changes in list_annotation_changes(pods, sets)
    ]


def _build_patch_write(live: Resource, patch: KubeObject) -> ObjectWrite:
    return ObjectWrite(get_kind(live), cast("KubeObject", live), live, patch, is_patch_only=True)


def find_objects_to_prune(
    desired: list[KubeObject], workload: WorkloadState, routers: RouterState
) -> list[Resource]:
    """Return the model's children that are not desired and that no pod or revision uses."""
    desired_keys = {_get_kind_and_name(manifest) for manifest in desired}
    observed = workload.observed
    pods_and_templates = [
        *workload.revisions.retained_templates.values(),
        *observed.pods,
        *observed.pod_templates,
    ]
    claims = {name for kind, name in desired_keys if kind is PERSISTENT_VOLUME_CLAIM}.union(
        *map(get_claim_names, pods_and_templates)
    )
    kinds = {kind for kind, _ in desired_keys}
    replaced_controllers = [
        controller
        for controller in observed.workload_controllers
        if get_kind(controller) not in kinds
    ]
    retained_controllers = get_controllers_to_retain(workload, replaced_controllers)

    def is_needed(child: Resource) -> bool:
        kind = get_kind(child)
        if kind is PERSISTENT_VOLUME:
            volume = cast("PersistentVolume", child)
            return not _is_volume_prunable(
                volume, is_claimed=volume["spec"]["claimRef"]["name"] in claims
            )
        if kind is PERSISTENT_VOLUME_CLAIM:
            return get_name(child) in claims
        if child in retained_controllers:
            return True
        # A group's headless Service and NetworkPolicy stay until its last pod has drained.
        is_group_networking = kind in (SERVICE, NETWORK_POLICY) and not is_router_object(child)
        is_desired = _get_kind_and_name(child) in desired_keys
        return is_desired or (is_group_networking and workload.has_group_pods)

    children = (child for child in observed.children if not routers.needs_child(child))
    return [child for child in children if not (is_terminating(child) or is_needed(child))]


def find_undesired_children(desired: list[KubeObject], observed: ObservedState) -> list[Resource]:
    desired_keys = set(map(_get_kind_and_name, desired))
    return [
        child
        for child in observed.children
        if not (is_terminating(child) or _get_kind_and_name(child) in desired_keys)
    ]


def find_router_objects_to_prune(desired: list[KubeObject], routers: RouterState) -> list[Resource]:
    """Return the router objects to delete.

    Disabled routers stay until the client Service stops selecting them. The Deployment is then
    deleted first, and the other objects once its pods have drained.
    """
    if not desired and routers.is_service_backend:
        return []
    if not desired and (routers.deployment or routers.pods):
        return [
            deployment
            for deployment in [routers.deployment]
            if deployment and not is_terminating(deployment)
        ]
    return list(filter(routers.needs_child, find_undesired_children(desired, routers.observed)))


def find_orphaned_volumes(
    volumes: Iterable[PersistentVolume], owner_uid: str | None
) -> list[Resource]:
    """Return the volumes of a deleted service. With no owner, they are not garbage collected."""
    return [
        volume
        for volume in volumes
        if volume["metadata"]["labels"].get(OWNER_LABEL, owner_uid) != owner_uid
        and not is_terminating(volume)
        and _is_volume_prunable(volume, is_claimed=False)
    ]


def _is_volume_prunable(volume: PersistentVolume, *, is_claimed: bool) -> bool:
    """Require the Retain policy, the only one under which deletion cannot remove files."""
    phase = volume.get("status", {}).get("phase")
    # A released volume never binds again, even to a new claim of the same name.
    is_unused = phase == "Released" or (phase != "Bound" and not is_claimed)
    return is_unused and volume["spec"]["persistentVolumeReclaimPolicy"] == "Retain"


def _get_kind_and_name(manifest: AnyResource) -> tuple[Kind, str]:
    return get_kind(manifest), get_name(manifest)
