"""Restarts and resizes multi-node groups. No Kubernetes controller treats a group as a unit."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from llm_operator.kube.accessors import (
    get_creation_time,
    get_grace_period_end,
    get_node_name,
    get_transition_time,
    is_ready,
    is_terminating,
)
from llm_operator.kube.objects import Pod, WorkloadController
from llm_operator.manifests.spec_hash import get_node_count
from llm_operator.state.groups import PodGroup
from llm_operator.state.workload import WorkloadState

GROUP_SCHEDULING_TIMEOUT_SECONDS = 300


@dataclass(frozen=True)
class GroupRestart:
    """A group's pods to delete, in order. Its StatefulSet then recreates them."""

    group_name: str
    pods: list[Pod]
    reason: str
    message: str


def get_deferred_groups(workload: WorkloadState) -> set[str]:
    """Return the names of the groups whose resize must wait.

    Resizing a StatefulSet disrupts its group immediately, so ready groups are resized one at a
    time.
    """
    desired_template, groups = workload.revisions.desired_template, workload.groups
    size = get_node_count(desired_template) if desired_template else 1
    pending_groups = [group for group in groups if group.is_ready and group.size != size]
    resized_groups = (group for group in groups if group.size == size)
    all_ready = all(group.is_ready for group in groups)
    can_proceed = all_ready and all(group.is_current for group in resized_groups)
    return {group.name for group in (pending_groups[1:] if can_proceed else pending_groups)}


def get_controllers_to_retain(
    workload: WorkloadState, candidates: list[WorkloadController]
) -> list[WorkloadController]:
    """Return the `candidates` that must keep serving during a Deployment/StatefulSet switch."""
    rollout, updated_ready_count = workload.revisions.rollout, workload.updated_ready_count
    # No replacement is known, or the API server may still reject it.
    if rollout is None or (workload.desired_replicas and not workload.is_template_applied):
        return candidates
    if not rollout.in_place:
        return (
            candidates
            if updated_ready_count < min(len(workload.ready_replicas), workload.desired_replicas)
            else []
        )
    ready_stateful_sets = [group.stateful_set for group in workload.groups if group.is_ready]
    retained_count = _count_old_replicas_to_retain(workload)
    retained = (
        [workload.deployment, *ready_stateful_sets[:retained_count]] if retained_count else []
    )
    return [controller for controller in candidates if controller in retained]


def get_reduced_deployment_replicas(workload: WorkloadState) -> int | None:
    """Return the count to scale a Deployment down to while groups replace it, if any."""
    rollout, desired_template = workload.revisions.rollout, workload.revisions.desired_template
    if not (
        rollout and rollout.in_place and desired_template and get_node_count(desired_template) > 1
    ):
        return None
    if not (workload.deployment and workload.is_template_applied):
        return None
    retained_count = _count_old_replicas_to_retain(workload)
    return retained_count if 0 < retained_count < workload.deployment["spec"]["replicas"] else None


def _count_old_replicas_to_retain(workload: WorkloadState) -> int:
    """Count the replicas that are yet to be replaced, minus the one being replaced."""
    return max(0, workload.desired_replicas - workload.updated_ready_count - 1)


def plan_group_restarts(groups: list[PodGroup], now: datetime) -> list[GroupRestart]:
    """Plan which groups to restart.

    A crash-looping group is not restarted: deleting its pods would lose the cause and the backoff.
    """
    observed_groups = [group for group in groups if group.is_generation_observed]
    if groups and all(group.is_ready for group in groups):
        return [
            _plan_group_replacement(group) for group in observed_groups if not group.is_current
        ][:1]
    unready_groups = (group for group in observed_groups if not group.is_ready)
    return [restart for group in unready_groups if (restart := _plan_group_recovery(group, now))]


def _plan_group_recovery(group: PodGroup, now: datetime) -> GroupRestart | None:
    """Plan the restart of an unready group, which can be immediate as it serves no requests."""
    if not group.is_current:
        return _plan_group_replacement(group)
    if _has_lost_rank(group):
        message = f"Group {group.name} has lost a rank, so all its pods are restarted."
        return GroupRestart(group.name, group.active_pods, "GroupRestarted", message)
    return _plan_group_reschedule(group, now)


def _plan_group_replacement(group: PodGroup) -> GroupRestart:
    message = f"Group {group.name} is replaced, because its pods are outdated."
    return GroupRestart(group.name, group.active_pods, "GroupReplaced", message)


def _has_lost_rank(group: PodGroup) -> bool:
    """Return whether a rank has been ready since before a peer was disrupted."""
    ready_since = [get_transition_time(pod, "Ready") for pod in group.active_pods if is_ready(pod)]
    disruption_times = [
        _get_last_disruption_time(pod)
        for pod in group.pods
        if is_terminating(pod) or not is_ready(pod)
    ]
    return bool(ready_since and disruption_times) and min(ready_since) < max(disruption_times)


def _get_last_disruption_time(pod: Pod) -> datetime:
    """Return when `pod` was deleted, or else the latest of its creation and container exits."""
    if is_terminating(pod):
        grace_period = timedelta(seconds=pod["metadata"].get("deletionGracePeriodSeconds", 0))
        return get_grace_period_end(pod) - grace_period
    # An init container's exit is part of the start, and may follow a faster peer's readiness.
    finish_times = (
        state.get("terminated", {}).get("finishedAt")
        for container in pod.get("status", {}).get("containerStatuses", [])
        for state in (container.get("state", {}), container.get("lastState", {}))
    )
    return max([get_creation_time(pod), *map(datetime.fromisoformat, filter(None, finish_times))])


def _plan_group_reschedule(group: PodGroup, now: datetime) -> GroupRestart | None:
    """Restart a group that is still partially scheduled after the timeout.

    Two groups that each hold half of the GPUs would otherwise deadlock.
    """
    scheduled_pods = [pod for pod in group.active_pods if get_node_name(pod)]
    unscheduled_pods = [pod for pod in group.active_pods if not get_node_name(pod)]
    if len(scheduled_pods) in (0, group.size) or any(map(is_terminating, group.pods)):
        return None
    last_scheduled_time = max(get_transition_time(pod, "PodScheduled") for pod in group.active_pods)
    if now - last_scheduled_time < timedelta(seconds=GROUP_SCHEDULING_TIMEOUT_SECONDS):
        return None
    message = (
        f"Only {len(scheduled_pods)} of group {group.name}'s {group.size} pods found a node in "
        f"{GROUP_SCHEDULING_TIMEOUT_SECONDS} s, so it releases their GPUs and is rescheduled."
    )
    # Delete unscheduled pods first, or they would take the GPUs that their peers release.
    return GroupRestart(
        group.name, [*unscheduled_pods, *scheduled_pods], "GroupUnschedulable", message
    )
