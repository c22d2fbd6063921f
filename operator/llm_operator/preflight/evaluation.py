"""Decides whether pods may be created, as a pure function of a service and its preflight Job.

Each version is checked once. Only failures that `is_retryable` accepts are retried.
"""

import math
from dataclasses import dataclass
from datetime import datetime, timedelta

from kubernetes.utils.quantity import parse_quantity

from llm_core.sizing.report import InspectionReason, InspectionReport, format_parameter_count
from llm_core.units import MIB
from llm_operator.api.llmservice import LLMService
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.api.status import PodSizing, PreflightStatus
from llm_operator.config import OperatorConfig
from llm_operator.kube.accessors import format_timestamp
from llm_operator.kube.kinds import KubeObject
from llm_operator.manifests.metadata import compute_hash
from llm_operator.manifests.runtime_settings import ResolvedService, ResolvedSpec, get_min_gpu_count
from llm_operator.manifests.spec_hash import get_desired_version, get_file_change
from llm_operator.preflight.attempt import JobAttempt, find_job_attempt
from llm_operator.preflight.job import (
    SOURCE_MOUNT_PATH,
    build_preflight_job,
    get_job_name,
)
from llm_operator.state.observed import ObservedState
from llm_operator.state.stored_status import CHECKING_REASON, SKIPPED_REASON, is_retryable
from llm_operator.validation.checks import describe_unsupported_gpu
from llm_operator.validation.host_memory import describe_kv_offload_overflow

_MIN_RETRY_DELAY, _MAX_RETRY_DELAY = timedelta(seconds=10), timedelta(minutes=5)


@dataclass(frozen=True)
class PreflightDecision:
    result: PreflightStatus
    """The source of `status.preflight` and the ModelFits condition."""
    job: KubeObject | None = None
    """The desired Job. It is created if missing, and never updated."""
    retry_after: float | None = None

    @property
    def can_create_pods(self) -> bool:
        return self.result.fits != "False" and self.result.reason != CHECKING_REASON

    @property
    def sizing(self) -> PodSizing:
        return self.result.sizing


def evaluate_preflight(
    service: ResolvedService, config: OperatorConfig, observed: ObservedState, now: datetime
) -> PreflightDecision:
    result = _get_current_result(service, now)
    if rejection := _reject_unsupported_gpu(service, config, result, now):
        return PreflightDecision(rejection)
    if result.reason != CHECKING_REASON and not is_retryable(result, service):
        return PreflightDecision(result)

    is_first_attempt = result.reason == CHECKING_REASON
    request_time = datetime.fromisoformat(result.since) if is_first_attempt else now
    attempt = find_job_attempt(get_job_name(service), observed, request_time)
    if attempt.report:
        report = _check_memory_limits(attempt.report, service, config)
        result = _build_result_from_report(report, service.spec, result, now)
        if not is_retryable(result, service):
            return PreflightDecision(result)
    elif is_first_attempt and attempt.end_time <= now:
        return PreflightDecision(_build_cannot_check_result(attempt, service, result, now))

    # A finished Job is kept until the next retry, so the backoff needs no state of its own.
    next_check_time = (
        attempt.end_time
        if result.reason == CHECKING_REASON
        else _get_next_retry_time(attempt, result)
    )
    if next_check_time <= now:
        return PreflightDecision(result, retry_after=1)
    return PreflightDecision(
        result,
        build_preflight_job(service, config, observed),
        (next_check_time - now).total_seconds(),
    )


def _get_current_result(service: ResolvedService, now: datetime) -> PreflightStatus:
    spec_hash, stored = get_desired_version(service), service.status.preflight
    if service.spec.preflight:
        reason, message = CHECKING_REASON, "The model's files and size are being checked."
    else:
        reason, message = SKIPPED_REASON, "spec.preflight is false, so nothing was checked."
    if stored and stored.spec_hash == spec_hash:
        has_passed = PreflightDecision(stored).can_create_pods and stored.reason != SKIPPED_REASON
        if has_passed or (stored.reason == SKIPPED_REASON) == (reason == SKIPPED_REASON):
            return stored
    sizing_hash = _compute_sizing_hash(service.spec)
    return PreflightStatus(
        spec_hash=spec_hash,
        fits="Unknown",
        reason=reason,
        message=message,
        since=format_timestamp(now),
        # Otherwise a restart whose check cannot run would give a large model one GPU.
        sizing=_inherit_sizing(stored, sizing_hash),
        sizing_hash=sizing_hash,
    )


def _inherit_sizing(stored: PreflightStatus | None, sizing_hash: str) -> PodSizing:
    """Return the part of the previous sizing that is valid for an unchecked version."""
    if stored is None or stored.sizing_hash != sizing_hash:
        return PodSizing()
    # An earlier release chose ENFORCE_EAGER=0, which compiles the model at every start.
    env = dict(item for item in stored.sizing.env.items() if item != ("ENFORCE_EAGER", "0"))
    return stored.sizing.model_copy(update={"env": env, "kv_offload_mib": None})


