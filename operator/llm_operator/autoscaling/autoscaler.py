"""Computes the next replica count. All state is in the status, so it survives a restart."""

import math
from datetime import datetime, timedelta
from typing import NamedTuple

from llm_operator.api.router import AutoscalingSpec
from llm_operator.api.status import AutoscalingStatus, ScaleDownWindow
from llm_operator.autoscaling.load import ServiceLoad
from llm_operator.kube.accessors import format_micro_timestamp
from llm_operator.state.workload import WorkloadState

SCALE_DOWN_STABILIZATION_WINDOW = timedelta(minutes=5)
"""How long the load must stay low before a scale-down. Capped at idleSeconds."""


class ScalingDecision(NamedTuple):
    status: AutoscalingStatus
    scale_down_time: datetime | None = None
    """The time of the next scale-down if the load does not change."""


def compute_scaling_decision(
    policy: AutoscalingSpec,
    previous: AutoscalingStatus | None,
    load: ServiceLoad,
    workload: WorkloadState,
) -> ScalingDecision:
    previous = previous or AutoscalingStatus(replicas=_get_initial_replicas(workload))
    now, idle_timeout = workload.now, timedelta(seconds=policy.idle_seconds)
    replica_count = _clamp_replicas(policy, previous.replicas)
    if not (replica_count or has_demand(policy, load, now)):
        return ScalingDecision(AutoscalingStatus(replicas=0))

    required_replicas = _clamp_replicas(
        policy, max(1, math.ceil(load.request_count / policy.target_concurrency))
    )
    replica_count = max(replica_count, required_replicas)
    if not load.is_complete:
        return ScalingDecision(AutoscalingStatus(replicas=replica_count))

    deadlines = []
    if idle_since := _get_idle_start_time(policy, previous, load, workload):
        deadlines.append(max(idle_since, load.last_active_time or idle_since) + idle_timeout)
        if deadlines[0] <= now:
            return ScalingDecision(AutoscalingStatus(replicas=0))
    elif _should_remove_pending_pods(workload):
        return ScalingDecision(AutoscalingStatus(replicas=0))

    window_duration = min(SCALE_DOWN_STABILIZATION_WINDOW, idle_timeout)
    window = _update_scale_down_window(
        previous.scale_down_window, required_replicas, replica_count, now
    )
    if window and _get_window_end(window, window_duration) <= now:
        replica_count = window.replicas
        window = _update_scale_down_window(None, required_replicas, replica_count, now)
    if window:
        deadlines.append(_get_window_end(window, window_duration))
    idle_timestamp = format_micro_timestamp(idle_since) if idle_since else None
    return ScalingDecision(
        AutoscalingStatus(
            replicas=replica_count, scale_down_window=window, idle_since=idle_timestamp
        ),
        min(deadlines, default=None),
    )


def has_demand(policy: AutoscalingSpec, load: ServiceLoad, now: datetime) -> bool:
    idle_timeout = timedelta(seconds=policy.idle_seconds)
    return bool(load.request_count) or (
        load.last_active_time is not None and now - load.last_active_time < idle_timeout
    )


def _should_remove_pending_pods(workload: WorkloadState) -> bool:
    """The idle timer never starts for unscheduled pods, which would take the next free GPU."""
    rollout = workload.revisions.rollout
    if rollout is None or not workload.is_idle_and_unscheduled:
        return False
    return workload.has_been_ready or rollout.trial_deferred is not None


def _get_initial_replicas(workload: WorkloadState) -> int:
    """Return the current replica count, or 1 for a new service to verify that the model serves."""
    if workload.groups:
        return len(workload.groups)
    return int(workload.deployment["spec"]["replicas"]) if workload.deployment else 1


def _clamp_replicas(policy: AutoscalingSpec, replica_count: int) -> int:
    return min(max(replica_count, policy.min_replicas), policy.max_replicas)


def _get_idle_start_time(
    policy: AutoscalingSpec, previous: AutoscalingStatus, load: ServiceLoad, workload: WorkloadState
) -> datetime | None:
    """Return when the idle timer started, or None if it is not running.

    It starts once a replica is ready, so that it does not interrupt a slow start or a rollout.
    """
    if policy.min_replicas or load.request_count:
        return None
    if previous.idle_since and workload.has_been_ready:
        return datetime.fromisoformat(previous.idle_since)
    return workload.now if workload.is_rollout_complete else None


def _update_scale_down_window(
    previous: ScaleDownWindow | None, required_replicas: int, replica_count: int, now: datetime
) -> ScaleDownWindow | None:
    if required_replicas >= replica_count:
        return None
    if previous is None or previous.replicas >= replica_count:
        return ScaleDownWindow(since=format_micro_timestamp(now), replicas=required_replicas)
    return ScaleDownWindow(since=previous.since, replicas=max(previous.replicas, required_replicas))


def _get_window_end(window: ScaleDownWindow, window_duration: timedelta) -> datetime:
    return datetime.fromisoformat(window.since) + window_duration
