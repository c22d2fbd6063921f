"""Decides whether stopping an outdated pod would free enough capacity for a new one.

If it would not, stopping the pod only reduces availability.
"""

import re
from decimal import Decimal
from typing import Literal

from kubernetes.utils.quantity import parse_quantity

from llm_operator.diagnosis.result import Diagnosis
from llm_operator.diagnosis.scheduling import GPUS_TAKEN_REASON
from llm_operator.diagnosis.workload import QUOTA_EXCEEDED_REASON, get_pod_creation_error
from llm_operator.kube.accessors import get_name, get_node_name
from llm_operator.kube.objects import Pod
from llm_operator.state.node_resources import (
    can_fit_pod,
    get_node_selector,
    get_requested_gpus,
    get_required_products,
    sum_pod_resource,
)
from llm_operator.state.workload import WorkloadState

_QUOTA_ERROR_PATTERN = re.compile(r"requested: (\S+), used: (\S+), limited: (\S+)")


def can_free_capacity_in_place(workload: WorkloadState, diagnosis: Diagnosis) -> bool:
    if workload.deployment is None:  # replacing a group needs no surge capacity
        return False
    if workload.revisions.is_canary_stepping and workload.scheduled_replica_count < 2:
        return False  # a canary never stops the last stable pod
    if diagnosis.reason == GPUS_TAKEN_REASON:
        freed_slots = sum(
            _count_freed_pod_slots(old_pod, workload) for old_pod in workload.outdated_pods
        )
        return freed_slots >= _count_required_pod_slots(workload)
    is_over_quota = diagnosis.reason == QUOTA_EXCEEDED_REASON
    return is_over_quota and any(
        _can_free_quota(old_pod, workload) for old_pod in workload.outdated_pods
    )


def _count_required_pod_slots(workload: WorkloadState) -> int:
    """Count the pods to schedule for one more replica. A group needs every rank scheduled."""
    unscheduled_counts = (
        sum(not get_node_name(pod) for pod in group.active_pods) for group in workload.groups
    )
    return min(filter(None, unscheduled_counts), default=1)


def _count_freed_pod_slots(old_pod: Pod, workload: WorkloadState) -> int:
    new_pod, config, node = workload.unready_pods[0], workload.gpu_config, get_node_name(old_pod)
    if node is None or not _can_reuse_node(old_pod, new_pod, workload):
        return 0
    free_gpus = workload.observed.cluster.free_gpus.get(node, 0)
    return (get_requested_gpus(old_pod, config) + free_gpus) // max(
        1, get_requested_gpus(new_pod, config)
    )


def _can_reuse_node(old_pod: Pod, new_pod: Pod, workload: WorkloadState) -> bool:
    """Return whether `new_pod` can run on the node of `old_pod`.

    If the node cannot be read, assume that it meets only the constraints of `old_pod`.
    """
    for node in workload.observed.cluster.nodes or ():
        if get_name(node) == get_node_name(old_pod):
            return can_fit_pod(node, new_pod)
    old_products, new_products = (
        set(get_required_products(pod, workload.gpu_config)) for pod in (old_pod, new_pod)
    )
    has_required_product = not new_products or (bool(old_products) and old_products <= new_products)
    return (
        has_required_product
        and get_node_selector(new_pod).items() <= get_node_selector(old_pod).items()
    )


def _can_free_quota(old_pod: Pod, workload: WorkloadState) -> bool:
    if not (quota_match := _QUOTA_ERROR_PATTERN.search(get_pod_creation_error(workload))):
        return False
    requested, used, limited = map(_parse_quota_quantities, quota_match.groups())
    return all(
        used.get(name, 0) - _get_quota_usage(old_pod, name) + requested[name] <= limited[name]
        for name in requested
    )


def _parse_quota_quantities(text: str) -> dict[str, Decimal]:
    pairs = (pair.partition("=") for pair in text.split(","))
    return {name: parse_quantity(quantity) for name, _, quantity in pairs}


def _get_quota_usage(pod: Pod, quota_name: str) -> Decimal:
    if quota_name in ("pods", "count/pods"):
        return Decimal(1)
    section: Literal["requests", "limits"] = (
        "limits" if quota_name.startswith("limits.") else "requests"
    )
    return sum_pod_resource(pod, section, quota_name.removeprefix(f"{section}."))
