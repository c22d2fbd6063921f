"""Detects that the cluster does not let a version use the node cache."""

import re
from datetime import datetime, timedelta

from llm_operator.diagnosis.result import STARTING_REASON, Diagnosis, build_starting_diagnosis
from llm_operator.kube.accessors import get_name, get_transition_time
from llm_operator.kube.objects import Pod
from llm_operator.manifests.node_cache import NODE_CACHE_NAME, uses_node_cache
from llm_operator.state.workload import WorkloadState

MOUNT_TIMEOUT = timedelta(seconds=60)
"""On a new node, the cache's second volume fails to mount until the first has been set up."""

# What admission says about the cache's objects, its sidecar's resources or its fsGroup.
_CACHE_ERROR_PATTERN = re.compile(f"{NODE_CACHE_NAME}|fsGroup|per Container")
_REJECTION_REASONS = ("PodsRefused", "Refused")


def is_node_cache_error(diagnosis: Diagnosis, workload: WorkloadState) -> bool:
    """Return whether `diagnosis` is a lasting failure that a version without the cache avoids."""
    template = workload.revisions.desired_template
    if not (template and uses_node_cache(template)):
        return False
    has_mount_timed_out = diagnosis.reason == "VolumeNotMounted" and any(
        _is_past_mount_timeout(pod, workload.now) for pod in workload.unready_pods
    )
    is_lasting = has_mount_timed_out or diagnosis.reason in _REJECTION_REASONS
    return is_lasting and bool(_CACHE_ERROR_PATTERN.search(diagnosis.message))


def check_pending_cache_mount(pod: Pod, mount_error: str, now: datetime) -> Diagnosis | None:
    """Return a diagnosis that is not a failure, if a retry may still fix `mount_error`."""
    if NODE_CACHE_NAME not in mount_error or _is_past_mount_timeout(pod, now):
        return None
    return build_starting_diagnosis(
        STARTING_REASON, f"Pod {get_name(pod)} waits for the node cache to be mounted."
    )


def _is_past_mount_timeout(pod: Pod, now: datetime) -> bool:
    return now - get_transition_time(pod, "PodScheduled") >= MOUNT_TIMEOUT
