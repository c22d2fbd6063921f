"""Describes a canary's step, and what it waits for."""

from dataclasses import replace

from llm_operator.api.status import CanaryPhase, CanaryStatus
from llm_operator.diagnosis.result import (
    STARTING_REASON,
    Diagnosis,
    build_pending_diagnosis,
    build_starting_diagnosis,
    format_excerpt,
)
from llm_operator.diagnosis.scheduling import (
    GPUS_TAKEN_REASON,
    UNSCHEDULABLE_REASON,
    get_scheduling_error,
)
from llm_operator.state.canary import CanaryTraffic
from llm_operator.state.workload import WorkloadState

CANARY_REASON, CANARY_PAUSED_REASON = "Canary", "CanaryPaused"
_SKIP_HINT = "`llmservice promote --full` skips the canary."


def diagnose_canary_step(canary: CanaryStatus, traffic: CanaryTraffic) -> Diagnosis:
    if canary.phase is CanaryPhase.PROMOTING:
        message = "The canary is promoted, and the remaining old pods are being replaced."
        return build_starting_diagnosis("Updating", message)
    state = (
        f"Step {canary.step} of {canary.step_count}: the new version gets {canary.weight}% of "
        "the conversations"
    )
    if not traffic.is_route_applied:
        return build_starting_diagnosis(CANARY_REASON, f"{state}. The routers are applying it.")
    if canary.phase is CanaryPhase.PAUSED:
        message = f"{state} until `llmservice promote`. To abort, revert the spec."
        return build_starting_diagnosis(CANARY_PAUSED_REASON, message)
    if canary.phase is CanaryPhase.RUNNING:
        return build_starting_diagnosis(CANARY_REASON, f"{state} until {canary.step_end_time}.")
    message = f"{state}, and {canary.target_weight}% once its replicas are ready."
    return build_starting_diagnosis(CANARY_REASON, message)


def merge_canary_diagnosis(
    diagnosis: Diagnosis, canary: CanaryStatus, traffic: CanaryTraffic, workload: WorkloadState
) -> Diagnosis:
    """Combine `diagnosis`, which expects every replica to be new, with the canary's step."""
    if not (workload.desired_replicas and workload.revisions.is_canary_stepping):
        return diagnosis
    if diagnosis.reason == GPUS_TAKEN_REASON and workload.scheduled_replica_count < 2:
        message = (
            f"A canary runs two versions at once, and the second finds no free GPU. Free one or "
            f"add a node. {_SKIP_HINT}"
        )
        return replace(diagnosis, message=message)
    if diagnosis.is_failure or (workload.unready_pods and diagnosis.reason != STARTING_REASON):
        return diagnosis
    errors = [get_scheduling_error(pod) for pod in workload.active_pods]
    if errors and all(errors) and not workload.draining_pods:
        return build_pending_diagnosis(
            UNSCHEDULABLE_REASON,
            f"No node can take the stable version's pods: {format_excerpt(errors[0])} {_SKIP_HINT}",
        )
    return diagnose_canary_step(canary, traffic)
