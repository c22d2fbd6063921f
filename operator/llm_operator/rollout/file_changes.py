"""Turns a pod's report of changed model files into a new version of the same spec.

The change is stored in the status. It alters `get_desired_version`, so preflight and the rollout
follow as they do after a change to the spec. A version whose files could not be pinned is checked
again in the same way, and one that cannot use the node cache is replaced by one without it.
"""

from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.api.status import FileChange, RolloutStatus
from llm_operator.diagnosis.file_changes import find_changed_fingerprint, is_repinnable
from llm_operator.diagnosis.node_cache import is_node_cache_error
from llm_operator.diagnosis.result import Diagnosis
from llm_operator.kube.accessors import get_node_name, is_ready
from llm_operator.manifests.node_cache import has_node_cache_failed
from llm_operator.manifests.pinned_files import are_files_overwritten
from llm_operator.manifests.spec_hash import compute_spec_hash, get_desired_version, get_file_change
from llm_operator.state.stored_status import is_check_pending
from llm_operator.state.workload import WorkloadState

_MAX_EARLIER_FINGERPRINTS = 32


def detect_file_change(service: PartialLLMService, workload: WorkloadState) -> FileChange | None:
    """Return the next `status.fileChange`."""
    fingerprint = find_changed_fingerprint(workload)
    if not (fingerprint and isinstance(service, LLMService)) or is_repinnable(workload.revisions):
        return service.status.file_change
    return record_file_change(service, fingerprint, workload.revisions.rollout)


def record_file_change(
    service: LLMService, fingerprint: str, rollout: RolloutStatus | None
) -> FileChange | None:
    """Return the next `status.fileChange`, given that a pod found files with `fingerprint`."""
    previous, preflight = service.status.file_change, service.status.preflight
    if preflight is None or is_check_pending(service):
        return previous
    tried_fingerprints = _get_tried_fingerprints(get_file_change(service), rollout)
    is_checked = fingerprint in (preflight.fingerprint, preflight.base_fingerprint)
    has_failed = rollout and rollout.rolled_back and is_checked
    if has_failed or fingerprint in tried_fingerprints:
        return previous
    return FileChange(
        spec_digest=compute_spec_hash(service),
        fingerprint=fingerprint,
        earlier_fingerprints=tried_fingerprints[-_MAX_EARLIER_FINGERPRINTS:] or None,
        count=_get_next_count(previous),
        previous_check=preflight.since,
    )


def request_recheck(
    service: PartialLLMService, workload: WorkloadState, rollout: RolloutStatus | None
) -> FileChange | None:
    """Return a `status.fileChange` that repeats a preflight whose Job could not be scheduled.

    A node pool that scales from zero has no node for the Job until a model pod asks for one.
    """
    preflight, previous = service.status.preflight, service.status.file_change
    if not (preflight and preflight.recheck_when_scheduled and rollout):
        return None
    if not (isinstance(service, LLMService) and service.spec.preflight):
        return None
    spec_hash = compute_spec_hash(service)
    is_unchecked_version = (
        preflight.spec_hash == rollout.version == get_desired_version(service) == spec_hash
    )
    has_been_ready = rollout.version == rollout.ready_version or rollout.max_ready_replicas > 0
    if not is_unchecked_version or has_been_ready or rollout.rolled_back:
        return None
    if not any(map(get_node_name, workload.unready_pods)):
        return None
    return FileChange(spec_digest=spec_hash, count=_get_next_count(previous))


def request_uncached_version(
    service: PartialLLMService, workload: WorkloadState, diagnosis: Diagnosis
) -> FileChange | None:
    """Return a `status.fileChange` that drops the node cache, if `diagnosis` is caused by it."""
    if not (isinstance(service, LLMService) and is_node_cache_error(diagnosis, workload)):
        return None
    if has_node_cache_failed(service):  # the requested version is still in preflight
        return None
    return FileChange(
        spec_digest=compute_spec_hash(service),
        count=_get_next_count(service.status.file_change),
        node_cache_error=diagnosis.message,
    )


def can_roll_back(workload: WorkloadState) -> bool:
    """Return whether a version is available to roll back to.

    A version whose files were overwritten cannot start new pods, so it needs a ready one.
    """
    last_ready, running = (
        workload.revisions.last_ready_template,
        workload.revisions.desired_template,
    )
    if last_ready and running and are_files_overwritten(last_ready, running):
        return any(map(is_ready, workload.outdated_pods))
    return last_ready is not None


def _get_tried_fingerprints(change: FileChange | None, rollout: RolloutStatus | None) -> list[str]:
    """Return the fingerprints that must not start a version, oldest first.

    Nodes with different copies of a hostPath would otherwise start versions indefinitely.
    """
    if not (change and change.fingerprint):
        return []
    is_complete = rollout and rollout.version == rollout.ready_version
    earlier_fingerprints = [] if is_complete else change.earlier_fingerprints or []
    return [*earlier_fingerprints, change.fingerprint]


def _get_next_count(previous: FileChange | None) -> int:
    return previous.count + 1 if previous else 1
