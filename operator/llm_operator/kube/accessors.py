"""Accessors and predicates for live Kubernetes objects."""

from datetime import datetime
from typing import overload

from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import (
    AnyPod,
    AnyResource,
    ContainerStatus,
    ObjectCondition,
    PersistentVolumeClaim,
    Pod,
    Service,
    WorkloadController,
)

CONTAINER_CREATING_REASONS = ("ContainerCreating", "PodInitializing")
"""The waiting reasons of a container that is starting normally."""
FIELD_MANAGER = "llmservice"
MANIFEST_HASH_ANNOTATION = "llmservice.dev/digest"


def get_name(live: AnyResource) -> str:
    return str(live["metadata"]["name"])


def get_creation_time(live: AnyResource) -> datetime:
    return datetime.fromisoformat(live["metadata"]["creationTimestamp"])


def is_terminating(live: AnyResource) -> bool:
    return "deletionTimestamp" in live["metadata"]


def get_grace_period_end(terminating: AnyResource) -> datetime:
    return datetime.fromisoformat(terminating["metadata"]["deletionTimestamp"])


def is_past_grace_period(pod: AnyPod, now: datetime) -> bool:
    """Return whether `pod` is still terminating after its grace period, as on a lost node."""
    return is_terminating(pod) and get_grace_period_end(pod) <= now


def has_labels(live: AnyResource, labels: dict[str, str]) -> bool:
    return bool(labels.items() <= live["metadata"].get("labels", {}).items())


def is_selected_by_service(pod: AnyPod, service: Service | KubeObject) -> bool:
    return has_labels(pod, service["spec"].get("selector", {}))


@overload
def get_condition(live: KubeObject, condition_type: str) -> KubeObject: ...
@overload
def get_condition(live: Pod | WorkloadController, condition_type: str) -> ObjectCondition: ...
def get_condition(
    live: AnyPod | WorkloadController, condition_type: str
) -> ObjectCondition | KubeObject:
    conditions = live.get("status", {}).get("conditions", [])
    matches = (entry for entry in conditions if entry["type"] == condition_type)
    return next(matches, ObjectCondition())


def get_transition_time(live: AnyPod, condition_type: str) -> datetime:
    """Return the condition's lastTransitionTime, or else the object's creation time."""
    transition_time = get_condition(live, condition_type).get("lastTransitionTime")
    return datetime.fromisoformat(transition_time) if transition_time else get_creation_time(live)


def is_ready(pod: AnyPod) -> bool:
    return get_condition(pod, "Ready").get("status") == "True"


def is_terminated(pod: AnyPod) -> bool:
    """Return whether `pod` is in a terminal phase. An evicted pod stays listed once replaced."""
    return pod.get("status", {}).get("phase") in ("Failed", "Succeeded")


def get_node_name(pod: AnyPod) -> str | None:
    name: str | None = pod["spec"].get("nodeName")
    return name


def get_claim_names(pod: AnyPod) -> set[str]:
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", []))
    return {claim["claimName"] for claim in claims if claim}


def uses_claim(pod: AnyPod, claim: PersistentVolumeClaim) -> bool:
    return get_name(claim) in get_claim_names(pod) and not is_terminated(pod)


def is_multi_node_claim(claim: PersistentVolumeClaim) -> bool:
    """Return whether several nodes can mount `claim` at once."""
    return bool({"ReadOnlyMany", "ReadWriteMany"} & set(claim["spec"].get("accessModes", [])))


def get_container_statuses(pod: AnyPod) -> list[ContainerStatus]:
    status = pod.get("status", {})
    return [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]


def format_timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%SZ}"


def format_micro_timestamp(time: datetime) -> str:
    return f"{time:%Y-%m-%dT%H:%M:%S.%fZ}"
