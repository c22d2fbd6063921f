"""Finds the pods' evidence that the model files of their version have changed."""

from llm_core.model_files.file_record import parse_fingerprint_report
from llm_operator.diagnosis.containers import get_last_exit_time, get_mismatched_fingerprint
from llm_operator.kube.accessors import get_container_statuses
from llm_operator.kube.objects import Pod
from llm_operator.manifests.live_adapters import remove_adapter_list
from llm_operator.manifests.pinned_files import (
    VERIFIER_NAME,
    replace_fingerprint,
)
from llm_operator.state.revisions import Revisions
from llm_operator.state.workload import WorkloadState


def find_changed_fingerprint(workload: WorkloadState) -> str | None:
    """Return the latest fingerprint, if a pod exited because of it or the pods' reports differ."""
    if pods := list(filter(get_mismatched_fingerprint, workload.unready_pods)):
        return get_mismatched_fingerprint(max(pods, key=get_last_exit_time))
    current_pods = filter(workload.is_current, workload.active_pods)
    reports = sorted(filter(None, map(_get_timed_report, current_pods)))
    return reports[-1][1] if len({fingerprint for _, fingerprint in reports}) > 1 else None


def is_repinnable(revisions: Revisions) -> bool:
    """Return whether a rollback restored a version with another spec than the failed one's.

    If the two differ only in their files, changed files are a new attempt at the current spec.
    """
    rollout, restored = revisions.rollout, revisions.last_ready_template
    if not (rollout and rollout.rolled_back and restored):
        return False
    failed = revisions.templates[rollout.version]
    restored_pod, failed_pod = (
        remove_adapter_list(replace_fingerprint(template, "")) for template in (restored, failed)
    )
    return restored_pod != failed_pod


def _get_timed_report(pod: Pod) -> tuple[str, str] | None:
    """Return the time and the fingerprint that the init container of `pod` reported."""
    for container in get_container_statuses(pod):
        if container.get("name") == VERIFIER_NAME:
            state = container.get("state", {}).get("terminated", {})
            if fingerprint := parse_fingerprint_report(state.get("message", "")):
                return state.get("finishedAt") or "", fingerprint
    return None
