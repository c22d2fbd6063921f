"""The Kubernetes kinds that the operator handles, and their API paths."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

KubeObject = dict[str, Any]
"""A Kubernetes object, or a part of one, as the API's JSON."""


class ObjectKey(NamedTuple):
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


@dataclass(frozen=True)
class Kind:
    name: str
    plural: str
    group: str = ""
    version: str = "v1"
    namespaced: bool = True

    @property
    def api_version(self) -> str:
        return f"{self.group}/{self.version}" if self.group else self.version

    @property
    def type_meta(self) -> KubeObject:
        return {"apiVersion": self.api_version, "kind": self.name}

    def build_path(self, namespace: str = "", name: str = "") -> str:
        root = "apis" if self.group else "api"
        scope = f"namespaces/{namespace}" if namespace and self.namespaced else ""
        return "/" + "/".join(filter(None, (root, self.api_version, scope, self.plural, name)))


LLM_SERVICE = Kind("LLMService", "llmservices", group="llmservice.dev", version="v1alpha1")
LLM_POOL = Kind("LLMPool", "llmpools", group=LLM_SERVICE.group, version=LLM_SERVICE.version)
LLM_USAGE = Kind("LLMUsage", "llmusages", group=LLM_SERVICE.group, version=LLM_SERVICE.version)
DEPLOYMENT = Kind("Deployment", "deployments", group="apps")
STATEFUL_SET = Kind("StatefulSet", "statefulsets", group="apps")
CONTROLLER_REVISION = Kind("ControllerRevision", "controllerrevisions", group="apps")
JOB = Kind("Job", "jobs", group="batch")
SERVICE = Kind("Service", "services")
INGRESS = Kind("Ingress", "ingresses", group="networking.k8s.io")
HTTP_ROUTE = Kind("HTTPRoute", "httproutes", group="gateway.networking.k8s.io")
NETWORK_POLICY = Kind("NetworkPolicy", "networkpolicies", group="networking.k8s.io")
POD_DISRUPTION_BUDGET = Kind("PodDisruptionBudget", "poddisruptionbudgets", group="policy")
PERSISTENT_VOLUME_CLAIM = Kind("PersistentVolumeClaim", "persistentvolumeclaims")
PERSISTENT_VOLUME = Kind("PersistentVolume", "persistentvolumes", namespaced=False)
CONFIG_MAP = Kind("ConfigMap", "configmaps")
SERVICE_ACCOUNT = Kind("ServiceAccount", "serviceaccounts")
ROLE = Kind("Role", "roles", group="rbac.authorization.k8s.io")
ROLE_BINDING = Kind("RoleBinding", "rolebindings", group=ROLE.group)
LEASE = Kind("Lease", "leases", group="coordination.k8s.io")

POD = Kind("Pod", "pods")
EVENT = Kind("Event", "events")
NODE = Kind("Node", "nodes", namespaced=False)
NAMESPACE = Kind("Namespace", "namespaces", namespaced=False)
CSI_DRIVER = Kind("CSIDriver", "csidrivers", group="storage.k8s.io", namespaced=False)

# In apply order: a pod's dependencies come before its workload controller.
CHILD_KINDS = (
    CONTROLLER_REVISION,
    PERSISTENT_VOLUME,
    PERSISTENT_VOLUME_CLAIM,
    CONFIG_MAP,
    JOB,
    SERVICE_ACCOUNT,
    ROLE,
    ROLE_BINDING,
    LEASE,
    NETWORK_POLICY,
    SERVICE,
    DEPLOYMENT,
    STATEFUL_SET,
    POD_DISRUPTION_BUDGET,
    INGRESS,
    HTTP_ROUTE,
)
EXTERNAL_ROUTE_KINDS = (INGRESS, HTTP_ROUTE)
WORKLOAD_KINDS = (DEPLOYMENT, STATEFUL_SET)
CUSTOM_KINDS = (LLM_POOL, LLM_SERVICE)
_KINDS_BY_NAME = {kind.name: kind for kind in (*CHILD_KINDS, POD, *CUSTOM_KINDS)}


def get_kind(manifest: Mapping[str, Any]) -> Kind:
    return _KINDS_BY_NAME[manifest["kind"]]


def get_key(manifest: Mapping[str, Any]) -> ObjectKey:
    return ObjectKey(manifest["metadata"].get("namespace", ""), manifest["metadata"]["name"])
