"""The rollout state machine. State is stored before it is acted on, so it survives a restart."""

from collections.abc import Callable
from datetime import datetime, timedelta

from llm_operator.api.llmservice import LLMService
from llm_operator.api.spec import RolloutStrategy
from llm_operator.api.status import Phase, RolloutStatus
from llm_operator.diagnosis.canary import merge_canary_diagnosis
from llm_operator.diagnosis.containers import CRASH_LOOP_THRESHOLD, count_crashes
from llm_operator.diagnosis.result import (
    Diagnosis,
    build_failed_diagnosis,
    build_starting_diagnosis,
    remove_pod_advice,
)
from llm_operator.diagnosis.scheduling import GPUS_TAKEN_REASON
from llm_operator.diagnosis.workload import QUOTA_EXCEEDED_REASON, diagnose_workload
from llm_operator.kube.accessors import format_timestamp, get_transition_time
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.workload import PROGRESS_DEADLINE_SECONDS
from llm_operator.rollout.canary import CanaryDecision, add_canary
from llm_operator.rollout.capacity import can_free_capacity_in_place
from llm_operator.rollout.file_changes import can_roll_back
from llm_operator.state.revisions import Revisions
from llm_operator.state.workload import WorkloadState

PROGRESS_DEADLINE = timedelta(seconds=PROGRESS_DEADLINE_SECONDS)
"""The timeout for each replica to become ready."""
STUCK_POD_TIMEOUT = timedelta(minutes=3)
"""The timeout for a stuck pod, if an outdated pod was stopped for it or no replica is ready."""
TRIAL_SCHEDULING_TIMEOUT = timedelta(seconds=30)
"""The timeout for scheduling a replica while there is no demand."""
_CAPACITY_RELEASE_TIMEOUT = timedelta(seconds=30)
"""The time for the scheduler and the quota controller to observe freed capacity."""
_NO_CAPACITY_REASONS = (GPUS_TAKEN_REASON, QUOTA_EXCEEDED_REASON)
_FINISHED_ROLLOUT_FIELDS = {
    "last_progress_time": None,
    "needs_trial": False,
    "trial_deferred": None,
    "canary": None,
}
type TemplateBuilder = Callable[[PodTemplate | None], PodTemplate]
"""Builds the current spec's template, reusing the image of the given template."""


def evaluate_rollout(
    workload: WorkloadState,
    blocking_diagnosis: Diagnosis | None,
    canary: CanaryDecision | None = None,
) -> tuple[RolloutStatus | None, Diagnosis]:
    """Return the next rollout status and the diagnosis for the Ready condition."""
    diagnosis = diagnose_workload(workload)
    if (previous := workload.revisions.rollout) is None:
        return None, blocking_diagnosis or diagnosis
    if canary:
        diagnosis = merge_canary_diagnosis(diagnosis, canary.status, canary.traffic, workload)
    if blocking_diagnosis:
        rollout_diagnosis = diagnosis if workload.is_template_applied else blocking_diagnosis
        return _advance_rollout(previous, workload, rollout_diagnosis, canary), blocking_diagnosis

    rollout = _advance_rollout(previous, workload, diagnosis, canary)
    if cause := rollout.rolled_back:
        message = (
            f"The new version failed ({cause.reason}), so the last one that was ready is restored "
            f"until the spec changes. {remove_pod_advice(cause).message}"
        )
        if cause.log:
            message += " The container's last output is in status.lastFailure.log."
        if previous.rolled_back and diagnosis.is_failure:
            message += f" The restored version is also failing: {diagnosis.message}"
        return rollout, build_failed_diagnosis("RolledBack", message)
    is_capacity_limited = previous.is_capacity_limited and diagnosis.phase is Phase.READY
    if is_capacity_limited or _is_freeing_capacity(rollout, workload, diagnosis):
        return rollout, build_starting_diagnosis(
            "Updating", "Pods are replaced in place, one at a time."
        )
    return rollout, _check_progress_deadline(rollout, diagnosis, workload.now) or diagnosis


