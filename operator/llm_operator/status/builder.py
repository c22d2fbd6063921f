"""Builds the status of a service."""

from dataclasses import dataclass

from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.api.status import (
    KEY_LIMITS_IGNORED_CONDITION,
    ROUTE_ACCEPTED_CONDITION,
    AdapterSet,
    AutoscalingStatus,
    Condition,
    ConditionStatus,
    FailureRecord,
    FileChange,
    LLMServiceStatus,
    Phase,
    PreflightStatus,
    RolloutStatus,
)
from llm_operator.config import OperatorConfig
from llm_operator.diagnosis.result import (
    ConditionFields,
    Diagnosis,
    remove_pod_advice,
)
from llm_operator.errors import SpecError
from llm_operator.kube.accessors import format_timestamp
from llm_operator.kube.objects import Pod, PodTemplate
from llm_operator.manifests.images import build_image_annotations, get_image, resolve_image
from llm_operator.manifests.metadata import format_model_selector, get_last_restart_time
from llm_operator.manifests.network import build_api_base_url
from llm_operator.manifests.resources import get_gpu_count
from llm_operator.manifests.runtime_settings import ResolvedSpec
from llm_operator.state.canary import CanaryTraffic
from llm_operator.state.routers import RouterState
from llm_operator.state.workload import WorkloadState
from llm_operator.status.serving import (
    describe_gpus,
    format_gpus,
    get_model_label,
    get_serving_templates,
    join_distinct,
    list_adapter_names,
)
from llm_operator.status.versions import build_workload_versions


@dataclass(frozen=True)
class ReconcileOutcome:
    """The state and the decisions that the status records."""

    service: PartialLLMService
    workload: WorkloadState
    diagnosis: Diagnosis
    availability: ConditionFields
    preflight: PreflightStatus | None
    rollout: RolloutStatus | None
    file_change: FileChange | None
    autoscaling: AutoscalingStatus | None
    adapter_sets: list[AdapterSet] | None = None
    """None if the stored ones stay."""
    route_acceptance: ConditionFields | None = None
    ignored_key_limits: ConditionFields | None = None
    canary_traffic: CanaryTraffic | None = None


def build_status(outcome: ReconcileOutcome, config: OperatorConfig) -> LLMServiceStatus:
    """Build the status. It equals the stored one unless the state changed or a deadline passed."""
    service, workload = outcome.service, outcome.workload
    diagnosis, preflight = outcome.diagnosis, outcome.preflight
    valid_service = service if isinstance(service, LLMService) else None
    routers = RouterState(service.metadata, workload.observed)
    now = format_timestamp(workload.now)
    desired_template = workload.revisions.desired_template
    leader_pods = get_serving_templates(workload)
    desired_model = valid_service.spec.model.display_name if valid_service else None
    model = join_distinct(map(get_model_label, leader_pods)) or desired_model
    adapter_sets = (
        service.status.adapter_sets if outcome.adapter_sets is None else outcome.adapter_sets
    )
    return LLMServiceStatus(
        observed_generation=service.metadata.generation,
        restarted_at=get_last_restart_time(service.metadata),
        phase=diagnosis.phase,
        url=build_api_base_url(service.metadata) if routers.client_service else None,
        model=model,
        desired_model=desired_model if desired_model != model else None,
        adapters=list_adapter_names(leader_pods, adapter_sets or []) or None,
        adapter_sets=adapter_sets or None,
        gpus=_format_gpus(
            leader_pods, valid_service.spec if valid_service else None, preflight, config
        ),
        image=join_distinct(map(get_image, leader_pods)),
        newer_image=_find_newer_image(valid_service, desired_template, config)
        if valid_service and desired_template
        else None,
        replicas=workload.replica_count,
        desired_replicas=workload.desired_replicas,
        ready_replicas=len(workload.ready_replicas),
        selector=format_model_selector(service.metadata),
        downloads=list(workload.observed.cluster.downloads) or None,
        preflight=preflight or service.status.preflight,
        rollout=outcome.rollout,
        versions=build_workload_versions(outcome.rollout, outcome.canary_traffic, workload),
        ready_model=service.status.ready_model,
        file_change=outcome.file_change,
        autoscaling=outcome.autoscaling,
        last_scale_time=service.status.last_scale_time
        if service.status.desired_replicas in (None, workload.desired_replicas)
        else now,
        last_failure=update_last_failure(service.status, outcome.rollout, diagnosis, now),
        conditions=build_conditions(
            service,
            diagnosis,
            outcome.availability,
            preflight,
            now,
            route_acceptance=outcome.route_acceptance,
            ignored_key_limits=outcome.ignored_key_limits,
        ),
    )


