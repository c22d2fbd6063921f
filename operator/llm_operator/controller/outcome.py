"""The step between apply and status: evaluates the rollout, and diagnoses the service."""

from llm_operator.api.llmservice import LLMService
from llm_operator.controller.plan import ReconcilePlan
from llm_operator.diagnosis.http_route import evaluate_route_acceptance
from llm_operator.diagnosis.key_limits import evaluate_key_limits
from llm_operator.diagnosis.result import Diagnosis, build_starting_diagnosis
from llm_operator.diagnosis.routers import evaluate_availability, merge_router_diagnosis
from llm_operator.rollout.canary import evaluate_canary
from llm_operator.rollout.file_changes import (
    detect_file_change,
    request_recheck,
    request_uncached_version,
)
from llm_operator.rollout.progress import evaluate_rollout
from llm_operator.state.key_limits import read_unknown_key_names
from llm_operator.state.routers import RouterState
from llm_operator.status.builder import ReconcileOutcome


def evaluate_outcome(
    plan: ReconcilePlan,
    rejection: Diagnosis | None = None,
    router_rejection: Diagnosis | None = None,
) -> ReconcileOutcome:
    """Decide whether the rollout advances or rolls back, given the writes that were rejected."""
    service, workload = plan.service, plan.workload
    routers = RouterState(service.metadata, workload.observed)
    blocking_diagnosis = rejection or plan.blocking_diagnosis
    canary = evaluate_canary(service, workload, routers, is_blocked=blocking_diagnosis is not None)
    rollout, diagnosis = evaluate_rollout(workload, blocking_diagnosis, canary)
    # Merged after the rollout is evaluated, so that a router failure never rolls back the model.
    if isinstance(service, LLMService) and not diagnosis.is_failure:
        diagnosis = router_rejection or merge_router_diagnosis(
            diagnosis, service, routers, workload
        )
    if file_change := request_uncached_version(service, workload, diagnosis):
        diagnosis = build_starting_diagnosis("Updating", "Restarting without the node cache.")
    else:
        file_change = request_recheck(service, workload, rollout) or detect_file_change(
            service, workload
        )
    return ReconcileOutcome(
        service=service,
        workload=workload,
        diagnosis=diagnosis,
        availability=evaluate_availability(routers, workload),
        preflight=plan.preflight,
        rollout=rollout,
        file_change=file_change,
        autoscaling=plan.autoscaling,
        adapter_sets=plan.adapter_sets,
        canary_traffic=canary.traffic if canary else None,
        route_acceptance=evaluate_route_acceptance(service, workload.observed),
        ignored_key_limits=evaluate_key_limits(service, read_unknown_key_names(routers)),
    )
