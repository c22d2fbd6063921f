"""Starts and evaluates the canary of a service that has its own pods."""

import copy
import math
from dataclasses import dataclass
from typing import cast

from llm_core.contracts.canary import LATENCY_MEASURES
from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.api.status import CanaryStatus
from llm_operator.diagnosis.result import Diagnosis
from llm_operator.errors import SpecError
from llm_operator.kube.accessors import has_labels
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.canary import build_canary_route
from llm_operator.manifests.containers import API_KEYS_VOLUME_NAME
from llm_operator.manifests.live_adapters import remove_adapter_list
from llm_operator.manifests.metadata import VERSION_LABEL
from llm_operator.manifests.pinned_files import are_files_overwritten
from llm_operator.manifests.spec_hash import get_node_count
from llm_operator.rollout.canary_steps import (
    CanaryObservation,
    advance_step,
    find_regression,
    start_canary,
    update_weight,
)
from llm_operator.rollout.canary_workload import count_step_replicas
from llm_operator.rollout.history import FIELDS_WITH_API_KEYS, remove_api_key_items
from llm_operator.state.canary import CanaryTraffic, read_canary_traffic
from llm_operator.state.revisions import Revisions
from llm_operator.state.routers import RouterState
from llm_operator.state.workload import WorkloadState


@dataclass(frozen=True)
class CanaryDecision:
    status: CanaryStatus
    traffic: CanaryTraffic
    regression: Diagnosis | None
    is_awaiting_step_end: bool
    """Whether the step has its replicas, so that no progress deadline applies."""


def validate_stable_version(service: LLMService, stored: Revisions) -> None:
    """Raise SpecError if a canary cannot run beside the last ready version."""
    stable = stored.last_ready_template
    if service.spec.rollout.canary and stable and get_node_count(stable) > 1:
        raise SpecError(
            "spec.rollout.canary: the serving version has nodes above 1, which a canary does not "
            "support; remove rollout.canary for this change"
        )


def add_canary(service: LLMService, previous: Revisions, started: Revisions) -> Revisions:
    """Give the rollout that `started` begins a canary, if the spec asks for one."""
    rollout, stable, new = started.rollout, started.last_ready_template, started.desired_template
    if not (rollout and previous.rollout and stable and new) or new is stable:
        return started
    is_same_version = previous.rollout.version == rollout.version
    if is_same_version and not previous.rollout.rolled_back:  # only the strategy changed
        canary = previous.rollout.canary
    elif service.spec.rollout.canary is None or are_files_overwritten(stable, new):
        return started  # without its files, the stable version could start no pod
    elif _is_key_change_only(stable, new):
        return started  # requests with a revoked key would roll its revocation back
    elif not has_labels(new, {VERSION_LABEL: rollout.version}):
        raise SpecError(
            "spec.rollout.canary: this version was created without a canary; run `llmservice "
            "restart` to create it again"
        )
    else:
        canary = start_canary(service, rollout.version)
    return Revisions(started.templates, rollout.model_copy(update={"canary": canary}))


def _is_key_change_only(stable: PodTemplate, new: PodTemplate) -> bool:
    stable_pod, new_pod = (
        remove_adapter_list(cast("KubeObject", template["spec"])) for template in (stable, new)
    )
    return stable_pod != new_pod and _remove_api_keys(stable_pod) == _remove_api_keys(new_pod)


def _remove_api_keys(pod: KubeObject) -> KubeObject:
    """Return a copy of the pod spec without its API keys and the name of their Secret."""
    pod = copy.deepcopy(pod)
    pod["volumes"] = [item for item in pod["volumes"] if item["name"] != API_KEYS_VOLUME_NAME]
    for container in (*pod.get("initContainers", []), *pod["containers"]):
        for name in FIELDS_WITH_API_KEYS:
            container[name] = remove_api_key_items(container.get(name, []))
    return pod


def evaluate_canary(
    service: PartialLLMService, workload: WorkloadState, routers: RouterState, *, is_blocked: bool
) -> CanaryDecision | None:
    """With `is_blocked`, the spec may describe another version, so no step ends."""
    rollout, now = workload.revisions.rollout, workload.now
    if not (rollout and rollout.canary and (route := build_canary_route(rollout))):
        return None
    ready_count = workload.updated_ready_count if workload.desired_replicas else 0
    observation = CanaryObservation(
        traffic=read_canary_traffic(route, routers),
        capacity_percent=math.ceil(100 * ready_count / max(1, len(workload.ready_replicas))),
        are_replicas_ready=ready_count >= max(1, count_step_replicas(workload)),
        latency_measures=LATENCY_MEASURES,
    )
    canary = update_weight(rollout.canary, observation)
    if isinstance(service, LLMService) and not is_blocked:
        canary = advance_step(service, canary, observation, now)
    return CanaryDecision(
        canary,
        observation.traffic,
        find_regression(service, rollout.canary, observation, now),
        is_awaiting_step_end=workload.revisions.is_canary_stepping
        and observation.are_replicas_ready,
    )
