"""Checks the changed files of a version that a rollback restored, and pins it to them.

The spec describes the failed version, so the Job and the new revision derive from the stored
template. The Job checks that the files are complete, and does not size them.
"""

from dataclasses import dataclass
from datetime import timedelta
from typing import cast

from llm_operator.api.llmservice import LLMService
from llm_operator.api.status import RolloutStatus
from llm_operator.config import OperatorConfig
from llm_operator.diagnosis.file_changes import find_changed_fingerprint, is_repinnable
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.metadata import build_child_name, compute_hash
from llm_operator.manifests.pinned_files import get_checked_directories, replace_fingerprint
from llm_operator.manifests.spec_hash import derive_template
from llm_operator.preflight.attempt import find_job_attempt
from llm_operator.preflight.job import build_files_job
from llm_operator.state.revisions import Revisions
from llm_operator.state.workload import WorkloadState

_RETRY_DELAY = timedelta(seconds=30)
_MAX_REPINNED_FINGERPRINTS = 32


@dataclass(frozen=True)
class RepinDecision:
    revisions: Revisions
    job: KubeObject | None = None
    retry_after: float | None = None


def repin_restored_version(
    service: LLMService, config: OperatorConfig, workload: WorkloadState
) -> RepinDecision:
    revisions, now = workload.revisions, workload.now
    rollout, template = revisions.rollout, revisions.last_ready_template
    if not (rollout and rollout.rolled_back and template):
        return RepinDecision(revisions)
    fingerprint = find_changed_fingerprint(workload)
    if not (fingerprint and is_repinnable(revisions)):
        return RepinDecision(_clear_repinned_fingerprints(rollout, workload))
    # Nodes with different copies of a hostPath would otherwise start revisions indefinitely.
    if fingerprint in (rollout.repinned_fingerprints or ()):
        return RepinDecision(revisions)

    version = compute_hash([rollout.ready_version, fingerprint])
    if service.spec.preflight and get_checked_directories(template):
        name = build_child_name(service.metadata, f"check-{version[:8]}")
        attempt = find_job_attempt(name, workload.observed, now)
        is_rejected = attempt.report is not None and attempt.report.fits is False
        # A finished Job is kept until the next retry. One that cannot run blocks nothing.
        next_check_time = attempt.end_time + (_RETRY_DELAY if is_rejected else timedelta())
        if next_check_time > now and (is_rejected or not attempt.report):
            job = build_files_job(service, config, workload.observed, template, name)
            return RepinDecision(revisions, job, (next_check_time - now).total_seconds())
        if is_rejected:
            return RepinDecision(revisions, retry_after=1)
        checked_fingerprint = attempt.report and attempt.report.fingerprint
    else:
        checked_fingerprint = None

    pod = replace_fingerprint(template, checked_fingerprint or fingerprint)
    repinned = derive_template(cast("PodTemplate", {**template, "spec": pod}), version)
    fingerprints = [*(rollout.repinned_fingerprints or ()), fingerprint]
    changes = {
        "ready_version": version,
        "repinned_fingerprints": fingerprints[-_MAX_REPINNED_FINGERPRINTS:],
    }
    return RepinDecision(
        Revisions({**revisions.templates, version: repinned}, rollout.model_copy(update=changes))
    )


def _clear_repinned_fingerprints(rollout: RolloutStatus, workload: WorkloadState) -> Revisions:
    """Allow earlier files to return, once every pod has loaded the current ones."""
    if workload.is_rollout_complete and not workload.unready_pods:
        rollout = rollout.model_copy(update={"repinned_fingerprints": None})
    return Revisions(workload.revisions.templates, rollout)
