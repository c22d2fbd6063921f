"""Builds the status of a pool, and of a pooled service."""

from collections import Counter
from dataclasses import replace
from datetime import datetime

from llm_core.contracts.pool_routes import PodModels
from llm_operator.api.llmpool import LLMPool, LLMPoolStatus, PoolPodStatus
from llm_operator.api.llmservice import LLMService
from llm_operator.api.model_source import format_directory_label
from llm_operator.api.status import LLMServiceStatus, PreflightStatus
from llm_operator.config import OperatorConfig
from llm_operator.diagnosis.result import ConditionFields, Diagnosis
from llm_operator.kube.accessors import format_timestamp, get_name
from llm_operator.manifests.metadata import get_last_restart_time
from llm_operator.manifests.network import build_api_base_url
from llm_operator.rollout.pooled import PooledRollout
from llm_operator.state.pool import read_router_reports
from llm_operator.state.routers import RouterState
from llm_operator.status.builder import (
    ReconcileOutcome,
    build_conditions,
    build_status,
    update_last_failure,
)
from llm_operator.status.versions import build_version_statuses
from llm_operator.validation.pool import reword_for_pool

_MAX_LISTED_MODELS = 6  # in a column of `kubectl get`


def build_pool_status(
    outcome: ReconcileOutcome, config: OperatorConfig, service_count: int
) -> LLMPoolStatus:
    diagnosis = replace(outcome.diagnosis, message=reword_for_pool(outcome.diagnosis.message))
    status = build_status(replace(outcome, diagnosis=diagnosis), config)
    pods = _list_pod_models(outcome)
    fields = {name: value for name, value in status if name not in LLMPoolStatus.OMITTED_FIELDS}
    fields["conditions"] = [item for item in status.conditions if item.type != "ModelFits"]
    return LLMPoolStatus(
        **fields, services=service_count, loaded=_format_loaded_models(pods), pods=pods
    )


def _list_pod_models(outcome: ReconcileOutcome) -> list[PoolPodStatus]:
    workload = outcome.workload
    reports = read_router_reports(RouterState(outcome.service.metadata, workload.observed))
    # Every router polls every pod, so any report that has the pod will do.
    models_by_address = {
        address: models for report in reports for address, models in report.pods.items()
    }
    statuses = []
    for pod, *_ in workload.ready_replicas:
        addresses = (entry["ip"] for entry in pod["status"].get("podIPs", []))
        models = next(filter(None, map(models_by_address.get, addresses)), PodModels())
        statuses.append(
            PoolPodStatus(
                name=get_name(pod), loaded=list(models.loaded), cached=list(models.cached)
            )
        )
    return statuses


def _format_loaded_models(pods: list[PoolPodStatus]) -> str | None:
    counts = Counter(sorted(name for pod in pods for name in pod.loaded))
    labels = [
        name if count == 1 else f"{name} x{count}"
        for name, count in counts.most_common(_MAX_LISTED_MODELS)
    ]
    if hidden_count := len(counts) - len(labels):
        labels.append(f"{hidden_count} more")
    return ", ".join(labels) or None


def build_pooled_service_status(
    service: LLMService,
    pool: LLMPool | None,
    *,
    diagnosis: Diagnosis,
    availability: ConditionFields,
    route_acceptance: ConditionFields | None,
    preflight: PreflightStatus | None,
    rollout: PooledRollout,
    now: datetime,
    ignored_key_limits: ConditionFields | None = None,
) -> LLMServiceStatus:
    pool_status, timestamp = pool.status if pool else LLMPoolStatus(), format_timestamp(now)
    desired_model, ready_model = service.spec.model.display_name, rollout.ready_model
    model = format_directory_label(ready_model.path) if ready_model else desired_model
    versions = rollout.candidate and build_version_statuses(
        rollout.status,
        rollout.canary_traffic,
        (model, format_directory_label(rollout.candidate.path)),
    )
    is_available = availability[0] == "True"
    return LLMServiceStatus(
        observed_generation=service.metadata.generation,
        restarted_at=get_last_restart_time(service.metadata),
        phase=diagnosis.phase,
        url=build_api_base_url(service.metadata),
        model=model,
        desired_model=desired_model if desired_model != model else None,
        adapters=(ready_model.model_ids[1:] if ready_model else None) or None,
        gpus=pool_status.gpus,
        image=pool_status.image,
        desired_replicas=pool_status.desired_replicas,
        ready_replicas=pool_status.ready_replicas if is_available else 0,
        preflight=preflight or service.status.preflight,
        rollout=rollout.status,
        versions=versions,
        ready_model=ready_model,
        file_change=rollout.file_change,
        last_failure=update_last_failure(service.status, rollout.status, diagnosis, timestamp),
        conditions=build_conditions(
            service,
            diagnosis,
            availability,
            preflight,
            timestamp,
            route_acceptance=route_acceptance,
            ignored_key_limits=ignored_key_limits,
        ),
    )