def _reject_unsupported_gpu(
    service: ResolvedService, config: OperatorConfig, result: PreflightStatus, now: datetime
) -> PreflightStatus | None:
    """Return a failed result if the image does not support the GPU type.

    This needs no Job, so it also applies when `spec.preflight` is false or the Job cannot run.
    """
    stored = service.status.preflight
    if result is stored and PreflightDecision(result).can_create_pods:
        return None  # an operator upgrade must not reject an admitted version
    if not (message := describe_unsupported_gpu(service.spec, config.gpu)):
        return None
    if stored and (stored.spec_hash, stored.message) == (result.spec_hash, message):
        return stored
    changes = {"fits": "False", "reason": InspectionReason.GPU_TOO_OLD.value, "message": message}
    return result.model_copy(update=changes | {"since": format_timestamp(now)})


def _compute_sizing_hash(spec: ResolvedSpec) -> str:
    fields = {"image", "command", "model", "gpu", "nodes"}
    sizing_fields = spec.model_dump(mode="json", include=fields, exclude_defaults=True)
    return compute_hash([sizing_fields, get_min_gpu_count(spec)])


def _build_sizing(report: InspectionReport) -> PodSizing:
    return PodSizing(
        gpu_count=report.gpu_count,
        memory_mib=report.memory_mib,
        kv_offload_mib=report.kv_offload_bytes and math.ceil(report.kv_offload_bytes / MIB),
        env=dict(report.suggested_settings),
    )


def _check_memory_limits(
    report: InspectionReport, service: ResolvedService, config: OperatorConfig
) -> InspectionReport:
    if report.fits is False:
        return report
    if overflow := describe_kv_offload_overflow(service, config, _build_sizing(report)):
        rejection = {
            "fits": False,
            "reason": InspectionReason.BAD_SETTINGS,
            "message": f"{overflow}.",
        }
        return report.model_copy(update=rejection | {"remedies": ()})
    # A CPU service's estimate is an upper bound, so a lower limit does not reject it.
    spec = service.spec
    limit = ((spec.resources and spec.resources.limits) or {}).get("memory")
    if not (limit and report.memory_mib) or parse_quantity(limit) >= report.memory_mib * MIB:
        return report
    message = f"{report.message} spec.resources.limits.memory is only {limit}; raise or remove it."
    changes = {"fits": None, "reason": InspectionReason.MAY_NOT_FIT, "message": message}
    return report.model_copy(update=changes)


def _build_result_from_report(
    report: InspectionReport, spec: LLMServiceSpec, previous: PreflightStatus, now: datetime
) -> PreflightStatus:
    # Report paths relative to the model source, as the user wrote them.
    message = report.explanation.replace(f"{SOURCE_MOUNT_PATH}/", "/").replace(
        SOURCE_MOUNT_PATH, "/"
    )
    if report.fits is False and not spec.uses_runtime:
        message += " If your server reads another layout, set spec.preflight to false."
    sizing = _build_sizing(report)
    return PreflightStatus(
        spec_hash=previous.spec_hash,
        fits="Unknown" if report.fits is None else "True" if report.fits else "False",
        reason=report.reason,
        message=message,
        since=previous.since if message == previous.message else format_timestamp(now),
        architecture=report.architecture,
        parameters=format_parameter_count(report.parameters) if report.parameters else None,
        context=report.context,
        commit=report.commit,
        fingerprint=report.fingerprint,
        base_fingerprint=report.base_fingerprint,
        lora_rank=report.lora_rank,
        lora_embeddings=report.lora_embeddings,
        has_unpinned_files=report.has_unpinned_files,
        sizing=previous.sizing if sizing == PodSizing() else sizing,
        sizing_hash=previous.sizing_hash,
    )


def _build_cannot_check_result(
    attempt: JobAttempt, service: LLMService, previous: PreflightStatus, now: datetime
) -> PreflightStatus:
    message = f"The check could not run: {attempt.error_message}. Pods start unchecked"
    if previous.sizing != PodSizing():
        message += ", sized as before"
    elif (gpu := service.spec.gpu) and not gpu.count:
        message += ", with the fewest GPUs that the settings allow"
    message += "; `llmservice restart` checks again."
    # A version that a file change or a recheck started gets no recheck, so this cannot loop.
    should_recheck = attempt.is_unschedulable and get_file_change(service) is None
    changes = {
        "recheck_when_scheduled": should_recheck or None,
        "reason": InspectionReason.CANNOT_CHECK.value,
        "message": message,
        "since": format_timestamp(now),
    }
    return previous.model_copy(update=changes)


def _get_next_retry_time(attempt: JobAttempt, result: PreflightStatus) -> datetime:
    """Return the next retry time. The delay grows with the time since the result last changed."""
    unchanged_duration = attempt.end_time - datetime.fromisoformat(result.since)
    return attempt.end_time + min(max(unchanged_duration / 4, _MIN_RETRY_DELAY), _MAX_RETRY_DELAY)
