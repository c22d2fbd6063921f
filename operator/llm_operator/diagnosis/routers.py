"""Diagnoses the routers and evaluates the Available condition."""

from dataclasses import replace

from llm_operator.api.llmservice import LLMService
from llm_operator.diagnosis.containers import (
    check_container_creation,
    check_missing_secret,
    check_oom_kill,
    describe_last_exit,
    find_unpulled_image,
    format_logs_command,
    get_log_tail,
)
from llm_operator.diagnosis.result import (
    ConditionFields,
    Diagnosis,
    build_failed_diagnosis,
    build_pending_diagnosis,
    build_starting_diagnosis,
    format_excerpt,
)
from llm_operator.diagnosis.scheduling import get_scheduling_error
from llm_operator.diagnosis.workload import (
    QUOTA_EXCEEDED_REASON,
    format_rejection_cause,
    get_replica_failure,
)
from llm_operator.kube.accessors import get_name
from llm_operator.kube.objects import Pod
from llm_operator.state.routers import RouterState
from llm_operator.state.stored_status import was_ready
from llm_operator.state.workload import WorkloadState

_DISABLE_ROUTER_HINT = "or set spec.router.enabled to false."


def diagnose_routers(routers: RouterState, workload: WorkloadState) -> Diagnosis | None:
    """Return the first problem of the routers, or None if they are up to date and serving."""
    diagnoses = (check(pod, workload) for check in _POD_CHECKS for pod in routers.unready_pods)
    if diagnosis := next(filter(None, diagnoses), None) or _check_pod_creation(routers):
        return replace(diagnosis, reason=f"Router{diagnosis.reason}")
    if routers.is_current and routers.is_serving:
        return None
    message = "The routers of the current spec are starting."
    if unready_pods := routers.unready_pods:
        message += f" `kubectl describe pod {get_name(unready_pods[0])}` shows progress."
    return build_starting_diagnosis("RouterStarting", message)


def merge_router_diagnosis(
    diagnosis: Diagnosis, service: LLMService, routers: RouterState, workload: WorkloadState
) -> Diagnosis:
    """Combine `diagnosis`, which covers the model pods, with the state of the routers."""
    router_diagnosis = diagnose_routers(routers, workload) if service.spec.router.enabled else None
    if router_diagnosis and router_diagnosis.is_failure:
        return router_diagnosis
    if not diagnosis.is_ready:
        return diagnosis
    is_available = evaluate_availability(routers, workload)[0] == "True"
    # The service stays Ready while an operator upgrade replaces its routers.
    if router_diagnosis and not (is_available and was_ready(service)):
        return router_diagnosis
    if routers.is_service_backend and not service.spec.router.enabled:
        return build_starting_diagnosis("Updating", "The service's address is leaving the routers.")
    if not is_available or (workload.desired_replicas and not workload.is_template_applied):
        return build_starting_diagnosis("Updating", "A deleted object will be recreated.")
    return diagnosis


def evaluate_availability(routers: RouterState, workload: WorkloadState) -> ConditionFields:
    leader_pods = [pods[0] for pods in workload.ready_replicas]
    if routers.is_service_backend and not routers.is_serving:
        return "False", "NoRouterReady", "No router takes requests."
    uses_routers = routers.is_service_backend and routers.can_serve
    can_roll_back = workload.is_trial and workload.revisions.last_ready_template
    is_at_zero = not workload.desired_replicas or (can_roll_back and not leader_pods)
    is_scaled_to_zero = workload.autoscaling and workload.revisions.desired_template and is_at_zero
    if is_scaled_to_zero and uses_routers and routers.demand_lease:
        return "True", "WillWake", "A request starts a replica, and waits for it."
    if (
        leader_pods
        if uses_routers
        else any(map(routers.is_selected_by_client_service, leader_pods))
    ):
        return "True", "PodsReady", "At least one replica takes requests."
    return "False", "NoPodReady", "No replica takes requests."


def _check_image_pull(pod: Pod, _: WorkloadState) -> Diagnosis | None:
    if not (image := find_unpulled_image(pod)):
        return None
    return build_failed_diagnosis(
        "ImageNotPulled",
        f"Router {get_name(pod)} cannot pull {image}, the operator's own image. Create the chart's "
        f"imagePullSecrets in this namespace, {_DISABLE_ROUTER_HINT}",
    )


def _check_oom_kill(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    if not (diagnosis := check_oom_kill(pod, workload)):
        return None
    return replace(
        diagnosis,
        message=f"Router {get_name(pod)} ran out of memory and was killed (OOMKilled). Raise "
        "spec.router.replicas, or the chart's router.resources.",
    )


def _check_crash(pod: Pod, _: WorkloadState) -> Diagnosis | None:
    if not (cause := describe_last_exit(pod)):
        return None
    message = f"Router {get_name(pod)} exited with {cause} See {format_logs_command(pod)}."
    return replace(build_failed_diagnosis("Crashed", message), log=get_log_tail(pod))


def _check_unschedulable(pod: Pod, _: WorkloadState) -> Diagnosis | None:
    if not (error_message := get_scheduling_error(pod)):
        return None
    return build_pending_diagnosis(
        "Unschedulable",
        f"No node can take router {get_name(pod)}: {format_excerpt(error_message)} "
        f"Add a node, {_DISABLE_ROUTER_HINT}",
    )


def _check_pod_creation(routers: RouterState) -> Diagnosis | None:
    if not (error_message := get_replica_failure(routers.deployment)):
        return None
    cause = format_rejection_cause(error_message)
    if "exceeded quota" not in error_message:
        message = (
            f"The API server refuses the routers: {cause} Change the policy, {_DISABLE_ROUTER_HINT}"
        )
        return build_failed_diagnosis("PodsRefused", message)
    return build_pending_diagnosis(
        QUOTA_EXCEEDED_REASON,
        f"The namespace has no quota for another router: {cause} Raise the ResourceQuota, lower "
        f"spec.router.replicas, {_DISABLE_ROUTER_HINT}",
    )


_POD_CHECKS = (
    _check_image_pull,
    check_missing_secret,
    check_container_creation,
    _check_oom_kill,
    _check_crash,
    _check_unschedulable,
)
