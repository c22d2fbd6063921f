"""Builds the router Deployment and its RBAC objects, discovery Service, Lease and PDB."""

from llm_core.contracts.container import PORT
from llm_core.contracts.router_contract import PORT_NAME
from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.config import OperatorConfig
from llm_operator.kube.kinds import (
    DEPLOYMENT,
    LEASE,
    LLM_USAGE,
    POD_DISRUPTION_BUDGET,
    ROLE,
    ROLE_BINDING,
    SERVICE,
    SERVICE_ACCOUNT,
    KubeObject,
)
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.metadata import (
    build_router_child,
    build_router_labels,
    get_canary_service_name,
    get_model_service_name,
    get_router_name,
)
from llm_operator.manifests.network import build_leader_selector, build_pdb_spec
from llm_operator.manifests.router_pod import build_router_template, supports_canary, uses_lease
from llm_operator.manifests.runtime_settings import ResolvedService
from llm_operator.manifests.workload import SURGE_ROLLING_UPDATE


def build_router_objects(
    service: ResolvedService, config: OperatorConfig, serving_template: PodTemplate | None = None
) -> list[KubeObject]:
    spec, metadata = service.spec, service.metadata
    if not spec.router.enabled:
        return []
    deployment = _build_deployment(
        service, build_router_template(service, config, serving_template)
    )
    objects = [*_build_rbac_objects(service), _build_model_service(metadata), deployment]
    if uses_lease(service):
        objects.append(build_router_child(LEASE, metadata, spec={}))
    if spec.router.replicas > 1:
        pdb_spec = build_pdb_spec(build_router_labels(metadata))
        objects.append(build_router_child(POD_DISRUPTION_BUDGET, metadata, spec=pdb_spec))
    return objects


def build_pooled_usage_role(service: ObjectMeta, pool_workload: ObjectMeta) -> list[KubeObject]:
    """Build the Role and RoleBinding under which a pool's routers write `service`'s usage."""
    return _build_bound_role(service, [_build_usage_rule(service)], get_router_name(pool_workload))


def _build_deployment(service: LLMService, template: KubeObject) -> KubeObject:
    spec = {
        "replicas": service.spec.router.replicas,
        "selector": {"matchLabels": build_router_labels(service.metadata)},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": SURGE_ROLLING_UPDATE},
        "revisionHistoryLimit": 2,
        "template": template,
    }
    return build_router_child(DEPLOYMENT, service.metadata, spec=spec)


def _build_model_service(service: ObjectMeta) -> KubeObject:
    # Headless, since routers connect to pod IPs directly.
    spec = {
        "clusterIP": "None",
        "selector": build_leader_selector(service),
        "ports": [{"name": PORT_NAME, "port": PORT, "targetPort": PORT_NAME}],
    }
    return build_router_child(SERVICE, service, name=get_model_service_name(service), spec=spec)


def _build_rbac_objects(service: LLMService) -> list[KubeObject]:
    metadata = service.metadata
    name = get_router_name(metadata)
    # RBAC cannot restrict `list` to one Service's EndpointSlices, whose names are random.
    rules = [_build_policy_rule("discovery.k8s.io", "endpointslices", "list", "watch")]
    if service.metadata.is_pool:  # each pooled service's route is an annotation of its Service
        rules.append(_build_policy_rule(SERVICE.group, SERVICE.plural, "list", "watch"))
    if supports_canary(service):
        rules.append(
            _build_policy_rule(SERVICE.group, SERVICE.plural, "list", "watch")
            | {"resourceNames": [get_canary_service_name(metadata)]}
        )
    if uses_lease(service):
        rules.append(
            _build_policy_rule(LEASE.group, LEASE.plural, "patch") | {"resourceNames": [name]}
        )
    if not metadata.is_pool:
        rules.append(_build_usage_rule(metadata))
    return [
        build_router_child(SERVICE_ACCOUNT, metadata),
        *_build_bound_role(metadata, rules, name),
    ]


def _build_bound_role(
    service: ObjectMeta, rules: list[KubeObject], account_name: str
) -> list[KubeObject]:
    role_ref = {"apiGroup": ROLE.group, "kind": ROLE.name, "name": get_router_name(service)}
    subject = {"kind": SERVICE_ACCOUNT.name, "name": account_name, "namespace": service.namespace}
    return [
        build_router_child(ROLE, service, rules=rules),
        build_router_child(ROLE_BINDING, service, roleRef=role_ref, subjects=[subject]),
    ]


def _build_usage_rule(service: ObjectMeta) -> KubeObject:
    """With resourceNames, `create` allows only a server-side apply of that name."""
    rule = _build_policy_rule(LLM_USAGE.group, LLM_USAGE.plural, "get", "create", "patch")
    return rule | {"resourceNames": [service.name]}


def _build_policy_rule(group: str, resource: str, *verbs: str) -> KubeObject:
    return {"apiGroups": [group], "resources": [resource], "verbs": list(verbs)}