def _advance_rollout(
    rollout: RolloutStatus,
    workload: WorkloadState,
    diagnosis: Diagnosis,
    canary: CanaryDecision | None,
) -> RolloutStatus:
    """Return the next state of `rollout`, given the `diagnosis` of `workload`."""
    if rollout.strategy == RolloutStrategy.AUTO and can_free_capacity_in_place(workload, diagnosis):
        rollout = _switch_to_in_place(rollout)
    rollout = _update_capacity_limit(rollout, workload, diagnosis)
    if rollout.rolled_back or rollout.version == rollout.ready_version:
        return rollout
    if workload.is_rollout_complete:
        return rollout.model_copy(
            update={"ready_version": rollout.version, **_FINISHED_ROLLOUT_FIELDS}
        )

    rollout = _update_progress_time(rollout, workload)
    if canary:
        rollout = _apply_canary_decision(rollout, canary)
    cause = (canary and canary.regression) or _get_rollback_cause(rollout, workload, diagnosis)
    if cause and can_roll_back(workload):
        rollback_record = cause.to_failure(format_timestamp(workload.now))
        return rollout.model_copy(
            update={"rolled_back": rollback_record, **_FINISHED_ROLLOUT_FIELDS}
        )
    if _should_defer_trial(rollout, workload, diagnosis):
        deferral = diagnosis.to_failure(format_timestamp(workload.now))
        return rollout.model_copy(update={"needs_trial": False, "trial_deferred": deferral})
    return rollout


def _apply_canary_decision(rollout: RolloutStatus, canary: CanaryDecision) -> RolloutStatus:
    progress_time = None if canary.is_awaiting_step_end else rollout.last_progress_time
    return rollout.model_copy(update={"canary": canary.status, "last_progress_time": progress_time})


def _should_defer_trial(
    rollout: RolloutStatus, workload: WorkloadState, diagnosis: Diagnosis
) -> bool:
    return (
        rollout.trial_deferred is None
        and workload.is_idle_and_unscheduled
        and diagnosis.phase is Phase.PENDING
        and _get_time_since_progress(rollout, workload.now) >= TRIAL_SCHEDULING_TIMEOUT
    )


def _check_progress_deadline(
    rollout: RolloutStatus, diagnosis: Diagnosis, now: datetime
) -> Diagnosis | None:
    """Return a failure if the deadline has passed, preferring a failed `diagnosis`."""
    if _get_time_since_progress(rollout, now) <= PROGRESS_DEADLINE:
        return None
    if diagnosis.is_failure:
        return diagnosis
    minutes = PROGRESS_DEADLINE // timedelta(minutes=1)
    message = f"No replica became ready for {minutes} minutes. {diagnosis.message}"
    return build_failed_diagnosis("DeadlineExceeded", message)


def _is_freeing_capacity(
    rollout: RolloutStatus, workload: WorkloadState, diagnosis: Diagnosis
) -> bool:
    return (
        diagnosis.reason in _NO_CAPACITY_REASONS
        and rollout.ready_version not in (None, rollout.version)
        and _is_disruptive(rollout, workload)
        and _get_time_since_progress(rollout, workload.now) < _CAPACITY_RELEASE_TIMEOUT
    )


def _switch_to_in_place(rollout: RolloutStatus) -> RolloutStatus:
    """Switch to in-place replacement, and reset the progress timer to exclude the wait so far."""
    if rollout.in_place:
        return rollout
    return rollout.model_copy(update={"in_place": True, "last_progress_time": None})


def _update_capacity_limit(
    rollout: RolloutStatus, workload: WorkloadState, diagnosis: Diagnosis
) -> RolloutStatus:
    scheduled_count, is_capacity_limited = rollout.scheduled_replicas, rollout.is_capacity_limited
    if workload.is_rollout_complete or not workload.desired_replicas:
        scheduled_count, is_capacity_limited = 0, False
    elif workload.outdated_pods:
        scheduled_count = max(scheduled_count, workload.scheduled_replica_count)
    if (
        scheduled_count
        and diagnosis.reason in _NO_CAPACITY_REASONS
        and _is_disruptive(rollout, workload)
    ):
        is_capacity_limited = is_capacity_limited or workload.desired_replicas > scheduled_count
    return rollout.model_copy(
        update={"scheduled_replicas": scheduled_count, "is_capacity_limited": is_capacity_limited}
    )


