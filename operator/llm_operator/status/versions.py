"""Builds `status.versions`, which compares a canary with the stable version."""

from llm_core.contracts.canary import LATENCY_MEASURES, compare_latency
from llm_operator.api.status import RolloutStatus, VersionStatus
from llm_operator.rollout.canary_analysis import to_percent
from llm_operator.state.canary import CanaryTraffic
from llm_operator.state.workload import WorkloadState
from llm_operator.status.serving import get_model_label


def build_version_statuses(
    rollout: RolloutStatus | None,
    traffic: CanaryTraffic,
    models: tuple[str, str],
    ready_counts: tuple[int | None, int | None] = (None, None),
) -> list[VersionStatus] | None:
    """Return None without a canary. `models` and `ready_counts` have the stable version first."""
    if not (rollout and rollout.canary and rollout.ready_version):
        return None
    latency_percent = {
        measure: to_percent(comparison)
        for measure in LATENCY_MEASURES
        if (comparison := compare_latency(traffic.stable, traffic.canary, measure))
    }
    return [
        VersionStatus(
            version=rollout.ready_version,
            role="Stable",
            model=models[0],
            weight=100 - rollout.canary.weight,
            ready_replicas=ready_counts[0],
            requests=traffic.stable.requests,
            errors=traffic.stable.errors,
        ),
        VersionStatus(
            version=rollout.version,
            role="Canary",
            model=models[1],
            weight=rollout.canary.weight,
            ready_replicas=ready_counts[1],
            requests=traffic.canary.requests,
            errors=traffic.canary.errors,
            latency_percent=latency_percent or None,
        ),
    ]


def build_workload_versions(
    rollout: RolloutStatus | None, traffic: CanaryTraffic | None, workload: WorkloadState
) -> list[VersionStatus] | None:
    stable, canary = workload.revisions.last_ready_template, workload.revisions.desired_template
    if not (traffic and stable and canary):
        return None
    canary_count = workload.updated_ready_count
    return build_version_statuses(
        rollout,
        traffic,
        (get_model_label(stable), get_model_label(canary)),
        (len(workload.ready_replicas) - canary_count, canary_count),
    )
