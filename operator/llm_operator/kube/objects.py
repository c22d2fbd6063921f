"""Static types for the fields of Kubernetes objects that the operator reads.

At run time the objects are the API's plain JSON, and nothing is validated. Every key is optional,
since the API server omits empty fields; the types exist so that mypy rejects a misspelled key.
"""

from typing import TypedDict

from llm_operator.kube.kinds import KubeObject


class OwnerReference(TypedDict, total=False):
    kind: str
    name: str
    uid: str


class Metadata(TypedDict, total=False):
    name: str
    namespace: str
    uid: str
    resourceVersion: str
    generation: int
    creationTimestamp: str
    deletionTimestamp: str
    deletionGracePeriodSeconds: int
    labels: dict[str, str]
    annotations: dict[str, str]
    ownerReferences: list[OwnerReference]
    managedFields: list[KubeObject]


class Resource(TypedDict, total=False):
    """An object of any kind."""

    apiVersion: str
    kind: str
    metadata: Metadata


class Explanation(TypedDict, total=False):
    reason: str
    message: str


class ObjectCondition(Explanation, total=False):
    type: str
    status: str
    lastTransitionTime: str


class ObjectStatus(TypedDict, total=False):
    observedGeneration: int
    conditions: list[ObjectCondition]


class VolumeMount(TypedDict, total=False):
    name: str
    mountPath: str
    subPath: str


class ContainerResources(TypedDict, total=False):
    requests: dict[str, str | int]
    limits: dict[str, str | int]


class Container(TypedDict, total=False):
    image: str
    command: list[str]
    args: list[str]
    env: list[KubeObject]
    ports: list[KubeObject]
    resources: ContainerResources
    volumeMounts: list[VolumeMount]


class ClaimVolumeSource(TypedDict, total=False):
    claimName: str


class Volume(TypedDict, total=False):
    name: str
    persistentVolumeClaim: ClaimVolumeSource


class NodeSelectorRequirement(TypedDict, total=False):
    key: str
    operator: str
    values: list[str]


class NodeSelectorTerm(TypedDict, total=False):
    matchExpressions: list[NodeSelectorRequirement]
    matchFields: list[NodeSelectorRequirement]


class NodeSelector(TypedDict, total=False):
    nodeSelectorTerms: list[NodeSelectorTerm]


class NodeAffinity(TypedDict, total=False):
    requiredDuringSchedulingIgnoredDuringExecution: NodeSelector


class Affinity(TypedDict, total=False):
    nodeAffinity: NodeAffinity


class PodSpec(TypedDict, total=False):
    nodeName: str
    nodeSelector: dict[str, str]
    affinity: Affinity
    initContainers: list[Container]
    containers: list[Container]
    volumes: list[Volume]


class Termination(Explanation, total=False):
    exitCode: int
    finishedAt: str


class ContainerState(TypedDict, total=False):
    waiting: Explanation
    terminated: Termination


class ContainerStatus(TypedDict, total=False):
    name: str
    image: str
    ready: bool
    restartCount: int
    state: ContainerState
    lastState: ContainerState


class PodStatus(ObjectStatus, Explanation, total=False):
    phase: str
    podIPs: list[dict[str, str]]
    initContainerStatuses: list[ContainerStatus]
    containerStatuses: list[ContainerStatus]


class Pod(Resource, total=False):
    spec: PodSpec
    status: PodStatus


type PodTemplate = Pod
"""A template has no status, and is otherwise read by the same functions as a pod."""


class LabelSelector(TypedDict, total=False):
    matchLabels: dict[str, str]


class WorkloadControllerSpec(TypedDict, total=False):
    replicas: int
    selector: LabelSelector
    template: PodTemplate


class WorkloadController(Resource, total=False):
    """A Deployment or a StatefulSet."""

    spec: WorkloadControllerSpec
    status: ObjectStatus


class ControllerRevision(Resource, total=False):
    data: PodTemplate


class ConfigMap(Resource, total=False):
    data: dict[str, str]


class ServiceSpec(TypedDict, total=False):
    type: str
    selector: dict[str, str]


class Service(Resource, total=False):
    spec: ServiceSpec


class NodeStatus(TypedDict, total=False):
    allocatable: dict[str, str]


class Node(Resource, total=False):
    status: NodeStatus


class Event(Resource, Explanation, total=False):
    pass


class ClaimSpec(TypedDict, total=False):
    accessModes: list[str]


class PersistentVolumeClaim(Resource, total=False):
    spec: ClaimSpec


class ClaimReference(TypedDict, total=False):
    name: str
    namespace: str


class PersistentVolumeSpec(TypedDict, total=False):
    claimRef: ClaimReference
    persistentVolumeReclaimPolicy: str


class PersistentVolumeStatus(TypedDict, total=False):
    phase: str


class PersistentVolume(Resource, total=False):
    spec: PersistentVolumeSpec
    status: PersistentVolumeStatus


class LeaseSpec(TypedDict, total=False):
    holderIdentity: str


# For the functions that also take untyped JSON, such as a manifest that is being built.
type AnyResource = Resource | KubeObject
type AnyPod = Pod | KubeObject
