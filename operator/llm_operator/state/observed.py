"""The snapshot of the cluster that one reconcile uses for planning and status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from typing import cast

from llm_operator.api.llmservice import ObjectMeta
from llm_operator.api.status import PodDownload
from llm_operator.kube.accessors import get_creation_time, get_name, is_terminated, is_terminating
from llm_operator.kube.kinds import (
    CHILD_KINDS,
    CONTROLLER_REVISION,
    DEPLOYMENT,
    POD,
    STATEFUL_SET,
    Kind,
)
from llm_operator.kube.objects import (
    ControllerRevision,
    Event,
    Node,
    PersistentVolumeClaim,
    Pod,
    PodTemplate,
    Resource,
    WorkloadController,
)
from llm_operator.manifests.metadata import (
    CANARY_LABEL,
    COMPONENT_LABEL,
    MODEL_COMPONENT,
    is_owned_by,
)

_MAX_CLOCK_SKEW = timedelta(seconds=10)  # between API servers


@dataclass(frozen=True)
class ClusterContext:
    """Cluster state that no watch covers. Each field is fetched only when it is needed."""

    nodes: Sequence[Node] | None = None
    """None if they are not needed, or if the operator is not permitted to list them."""
    free_gpus: Mapping[str, int] = field(default_factory=dict)
    """Free GPUs by node name, for the nodes that run this service's pods."""
    events: Mapping[str, Event] = field(default_factory=dict)
    """The latest Event of a pod or StatefulSet that is stuck, by its UID."""
    claim: PersistentVolumeClaim | None = None
    """The PersistentVolumeClaim that a `pvc` source references."""
    pods_using_claim: Sequence[Pod] = ()
    """All pods that use `claim`, if only one node can mount it."""
    downloads: Sequence[PodDownload] = ()
    """The progress of the model pods whose download container is running."""
    has_cfs_driver: bool = False
    is_namespace_restricted: bool = False
    """Whether the namespace enforces the restricted Pod Security level."""
    namespace_uid: str | None = None
    """Set if the service may need the node cache's volumes, and the operator can create them."""
    has_serverless_nodes: bool = False


@dataclass(frozen=True)
class ObservedState:
    children: Sequence[Resource] = ()
    """The objects that the service owns."""
    pods: Sequence[Pod] = ()
    """Model, router and preflight pods."""
    cluster: ClusterContext = field(default_factory=ClusterContext)
    has_gateway_api: bool = True
    """Whether the cluster serves HTTPRoutes. Checked only for a service with `httpRoute`."""

    def get_children(self, kind: Kind) -> list[Resource]:
        return [child for child in self.children if child["kind"] == kind.name]

    def find_child(self, kind: Kind, name: str) -> Resource | None:
        active_children = (child for child in self.get_children(kind) if not is_terminating(child))
        return next((child for child in active_children if get_name(child) == name), None)

    def get_deployment(
        self, component: str, *, is_canary: bool = False
    ) -> WorkloadController | None:
        """Find the Deployment of `component` by its selector, which is immutable unlike labels."""
        for deployment in cast("list[WorkloadController]", self.get_children(DEPLOYMENT)):
            selector = deployment["spec"]["selector"]["matchLabels"]
            has_canary_label = CANARY_LABEL.items() <= selector.items()
            if selector.get(COMPONENT_LABEL) == component and has_canary_label == is_canary:
                return deployment
        return None

    def get_pods(self, component: str) -> list[Pod]:
        return [
            pod
            for pod in self.pods
            if pod["metadata"]["labels"].get(COMPONENT_LABEL) == component
            and not is_terminated(pod)
        ]

    @property
    def stateful_sets(self) -> list[WorkloadController]:
        return cast("list[WorkloadController]", self.get_children(STATEFUL_SET))

    @property
    def controller_revisions(self) -> list[ControllerRevision]:
        return cast("list[ControllerRevision]", self.get_children(CONTROLLER_REVISION))

    @property
    def workload_controllers(self) -> list[WorkloadController]:
        """The model's Deployments and StatefulSets."""
        main = self.get_deployment(MODEL_COMPONENT)
        canary = self.get_deployment(MODEL_COMPONENT, is_canary=True)
        return [*filter(None, [canary, main]), *self.stateful_sets]

    @property
    def pod_templates(self) -> list[PodTemplate]:
        """The current pod templates of the workload controllers."""
        return [controller["spec"]["template"] for controller in self.workload_controllers]


def build_observed_state(
    service: ObjectMeta, objects_by_kind: dict[Kind, list[Resource]], resource: Resource
) -> ObservedState:
    """Exclude pods older than the service: they belong to a deleted one of the same name."""
    earliest_creation_time = get_creation_time(resource) - _MAX_CLOCK_SKEW
    children = (child for kind in CHILD_KINDS for child in objects_by_kind.get(kind, []))
    return ObservedState(
        children=[child for child in children if is_owned_by(child, service)],
        pods=[
            pod
            for pod in cast("list[Pod]", objects_by_kind.get(POD, []))
            if get_creation_time(pod) >= earliest_creation_time
        ],
    )