def _update_progress_time(rollout: RolloutStatus, workload: WorkloadState) -> RolloutStatus:
    """Reset the timer on progress. Clear it at zero replicas, or while an outdated pod drains."""
    if not workload.desired_replicas or (
        _is_disruptive(rollout, workload) and _has_draining_outdated_pod(workload)
    ):
        return rollout.model_copy(update={"last_progress_time": None})
    if rollout.last_progress_time and workload.updated_ready_count <= rollout.max_ready_replicas:
        return rollout
    progress = max(rollout.max_ready_replicas, workload.updated_ready_count)
    return rollout.model_copy(
        update={
            "max_ready_replicas": progress,
            "last_progress_time": format_timestamp(workload.now),
        }
    )


def _is_disruptive(rollout: RolloutStatus, workload: WorkloadState) -> bool:
    """Return whether old pods stop before new ones start, as when groups replace groups."""
    return rollout.in_place or workload.deployment is None


def _has_draining_outdated_pod(workload: WorkloadState) -> bool:
    return not all(map(workload.is_current, workload.draining_pods))


def _get_rollback_cause(
    rollout: RolloutStatus, workload: WorkloadState, diagnosis: Diagnosis
) -> Diagnosis | None:
    # After a scale from zero, requests would wait through every restart and its back-off.
    is_waking = workload.has_demand and not (workload.ready_replicas or rollout.scheduled_replicas)
    max_exits = 1 if is_waking else CRASH_LOOP_THRESHOLD
    if any(count_crashes(pod) >= max_exits for pod in workload.unready_pods):
        return diagnosis
    is_stuck = _is_stuck(rollout, workload, diagnosis)
    if is_stuck and _get_time_since_progress(rollout, workload.now) > STUCK_POD_TIMEOUT:
        return diagnosis
    return _check_progress_deadline(rollout, diagnosis, workload.now)


def _is_stuck(rollout: RolloutStatus, workload: WorkloadState, diagnosis: Diagnosis) -> bool:
    """Return whether waiting reduces availability and a rollback might restore it."""
    if diagnosis.phase is Phase.FAILED:
        return _is_disruptive(rollout, workload) or _is_scale_from_zero_stuck(workload)
    # From zero, either version may have to wait for a node.
    has_released_capacity = _is_disruptive(rollout, workload) and rollout.scheduled_replicas > 0
    return (
        diagnosis.phase is Phase.PENDING
        and has_released_capacity
        and not workload.has_loading_replica
    )


def _is_scale_from_zero_stuck(workload: WorkloadState) -> bool:
    """Allow each pod STUCK_POD_TIMEOUT, since mounts and pulls can fail briefly on a new node."""
    if workload.ready_replicas or not workload.is_template_applied:
        return False
    scheduled_times = (get_transition_time(pod, "PodScheduled") for pod in workload.unready_pods)
    return all(
        workload.now - scheduled_time > STUCK_POD_TIMEOUT for scheduled_time in scheduled_times
    )


def _get_time_since_progress(rollout: RolloutStatus, now: datetime) -> timedelta:
    return (
        now - datetime.fromisoformat(rollout.last_progress_time)
        if rollout.last_progress_time
        else timedelta()
    )


def resolve_revisions(
    service: LLMService,
    stored: Revisions,
    version: str,
    build_template: TemplateBuilder,
    *,
    can_build: bool,
) -> Revisions:
    """Start the rollout of `version`.

    If that version has no template and `can_build` is false, return the stored revisions.
    """
    templates = dict(stored.templates)
    if version not in templates:
        if not can_build:
            return stored
        templates[version] = build_template(stored.last_ready_template)
    started = Revisions(templates, _start_rollout(version, service, stored.rollout))
    return add_canary(service, stored, started)


def _start_rollout(
    version: str, service: LLMService, previous: RolloutStatus | None
) -> RolloutStatus:
    """Return `previous`, or a new rollout if the version or the strategy changed.

    Scaling starts no new rollout, because an autoscaler would then undo a rollback.
    """
    strategy = service.spec.rollout.strategy
    if previous and (previous.version, previous.strategy) == (version, strategy):
        return previous
    ready_version = previous.ready_version if previous else None
    return RolloutStatus(
        version=version,
        strategy=strategy,
        in_place=strategy is RolloutStrategy.IN_PLACE,
        ready_version=ready_version,
        needs_trial=version != ready_version,
    )
