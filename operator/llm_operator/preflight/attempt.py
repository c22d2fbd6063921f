"""The progress of one run of the preflight Job."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from pydantic import ValidationError

from llm_core.errors import escape_unprintable
from llm_core.sizing.report import InspectionReport
from llm_operator.kube.accessors import (
    CONTAINER_CREATING_REASONS,
    get_condition,
    get_container_statuses,
    get_creation_time,
    get_name,
    is_terminated,
)
from llm_operator.kube.kinds import JOB
from llm_operator.kube.objects import ContainerState, Explanation, Pod, Resource, Termination
from llm_operator.manifests.metadata import MODEL_CONTAINER_NAME
from llm_operator.state.observed import ObservedState

# Shorter for states that are less likely to resolve without intervention.
_BLOCKED_TIMEOUT = timedelta(seconds=20)
_MOUNT_TIMEOUT = timedelta(seconds=60)
_RUN_TIMEOUT = timedelta(seconds=300)
_MAX_CAUSE_LENGTH = 500


@dataclass(frozen=True)
class JobAttempt:
    end_time: datetime
    """The time at which the Job finished, or else at which it times out."""
    report: InspectionReport | None = None
    error_message: str = ""
    """The cause to report if the Job ends without a report."""
    is_unschedulable: bool = False


def find_job_attempt(name: str, observed: ObservedState, request_time: datetime) -> JobAttempt:
    job = next((job for job in observed.get_children(JOB) if get_name(job) == name), None)
    pods = [pod for pod in observed.pods if job and _is_owned_by_job(pod, job)]
    return get_job_attempt(job, pods, request_time)


def _is_owned_by_job(pod: Pod, job: Resource) -> bool:
    """Compare by UID: a retry reuses the name of the previous Job, whose pod may still exist."""
    owners = pod["metadata"].get("ownerReferences", [])
    return any(owner["uid"] == job["metadata"]["uid"] for owner in owners)


def get_job_attempt(job: Resource | None, pods: list[Pod], request_time: datetime) -> JobAttempt:
    """Derive the attempt from `job` and its `pods`.

    `job` is None if it was rejected or has not been created yet.
    """
    start_time = get_creation_time(job) if job else request_time
    if not pods:
        rejected_object = "its pod" if job else "its Job"
        return JobAttempt(
            start_time + _BLOCKED_TIMEOUT,
            error_message=f"{rejected_object} was not admitted, by a quota or a policy",
        )
    pod = max(pods, key=get_creation_time)
    states = (
        container_status["state"]
        for container_status in get_container_statuses(pod)
        if container_status["name"] == MODEL_CONTAINER_NAME
    )
    state = next(states, ContainerState())
    if termination := state.get("terminated"):
        return _parse_termination(termination, start_time)
    if is_terminated(pod):
        return JobAttempt(
            start_time, error_message=_format_cause("its pod was stopped", pod["status"])
        )
    timeout, error_message = _get_timeout_and_cause(pod, state.get("waiting", {}))
    return JobAttempt(
        start_time + timeout, error_message=error_message, is_unschedulable=_is_unschedulable(pod)
    )


def _is_unschedulable(pod: Pod) -> bool:
    return get_condition(pod, "PodScheduled").get("status") == "False"


def _parse_termination(state: Termination, start_time: datetime) -> JobAttempt:
    end_time = (
        datetime.fromisoformat(state["finishedAt"]) if state.get("finishedAt") else start_time
    )
    try:
        return JobAttempt(end_time, InspectionReport.model_validate_json(state.get("message", "")))
    except ValidationError:
        last_line = state.get("message", "").strip().rpartition("\n")[2]
        return JobAttempt(
            end_time,
            error_message=_format_cause("it gave no report", state | {"message": last_line}),
        )


def _get_timeout_and_cause(pod: Pod, waiting_state: Explanation) -> tuple[timedelta, str]:
    scheduled = get_condition(pod, "PodScheduled")
    if _is_unschedulable(pod):
        is_binding = "unbound" in scheduled.get("message", "")  # a new claim is briefly unbound
        timeout = _MOUNT_TIMEOUT if is_binding else _BLOCKED_TIMEOUT
        return timeout, _format_cause("it found no node", scheduled)
    if waiting_state and waiting_state.get("reason") not in CONTAINER_CREATING_REASONS:
        return _BLOCKED_TIMEOUT, _format_cause("it cannot start", waiting_state)
    has_volumes = get_condition(pod, "PodReadyToStartContainers").get("status") == "True"
    if has_volumes or pod.get("status", {}).get("phase") == "Running":
        return _RUN_TIMEOUT, "it did not finish in time"
    return _MOUNT_TIMEOUT, "its volumes were not mounted in time"


def _format_cause(summary: str, state: Explanation) -> str:
    detail = escape_unprintable(state.get("message") or state.get("reason") or "")
    detail = detail[:_MAX_CAUSE_LENGTH]
    return f"{summary} ({detail.rstrip('.')})" if detail else summary