def build_conditions(
    service: PartialLLMService,
    diagnosis: Diagnosis,
    availability: ConditionFields,
    preflight: PreflightStatus | None,
    now: str,
    *,
    route_acceptance: ConditionFields | None,
    ignored_key_limits: ConditionFields | None,
) -> list[Condition]:
    reason_and_message = (diagnosis.reason, diagnosis.message)
    conditions: dict[str, ConditionFields] = {
        "Ready": (_to_condition_status(diagnosis.is_ready), *reason_and_message),
        "Available": availability,
        "Progressing": (
            _to_condition_status(diagnosis.phase is Phase.STARTING),
            *reason_and_message,
        ),
        "ModelFits": (preflight.fits, preflight.reason, preflight.message)
        if preflight
        else ("Unknown", "NotChecked", "The model is checked once the spec is valid."),
    }
    if route_acceptance:
        conditions[ROUTE_ACCEPTED_CONDITION] = route_acceptance
    if ignored_key_limits:
        conditions[KEY_LIMITS_IGNORED_CONDITION] = ignored_key_limits
    return [_build_condition(service, name, fields, now) for name, fields in conditions.items()]


def _format_gpus(
    leader_pods: list[Pod],
    spec: LLMServiceSpec | None,
    preflight: PreflightStatus | None,
    config: OperatorConfig,
) -> str | None:
    """Describe `leader_pods`, or `spec` until there is a first version."""
    gpu_type = spec.gpu.type if spec and spec.gpu else None
    if leader_pods or spec is None:
        return join_distinct(describe_gpus(pod, gpu_type, config.gpu) for pod in leader_pods)
    if preflight and isinstance(spec, ResolvedSpec):
        return format_gpus(get_gpu_count(spec, preflight.sizing), gpu_type)
    # The settings may be invalid.
    return format_gpus((spec.gpu.count or 1) if spec.gpu else 0, gpu_type)


def _find_newer_image(
    service: LLMService, template: PodTemplate, config: OperatorConfig
) -> str | None:
    """Return the image that the spec now resolves to, if `template` pins an older resolution."""
    is_pinned = (
        build_image_annotations(service).items() <= template["metadata"]["annotations"].items()
    )
    try:
        image = resolve_image(service.spec, config)
    except SpecError:
        return None
    return image if is_pinned and image != get_image(template) else None


def update_last_failure(
    previous: LLMServiceStatus, rollout: RolloutStatus | None, diagnosis: Diagnosis, now: str
) -> FailureRecord | None:
    # Records of earlier releases include the advice.
    last_failure = previous.last_failure and remove_pod_advice(previous.last_failure)
    if rollout and rollout.rolled_back and diagnosis.reason == "RolledBack":
        return remove_pod_advice(rollout.rolled_back)
    if not diagnosis.is_failure:
        return last_failure
    latest = diagnosis.to_failure(now)
    if last_failure and (
        last_failure.reason == latest.reason and last_failure.message == latest.message
    ):
        return last_failure
    return latest


def _build_condition(
    service: PartialLLMService, name: str, fields: ConditionFields, now: str
) -> Condition:
    status, reason, message = fields
    previous = service.status.get_condition(name)
    transition_time = (
        previous.last_transition_time if previous and previous.status == status else now
    )
    return Condition(
        type=name,
        status=status,
        reason=reason,
        message=message,
        observed_generation=service.metadata.generation,
        last_transition_time=transition_time,
    )


def _to_condition_status(is_true: bool) -> ConditionStatus:
    return "True" if is_true else "False"
