"""Divides a service's replicas between its main Deployment and a canary Deployment.

During the steps, the main Deployment keeps the stable version. At the promotion it takes the new
one, and then takes over the canary Deployment's replicas one at a time. Both together never have
more pods than the rollout's strategy allows, except that a canary always needs two.
"""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from llm_core.contracts.canary import CanaryRoute
from llm_operator.api.spec import RolloutStrategy
from llm_operator.kube.accessors import get_node_name, has_labels, is_ready
from llm_operator.kube.objects import Pod, PodTemplate
from llm_operator.manifests.canary import build_canary_route
from llm_operator.manifests.metadata import CANARY_LABEL
from llm_operator.manifests.spec_hash import get_spec_hash
from llm_operator.state.canary import read_canary_traffic, read_live_canary_route
from llm_operator.state.routers import RouterState
from llm_operator.state.workload import WorkloadState


@dataclass(frozen=True)
class ReplicaSplit:
    main_template: PodTemplate | None
    main_replicas: int
    is_main_in_place: bool = False
    """Whether the main Deployment must not surge, even if the rollout may."""
    canary_template: PodTemplate | None = None
    """None if there is to be no canary Deployment."""
    canary_replicas: int = 0


def select_canary_route(workload: WorkloadState, routers: RouterState) -> CanaryRoute | None:
    """Return the route to publish.

    Routers take every pod that the route does not name for a stable one. So an abandoned canary
    keeps the route, with weight 0, until its pods are gone.
    """
    revisions, live_route = workload.revisions, read_live_canary_route(routers)
    templates = filter(None, (revisions.desired_template, revisions.last_ready_template))
    running = (*workload.active_pods, *workload.draining_pods, *workload.observed.pod_templates)
    abandoned_versions = set(map(get_spec_hash, running)) - set(map(get_spec_hash, templates))
    if live_route and live_route.canary_version in abandoned_versions:
        return replace(live_route, weight=0)
    return build_canary_route(revisions.rollout)


def split_replicas(workload: WorkloadState, routers: RouterState) -> ReplicaSplit:
    revisions, live = workload.revisions, workload.canary_deployment
    is_stepping, rollout = revisions.is_canary_stepping, revisions.rollout
    main_template = revisions.last_ready_template if is_stepping else revisions.desired_template
    if not (rollout and main_template and (is_stepping or live)):
        return ReplicaSplit(main_template, workload.desired_replicas)

    version = get_spec_hash(live["spec"]["template"]) if live else rollout.version
    live_replicas = live["spec"]["replicas"] if live else 0
    is_active, pod_budget = is_stepping and version == rollout.version, _get_pod_budget(workload)
    if is_active:
        replicas = _count_active_replicas(workload, routers, live_replicas)
    else:
        # The spare capacity that the strategy allows may never have been available.
        live_main_replicas = workload.deployment["spec"]["replicas"] if workload.deployment else 0
        held_count = max(live_main_replicas + live_replicas, workload.desired_replicas)
        pod_budget = min(pod_budget, held_count)
        replicas = _count_remaining_replicas(workload, main_template, version, pod_budget)
    return ReplicaSplit(
        main_template,
        _count_main_replicas(workload, pod_budget - replicas),
        # During the steps it can only be reverting pods, and a blocked surge would go undetected.
        is_main_in_place=bool(replicas and not is_active)
        or (is_stepping and rollout.strategy != RolloutStrategy.SURGE),
        canary_template=revisions.templates.get(version or "") if is_active or replicas else None,
        canary_replicas=replicas,
    )


def count_step_replicas(workload: WorkloadState) -> int:
    """Return the canary replicas for the current step. The stable version keeps at least one."""
    rollout, pod_budget = workload.revisions.rollout, _get_pod_budget(workload)
    if not (rollout and rollout.canary and workload.desired_replicas):
        return 0
    return min(max(math.ceil(pod_budget * rollout.canary.target_weight / 100), 1), pod_budget - 1)


def _get_pod_budget(workload: WorkloadState) -> int:
    rollout = workload.revisions.rollout
    return max(2, workload.desired_replicas + (0 if rollout and rollout.in_place else 1))


def _count_main_replicas(workload: WorkloadState, available_count: int) -> int:
    return min(workload.desired_replicas, max(1, available_count))


def _count_active_replicas(
    workload: WorkloadState, routers: RouterState, live_replicas: int
) -> int:
    """Grow the canary by one replica at a time, as a rolling update does."""
    if not (live_replicas or _can_start_canary(workload, routers)):
        return 0
    return min(count_step_replicas(workload), max(live_replicas, workload.updated_ready_count + 1))


def _can_start_canary(workload: WorkloadState, routers: RouterState) -> bool:
    """Require the route on every router, and a stable pod that has the first claim on a GPU."""
    route, pods = build_canary_route(workload.revisions.rollout), workload.outdated_pods
    return (
        route is not None
        and read_canary_traffic(route, routers).is_route_applied
        and all(get_spec_hash(pod) == route.stable_version for pod in pods)
        and any(get_node_name(pod) or is_ready(pod) for pod in pods)
    )


def _count_remaining_replicas(
    workload: WorkloadState, main_template: PodTemplate, version: str | None, pod_budget: int
) -> int:
    """Return the replicas to keep in the Deployment of a promoted or abandoned canary `version`."""
    live = workload.canary_deployment
    if not (live and workload.desired_replicas):
        return 0
    ready_pods = [pods[0] for pods in workload.ready_replicas]
    main_pods = [pod for pod in ready_pods if not has_labels(pod, CANARY_LABEL)]
    replicas = min(live["spec"]["replicas"], len(ready_pods) - len(main_pods))
    if version != get_spec_hash(main_template):
        return 0 if main_pods else replicas  # they are better than no replica
    required_count = _count_main_replicas(workload, pod_budget - replicas)
    is_main_updated = _count_pods(main_pods, version) >= required_count
    return max(0, replicas - 1) if is_main_updated else replicas


def _count_pods(pods: list[Pod], version: str | None) -> int:
    return sum(get_spec_hash(pod) == version for pod in pods)
