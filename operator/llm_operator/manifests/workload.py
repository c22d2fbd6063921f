"""Builds the workload: a Deployment, or one StatefulSet per replica of a multi-node model."""

from llm_core.settings.table import SETTING_INFO
from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.kube.kinds import (
    CONTROLLER_REVISION,
    DEPLOYMENT,
    NETWORK_POLICY,
    SERVICE,
    STATEFUL_SET,
    KubeObject,
)
from llm_operator.kube.objects import PodTemplate, WorkloadController
from llm_operator.manifests.containers import STARTUP_TIMEOUT_SECONDS
from llm_operator.manifests.metadata import build_child, build_child_name, build_model_labels
from llm_operator.manifests.spec_hash import get_node_count

GROUP_LABEL = "llmservice.dev/group"
_RANK_LABEL = "apps.kubernetes.io/pod-index"  # set by the StatefulSet controller
LEADER_RANK_LABELS = {_RANK_LABEL: "0"}

# Kubernetes adds a hash to a StatefulSet's name, and the two must fit in a label.
_MAX_STATEFUL_SET_NAME_LENGTH = 52


def build_group_objects(
    service: ObjectMeta,
    template: PodTemplate,
    *,
    node_count: int,
    replicas: int,
    router_only_port: int | None = None,
) -> list[KubeObject]:
    """Build the StatefulSets, headless Service and NetworkPolicy of a multi-node model.

    The policy does not open `router_only_port`: a separate policy opens it to routers.
    """
    subdomain = build_child_name(service, "ranks")
    names = (
        build_child_name(service, str(replica), _MAX_STATEFUL_SET_NAME_LENGTH)
        for replica in range(replicas)
    )
    return [
        _build_headless_service(service, subdomain),
        _build_group_network_policy(service, subdomain, template, router_only_port),
        *(_build_stateful_set(service, name, subdomain, template, node_count) for name in names),
    ]


def extract_group_template(stateful_set: WorkloadController) -> PodTemplate:
    """Recover the template that was passed to `build_group_objects`."""
    template = stateful_set["spec"]["template"]
    labels = template["metadata"]["labels"] | LEADER_RANK_LABELS
    rank_variable_names = {
        variable["name"] for variable in _build_rank_env(labels.pop(GROUP_LABEL), "", 0)
    }
    containers = [
        container
        | {
            "env": [
                var for var in container.get("env", []) if var["name"] not in rank_variable_names
            ]
        }
        for container in template["spec"]["containers"]
    ]
    return {
        "metadata": template["metadata"] | {"labels": labels},
        "spec": template["spec"] | {"containers": containers},
    }


def _build_headless_service(service: ObjectMeta, name: str) -> KubeObject:
    # Ranks must resolve each other before they can become ready.
    spec = {
        "clusterIP": "None",
        "publishNotReadyAddresses": True,
        "selector": build_model_labels(service),
    }
    return build_child(SERVICE, service, spec, name=name)


def _build_group_network_policy(
    service: ObjectMeta, name: str, template: PodTemplate, router_only_port: int | None
) -> KubeObject:
    """Allow only the declared ports from non-rank pods: ranks execute what they receive."""
    rank_selector = {
        "matchLabels": build_model_labels(service),
        "matchExpressions": [{"key": GROUP_LABEL, "operator": "Exists"}],
    }
    pod = template["spec"]
    declared_ports = [
        {"port": port["containerPort"], "protocol": port.get("protocol", "TCP")}
        for container in (*pod["containers"], *pod.get("initContainers", []))
        for port in container.get("ports", [])
        if port["containerPort"] != router_only_port
    ]
    # A rule with an empty `ports` list would allow all traffic.
    open_port_rules = [{"ports": declared_ports}] if declared_ports else []
    spec = {
        "podSelector": rank_selector,
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": rank_selector}]}, *open_port_rules],
    }
    return build_child(NETWORK_POLICY, service, spec, name=name)


def _build_stateful_set(
    service: ObjectMeta, name: str, subdomain: str, template: PodTemplate, node_count: int
) -> KubeObject:
    labels = template["metadata"]["labels"] | {GROUP_LABEL: name}
    labels.pop(_RANK_LABEL, None)
    containers = [
        container
        | {"env": [*_build_rank_env(name, subdomain, node_count), *container.get("env", [])]}
        for container in template["spec"]["containers"]
    ]
    spec = {
        "replicas": node_count,
        "serviceName": subdomain,
        "selector": {"matchLabels": build_model_labels(service) | {GROUP_LABEL: name}},
        # Ranks start together and are replaced together: see llm_operator.rollout.groups.
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},
        "revisionHistoryLimit": 2,
        "template": {
            "metadata": template["metadata"] | {"labels": labels},
            "spec": template["spec"] | {"containers": containers},
        },
    }
    return build_child(STATEFUL_SET, service, spec, name=name)


def _build_rank_env(group: str, subdomain: str, node_count: int) -> list[KubeObject]:
    """Return the variables for a container's node count, rank and leader address."""
    rank = {"fieldRef": {"fieldPath": f"metadata.labels['{_RANK_LABEL}']"}}
    return [
        {"name": SETTING_INFO["num_nodes"].env_var, "value": str(node_count)},
        {"name": SETTING_INFO["node_rank"].env_var, "valueFrom": rank},
        {"name": SETTING_INFO["leader_host"].env_var, "value": f"{group}-0.{subdomain}"},
    ]


_IMAGE_PULL_TIMEOUT_SECONDS = 1200
PROGRESS_DEADLINE_SECONDS = _IMAGE_PULL_TIMEOUT_SECONDS + STARTUP_TIMEOUT_SECONDS
# An old pod is removed only once a new one is ready, so a bad change causes no downtime.
SURGE_ROLLING_UPDATE = {"maxSurge": 1, "maxUnavailable": 0}
_IN_PLACE_ROLLING_UPDATE = {"maxSurge": 0, "maxUnavailable": 1}


def build_workload_objects(
    service: LLMService, template: PodTemplate, *, replicas: int, in_place: bool = False
) -> list[KubeObject]:
    """Build the workload. `template` may be a rollback's, and `replicas` the autoscaler's."""
    metadata = service.metadata
    if (node_count := get_node_count(template)) > 1:
        router_only_port = service.spec.port if service.spec.has_router_only_auth else None
        return build_group_objects(
            metadata,
            template,
            node_count=node_count,
            replicas=replicas,
            router_only_port=router_only_port,
        )
    return [build_deployment(metadata, template, replicas=replicas, in_place=in_place)]


def build_deployment(
    service: ObjectMeta,
    template: PodTemplate,
    *,
    replicas: int,
    in_place: bool,
    name: str | None = None,
    selector: dict[str, str] | None = None,
) -> KubeObject:
    spec = {
        "replicas": replicas,
        "selector": {"matchLabels": selector or build_model_labels(service)},
        "strategy": {
            "type": "RollingUpdate",
            "rollingUpdate": _IN_PLACE_ROLLING_UPDATE if in_place else SURGE_ROLLING_UPDATE,
        },
        "progressDeadlineSeconds": PROGRESS_DEADLINE_SECONDS,
        "revisionHistoryLimit": 2,
        "template": template,
    }
    return build_child(DEPLOYMENT, service, spec, name)


def build_controller_revision(
    service: ObjectMeta, version: str, template: PodTemplate
) -> KubeObject:
    manifest = build_child(
        CONTROLLER_REVISION, service, {}, name=build_child_name(service, version)
    )
    del manifest["spec"]
    return {**manifest, "revision": service.generation, "data": template}
