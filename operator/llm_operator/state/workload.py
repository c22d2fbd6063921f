"""The state of a service's Deployment or StatefulSets, and of their pods."""

from dataclasses import dataclass
from datetime import datetime
from functools import cached_property

from llm_operator.api.router import AutoscalingSpec
from llm_operator.config import GpuConfig
from llm_operator.kube.accessors import (
    get_node_name,
    has_labels,
    is_past_grace_period,
    is_ready,
    is_terminating,
)
from llm_operator.kube.objects import Pod, PodTemplate, WorkloadController
from llm_operator.manifests.metadata import CANARY_LABEL, MODEL_COMPONENT, get_manifest_hash
from llm_operator.manifests.workload import GROUP_LABEL
from llm_operator.state.groups import PodGroup, build_pod_groups
from llm_operator.state.observed import ObservedState
from llm_operator.state.revisions import KUBECTL_RESTART_ANNOTATION, Revisions


@dataclass(frozen=True)
class WorkloadState:
    observed: ObservedState
    revisions: Revisions
    desired_replicas: int
    """A replica is one pod, or one multi-node group."""
    gpu_config: GpuConfig
    now: datetime
    autoscaling: AutoscalingSpec | None = None
    has_demand: bool = False
    """Whether the routers have reported a request within autoscaling.idleSeconds."""
    is_trial: bool = False
    """Whether the service is scaled to zero, and runs one replica only to test a new version."""

    @property
    def is_idle_and_unscheduled(self) -> bool:
        """Whether minReplicas is 0, there is no demand, and no replica is scheduled."""
        may_be_zero = self.autoscaling is not None and self.autoscaling.min_replicas == 0
        return may_be_zero and not (self.has_demand or self.scheduled_replica_count)

    @property
    def replicas_field_path(self) -> str:
        """The spec field that limits the replica count."""
        return "spec.autoscaling.maxReplicas" if self.autoscaling else "spec.replicas"

    @property
    def has_been_ready(self) -> bool:
        """Whether the desired version has ever been ready."""
        return self.revisions.desired_template is self.revisions.last_ready_template

    @property
    def is_template_applied(self) -> bool:
        """Whether a workload controller has the desired template."""
        return any(map(self._has_desired_template, self.observed.pod_templates))

    @property
    def has_group_pods(self) -> bool:
        return any(map(_is_in_group, self.pods))

    @cached_property
    def deployment(self) -> WorkloadController | None:
        return self.observed.get_deployment(MODEL_COMPONENT)

    @cached_property
    def canary_deployment(self) -> WorkloadController | None:
        return self.observed.get_deployment(MODEL_COMPONENT, is_canary=True)

    @cached_property
    def groups(self) -> list[PodGroup]:
        return build_pod_groups(self.observed.stateful_sets, self.pods)

    @cached_property
    def pods(self) -> list[Pod]:
        return self.observed.get_pods(MODEL_COMPONENT)

    @cached_property
    def active_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not is_terminating(pod)]

    @property
    def draining_pods(self) -> list[Pod]:
        """Terminating pods within their grace period, which still hold their GPUs."""
        return [
            pod
            for pod in self.pods
            if is_terminating(pod) and not is_past_grace_period(pod, self.now)
        ]

    @property
    def outdated_pods(self) -> list[Pod]:
        return [pod for pod in self.active_pods if not self.is_current(pod)]

    @cached_property
    def unready_pods(self) -> list[Pod]:
        """Current pods that are not ready."""
        return [pod for pod in self.active_pods if self.is_current(pod) and not is_ready(pod)]

    @property
    def replica_count(self) -> int:
        return len(self._single_node_pods) + sum(bool(group.active_pods) for group in self.groups)

    @property
    def scheduled_replica_count(self) -> int:
        """Scheduled replicas, counting gaps in the ordinals: scale-down removes the last group."""
        ordinals = (ordinal for ordinal, group in enumerate(self.groups, 1) if group.is_scheduled)
        single_node_count = sum(
            bool(get_node_name(pod)) or is_ready(pod) for pod in self._single_node_pods
        )
        return single_node_count + max(ordinals, default=0)

    @property
    def has_loading_replica(self) -> bool:
        """Whether an up-to-date replica is fully scheduled but not ready yet."""
        scheduled_groups = {group.name for group in self.groups if group.is_scheduled}
        return any(
            pod["metadata"]["labels"][GROUP_LABEL] in scheduled_groups
            if _is_in_group(pod)
            else get_node_name(pod)
            for pod in self.unready_pods
        )

    @cached_property
    def ready_replicas(self) -> list[list[Pod]]:
        """The pods of each ready replica, of any version."""
        single_node_replicas = [[pod] for pod in self._single_node_pods if is_ready(pod)]
        return single_node_replicas + [group.pods for group in self.groups if group.is_ready]

    @property
    def updated_ready_count(self) -> int:
        return sum(all(map(self.is_current, pods)) for pods in self.ready_replicas)

    @property
    def is_rollout_complete(self) -> bool:
        """Whether the desired version has a ready replica, and no outdated pod is active."""
        if self.revisions.is_canary_stepping:  # even while the stable version has no pod
            return False
        return bool(self.updated_ready_count) and not self.outdated_pods

    @property
    def serving_template(self) -> PodTemplate | None:
        """The last ready template while an outdated pod is ready, otherwise the desired one."""
        has_ready_outdated_pod = any(map(is_ready, self.outdated_pods))
        return (
            self.revisions.last_ready_template if has_ready_outdated_pod else None
        ) or self.revisions.desired_template

    def is_current(self, pod: Pod) -> bool:
        """Return whether `pod` has the desired template and the latest `kubectl` restart."""
        if not self._has_desired_template(pod):
            return False
        if self.deployment is None or _is_in_group(pod) or has_labels(pod, CANARY_LABEL):
            return True
        return _get_restart_annotation(pod) == _get_restart_annotation(
            self.deployment["spec"]["template"]
        )

    @property
    def _single_node_pods(self) -> list[Pod]:
        return [pod for pod in self.active_pods if not _is_in_group(pod)]

    def _has_desired_template(self, pod: Pod) -> bool:
        desired_template = self.revisions.desired_template
        return desired_template is not None and get_manifest_hash(pod) == get_manifest_hash(
            desired_template
        )


def _is_in_group(pod: Pod) -> bool:
    return GROUP_LABEL in pod["metadata"]["labels"]


def _get_restart_annotation(pod: Pod) -> object:
    return pod["metadata"].get("annotations", {}).get(KUBECTL_RESTART_ANNOTATION)
