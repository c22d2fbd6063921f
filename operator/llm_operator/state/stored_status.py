"""Predicates on the status that the previous reconcile stored."""

from llm_core.sizing.report import InspectionReason
from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.api.status import PreflightStatus
from llm_operator.manifests.metadata import get_last_restart_time
from llm_operator.manifests.spec_hash import get_desired_version, get_file_change

CHECKING_REASON, SKIPPED_REASON = "Checking", "Skipped"
# Model files and ConfigMap settings can change without a change to the service.
_RETRYABLE_REASONS = (InspectionReason.BAD_FILES, InspectionReason.BAD_SETTINGS)


def is_retryable(result: PreflightStatus, service: LLMService) -> bool:
    """Return whether `result` is a failure that can end without a change to the spec."""
    change = get_file_change(service)
    can_restore_files = change is not None and change.fingerprint is not None
    return result.reason in _RETRYABLE_REASONS or (result.fits == "False" and can_restore_files)


def has_failed_permanently(service: LLMService) -> bool:
    """Return whether preflight failed for a reason that only a spec change can fix."""
    stored = service.status.preflight
    if stored is None or stored.fits != "False" or is_retryable(stored, service):
        return False
    return stored.spec_hash == get_desired_version(service)


def is_check_pending(service: LLMService) -> bool:
    """Return whether a preflight Job has yet to read the desired version's files."""
    stored = service.status.preflight
    if stored is None or stored.spec_hash != get_desired_version(service):
        return True
    return stored.reason == CHECKING_REASON or stored.reason in _RETRYABLE_REASONS


def is_status_current(service: PartialLLMService) -> bool:
    """Return whether the stored status reflects the latest generation and restart."""
    status, metadata = service.status, service.metadata
    is_generation_observed = status.observed_generation == metadata.generation
    return is_generation_observed and status.restarted_at == get_last_restart_time(metadata)


def was_ready(service: LLMService) -> bool:
    ready = service.status.get_condition("Ready")
    return ready is not None and ready.status == "True" and is_status_current(service)
