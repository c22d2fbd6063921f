"""The state of a multi-node group, which is ready only while all of its ranks are."""

from dataclasses import dataclass

from llm_operator.kube.accessors import (
    get_name,
    get_node_name,
    is_ready,
    is_terminating,
)
from llm_operator.kube.objects import Pod, Resource, WorkloadController
from llm_operator.manifests.metadata import get_manifest_hash
from llm_operator.manifests.workload import GROUP_LABEL


@dataclass(frozen=True)
class PodGroup:
    stateful_set: WorkloadController
    pods: list[Pod]

    @property
    def name(self) -> str:
        return get_name(self.stateful_set)

    @property
    def size(self) -> int:
        return int(self.stateful_set["spec"]["replicas"])

    @property
    def active_pods(self) -> list[Pod]:
        return [pod for pod in self.pods if not is_terminating(pod)]

    @property
    def is_ready(self) -> bool:
        return sum(map(is_ready, self.active_pods)) == self.size == len(self.pods)

    @property
    def is_scheduled(self) -> bool:
        return (
            self.is_ready or sum(bool(get_node_name(pod)) for pod in self.active_pods) == self.size
        )

    @property
    def is_generation_observed(self) -> bool:
        """Whether the controller has seen the spec. If not, it may recreate outdated pods."""
        observed_generation: int = self.stateful_set.get("status", {}).get("observedGeneration", 0)
        generation: int = self.stateful_set["metadata"]["generation"]
        return observed_generation >= generation

    @property
    def is_current(self) -> bool:
        template_hash = get_manifest_hash(self.stateful_set["spec"]["template"])
        return self.is_generation_observed and all(
            get_manifest_hash(pod) == template_hash for pod in self.active_pods
        )


def build_pod_groups(stateful_sets: list[WorkloadController], pods: list[Pod]) -> list[PodGroup]:
    def get_members(name: str) -> list[Pod]:
        members = (pod for pod in pods if pod["metadata"]["labels"].get(GROUP_LABEL) == name)
        return sorted(members, key=_get_ordinal_sort_key)

    return [
        PodGroup(stateful_set, get_members(get_name(stateful_set)))
        for stateful_set in sorted(stateful_sets, key=_get_ordinal_sort_key)
    ]


def _get_ordinal_sort_key(live: Resource) -> tuple[int, str]:
    """Return a key that sorts NAME-9 before NAME-10."""
    return len(get_name(live)), get_name(live)
