"""Diagnoses the model workload. The first check that returns a result determines the reason."""

from dataclasses import replace

from llm_operator.api.status import Phase
from llm_operator.diagnosis.containers import CONTAINER_CHECKS, get_log_tail
from llm_operator.diagnosis.result import (
    STARTING_REASON,
    Diagnosis,
    build_failed_diagnosis,
    build_pending_diagnosis,
    build_starting_diagnosis,
    format_excerpt,
)
from llm_operator.diagnosis.scheduling import SCHEDULING_CHECKS
from llm_operator.kube.accessors import get_condition, get_name
from llm_operator.kube.objects import WorkloadController
from llm_operator.state.workload import WorkloadState

QUOTA_EXCEEDED_REASON = "QuotaExceeded"


def check_scaled_to_zero(workload: WorkloadState) -> Diagnosis | None:
    if workload.desired_replicas:
        return None
    rollout = workload.revisions.rollout
    if workload.autoscaling and rollout and (cause := rollout.trial_deferred):
        return build_pending_diagnosis(
            "TrialDeferred",
            f"This version is untried: its pod could not be scheduled ({cause.reason}) and was "
            f"removed. The next request or `llmservice restart` tries again. {cause.message}",
        )
    if workload.autoscaling:
        return Diagnosis(Phase.IDLE, "WillWake", "No replica runs. The next request starts one.")
    return Diagnosis(Phase.STOPPED, "ScaledToZero", "spec.replicas is 0. Raise it to serve.")


def check_unready_pods(workload: WorkloadState) -> Diagnosis | None:
    checks = (*CONTAINER_CHECKS, *SCHEDULING_CHECKS)
    for check in checks:
        for pod in workload.unready_pods:
            if diagnosis := check(pod, workload):
                return replace(diagnosis, log=get_log_tail(pod))
    return None


def check_pod_creation(workload: WorkloadState) -> Diagnosis | None:
    if (
        not (error_message := get_pod_creation_error(workload))
        or workload.updated_ready_count >= workload.desired_replicas
    ):
        return None
    cause = format_rejection_cause(error_message)
    if "exceeded quota" not in error_message:
        message = f"The API server refuses the pods: {cause} Change the spec, or the policy."
        return build_failed_diagnosis("PodsRefused", message)
    if workload.draining_pods:
        return build_starting_diagnosis(
            "Updating", "A new pod waits for the quota of one that drains."
        )
    return build_pending_diagnosis(
        QUOTA_EXCEEDED_REASON,
        f"The namespace has no quota for another pod: {cause} Raise the ResourceQuota, or lower "
        f"{workload.replicas_field_path} or each pod's resource requests.",
    )


def check_ready_replicas(workload: WorkloadState) -> Diagnosis | None:
    if workload.updated_ready_count >= workload.desired_replicas:
        return None
    message = (
        f"{workload.updated_ready_count} of {workload.desired_replicas} replicas "
        "serve the current spec."
    )
    if workload.is_trial:
        message = "One replica is starting to try the new version, and stops once it is ready."
    policy = workload.autoscaling
    if (
        policy
        and workload.is_rollout_complete
        and workload.updated_ready_count >= policy.min_replicas
    ):
        return Diagnosis(
            Phase.READY, "Serving", f"{message} The others are starting, for the load."
        )
    if unready_pods := workload.unready_pods:
        message += f" `kubectl describe pod {get_name(unready_pods[0])}` shows progress."
    return build_starting_diagnosis(STARTING_REASON, message)


def check_outdated_pods(workload: WorkloadState) -> Diagnosis | None:
    if not workload.outdated_pods:
        return None
    return build_starting_diagnosis("Updating", "Pods of an earlier spec still take requests.")


def check_canary_deployment(workload: WorkloadState) -> Diagnosis | None:
    if not workload.canary_deployment:
        return None
    return build_starting_diagnosis("Updating", "The canary's pods are being replaced.")


WORKLOAD_CHECKS = (
    check_scaled_to_zero,
    check_unready_pods,
    check_pod_creation,
    check_ready_replicas,
    check_outdated_pods,
    check_canary_deployment,
)


def diagnose_workload(workload: WorkloadState) -> Diagnosis:
    diagnoses = (check(workload) for check in WORKLOAD_CHECKS)
    serving = Diagnosis(Phase.READY, "Serving", "Every replica serves the current spec.")
    return next(filter(None, diagnoses), serving)


def get_pod_creation_error(workload: WorkloadState) -> str:
    """Return why pod creation fails, from a Deployment's condition or a StatefulSet's Event."""
    for deployment in (workload.canary_deployment, workload.deployment):
        if error_message := get_replica_failure(deployment):
            return error_message
    events = workload.observed.cluster.events
    for group in workload.groups:
        event = events.get(group.stateful_set["metadata"]["uid"], {})
        if len(group.pods) < group.size and event.get("reason") == "FailedCreate":
            return str(event["message"])
    return ""


def get_replica_failure(deployment: WorkloadController | None) -> str:
    if deployment is None:
        return ""
    observed_generation = deployment.get("status", {}).get("observedGeneration")
    replica_failure = get_condition(deployment, "ReplicaFailure")
    is_rejected = (
        replica_failure.get("status") == "True"
        and observed_generation == deployment["metadata"]["generation"]
    )
    return str(replica_failure["message"]) if is_rejected else ""


def format_rejection_cause(error_message: str) -> str:
    """Format `error_message` without the pod name, which differs on each attempt."""
    return format_excerpt(error_message.partition(" is forbidden: ")[2] or error_message)
