"""Computes when to reconcile a service again in the absence of watch events.

No watch reports a deadline, a failed mount, a new node or CRD, or an unowned object's deletion.
"""

from datetime import datetime

from llm_operator.api.status import LLMServiceStatus, Phase
from llm_operator.diagnosis.result import STARTING_REASON
from llm_operator.diagnosis.scheduling import UNSCHEDULABLE_REASON, get_scheduling_error
from llm_operator.kube.accessors import get_node_name
from llm_operator.state.observed import ObservedState
from llm_operator.state.workload import WorkloadState

_MIN_REQUEUE_SECONDS, _MAX_REQUEUE_SECONDS = 10, 60
REJECTION_REQUEUE_SECONDS = _MIN_REQUEUE_SECONDS


def get_requeue_delay(status: LLMServiceStatus, workload: WorkloadState) -> float | None:
    """Return the delay in seconds, or None. It grows with the duration of a failure."""
    all_replicas_ready = (status.ready_replicas or 0) >= (status.desired_replicas or 0)
    if status.phase in (Phase.READY, Phase.IDLE, Phase.STOPPED) and all_replicas_ready:
        return None
    if _is_waiting_for_scheduler(status, workload):
        return _MAX_REQUEUE_SECONDS
    if status.phase in (Phase.STARTING, Phase.READY) or status.last_failure is None:
        return _MIN_REQUEUE_SECONDS
    failure_duration = workload.now - datetime.fromisoformat(status.last_failure.time)
    return min(max(failure_duration.total_seconds(), _MIN_REQUEUE_SECONDS), _MAX_REQUEUE_SECONDS)


def get_gateway_api_delay(observed: ObservedState) -> float | None:
    return None if observed.has_gateway_api else _MIN_REQUEUE_SECONDS


def get_canary_delay(status: LLMServiceStatus, now: datetime) -> float | None:
    """Return the seconds until a canary's step expires. After that, it awaits a router's report."""
    canary = status.rollout.canary if status.rollout else None
    if not (canary and canary.step_end_time):
        return None
    delay = (datetime.fromisoformat(canary.step_end_time) - now).total_seconds()
    return delay if delay > 0 else None


def get_shortest_delay(*delays: float | None) -> float | None:
    return min((delay for delay in delays if delay is not None), default=None)


def _is_waiting_for_scheduler(status: LLMServiceStatus, workload: WorkloadState) -> bool:
    """Return whether only the scheduler is awaited, whose decisions trigger a pod event."""
    ready = status.get_condition("Ready")
    if ready and ready.reason == STARTING_REASON and workload.deployment:
        return not any(
            get_node_name(pod) or get_scheduling_error(pod) for pod in workload.observed.pods
        )
    return ready is not None and ready.reason == UNSCHEDULABLE_REASON
