"""Builds the client Service, its routes, the PodDisruptionBudget and router-only NetworkPolicy."""

from collections.abc import Sequence
from typing import cast

from llm_core.contracts.container import PORT
from llm_core.contracts.router_contract import PORT_NAME, REQUIRES_API_KEY_LABEL, SHARED_LABEL
from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.kube.accessors import get_name, has_labels, is_terminated, is_terminating
from llm_operator.kube.kinds import (
    HTTP_ROUTE,
    INGRESS,
    NETWORK_POLICY,
    POD_DISRUPTION_BUDGET,
    SERVICE,
    Kind,
    KubeObject,
)
from llm_operator.kube.objects import Pod, Resource, Service
from llm_operator.manifests.containers import PUBLIC_PORT_NAME
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.external_routes import build_http_route, build_ingress
from llm_operator.manifests.metadata import (
    COMPONENT_LABEL,
    ROUTER_COMPONENT,
    build_child,
    build_model_labels,
    build_router_child,
    build_router_labels,
)
from llm_operator.manifests.spec_hash import get_node_count
from llm_operator.manifests.workload import LEADER_RANK_LABELS


def build_service_url(name: str, namespace: str) -> str:
    return f"http://{name}.{namespace}.svc:{PORT}"


def build_api_base_url(service: ObjectMeta) -> str:
    return f"{build_service_url(service.name, service.namespace)}/v1"


def build_leader_selector(service: ObjectMeta) -> dict[str, str]:
    return build_model_labels(service) | LEADER_RANK_LABELS


def selects_router_pods(live_service: Service | KubeObject) -> bool:
    return bool(live_service["spec"].get("selector", {}).get(COMPONENT_LABEL) == ROUTER_COMPONENT)


def build_pdb_spec(labels: dict[str, str]) -> KubeObject:
    """Return a PodDisruptionBudget spec that allows one eviction at a time."""
    return {
        "selector": {"matchLabels": labels},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }


def build_network_objects(service: LLMService, context: BuildContext) -> list[KubeObject]:
    spec, metadata = service.spec, service.metadata
    builder = _ClientServiceBuilder(service, context)
    objects = [builder.build_service()]
    if builder.ingress:
        objects.append(build_ingress(metadata, builder.ingress))
    if builder.http_route and context.has_gateway_api:
        objects.append(build_http_route(metadata, builder.http_route))
    if spec.max_replicas > 1:  # with one replica, a PDB could only block node drains
        objects.append(
            build_child(
                POD_DISRUPTION_BUDGET, metadata, build_pdb_spec(build_model_labels(metadata))
            )
        )
    if builder.is_behind_routers and _needs_router_only_policy(
        spec, _filter_active_pods(context.model_pods)
    ):
        objects.append(_build_router_only_policy(metadata))
    return objects


class _ClientServiceBuilder:
    """Builds the client Service, which selects either router pods or model pods.

    An exposed Service excludes pods without authentication or a public port. So that in-cluster
    clients lose no endpoints, a new exposure is deferred until such pods have been replaced.
    """

    def __init__(self, service: LLMService, context: BuildContext) -> None:
        spec = self._spec = service.spec
        self._metadata, self._children = service.metadata, context.children
        self._uses_routers = context.uses_routers
        self._pods = _filter_active_pods(
            context.router_pods if context.uses_routers else context.model_pods
        )
        self._has_private_metrics = context.uses_routers or spec.uses_runtime

        live = cast("Service | None", self._get_live_object(SERVICE))
        was_exposed = live is not None and live["spec"]["type"] != "ClusterIP"
        was_shared = live is not None and has_labels(live, SHARED_LABEL)
        can_expose = all(map(self._can_expose_pod, self._pods))
        uses_spec_type = was_exposed or (can_expose and self._has_private_metrics)
        self._service_type = spec.service.type if uses_spec_type else "ClusterIP"
        self._is_shared = spec.router.shared and self._uses_routers and (can_expose or was_shared)
        self.ingress = spec.ingress if can_expose or self._get_live_object(INGRESS) else None
        self.http_route = (
            spec.http_route if can_expose or self._get_live_object(HTTP_ROUTE) else None
        )
        self._is_routed = bool(self.ingress or self.http_route)
        self.is_behind_routers = self._uses_routers and (live is None or selects_router_pods(live))

    def build_service(self) -> KubeObject:
        spec, selector = self._spec, self._build_selector()
        # A route matches only API paths, so it can safely target a custom command's port.
        is_public = self._service_type != "ClusterIP" or (
            self._is_routed and self._has_private_metrics and all(map(_has_public_port, self._pods))
        )
        target_port = PUBLIC_PORT_NAME if is_public else PORT_NAME
        ports = [{"name": PORT_NAME, "port": PORT, "targetPort": target_port}]
        # The shared gateway delegates authentication to a Service that has this label.
        auth_label = (
            REQUIRES_API_KEY_LABEL if REQUIRES_API_KEY_LABEL.items() <= selector.items() else {}
        )
        return build_child(
            SERVICE,
            self._metadata,
            {"type": self._service_type, "selector": selector, "ports": ports},
            annotations=spec.service.annotations,
            labels=SHARED_LABEL | auth_label if self._is_shared else {},
        )

    def _build_selector(self) -> dict[str, str]:
        spec = self._spec
        if self._uses_routers:
            selector = build_router_labels(self._metadata)
        elif spec.nodes > 1 or any(get_node_count(pod) > 1 for pod in self._pods):
            selector = build_leader_selector(self._metadata)
        else:
            selector = build_model_labels(self._metadata)
        is_exposed = self._is_routed or self._is_shared or self._service_type != "ClusterIP"
        all_pods_have_auth = spec.has_api_keys and all(
            has_labels(pod, REQUIRES_API_KEY_LABEL) for pod in self._pods
        )
        if (is_exposed and not spec.allow_anonymous) or (self._is_shared and all_pods_have_auth):
            # Stays in force after a rollback to a version without API keys.
            selector |= REQUIRES_API_KEY_LABEL
        return selector

    def _can_expose_pod(self, pod: Pod) -> bool:
        is_auth_satisfied = has_labels(pod, REQUIRES_API_KEY_LABEL) or self._spec.allow_anonymous
        return is_auth_satisfied and (_has_public_port(pod) or not self._has_private_metrics)

    def _get_live_object(self, kind: Kind) -> Resource | None:
        children_of_kind = (child for child in self._children if child["kind"] == kind.name)
        return next(
            (child for child in children_of_kind if get_name(child) == self._metadata.name), None
        )


def _needs_router_only_policy(spec: LLMServiceSpec, pods: list[Pod]) -> bool:
    """Return whether only the routers authenticate requests for some model pod.

    A custom command's pods, which alone lack the public port, may still run after a spec change.
    """
    has_custom_pods = not all(map(_has_public_port, pods))
    return spec.has_router_only_auth or (spec.has_api_keys and has_custom_pods)


def _build_router_only_policy(service: ObjectMeta) -> KubeObject:
    spec = {
        "podSelector": {"matchLabels": build_model_labels(service)},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": {"matchLabels": build_router_labels(service)}}]}],
    }
    return build_router_child(NETWORK_POLICY, service, spec=spec)


def _filter_active_pods(pods: Sequence[Pod]) -> list[Pod]:
    return [pod for pod in pods if not is_terminated(pod) and not is_terminating(pod)]


def _has_public_port(pod: Pod) -> bool:
    return any(
        port.get("name") == PUBLIC_PORT_NAME
        for container in pod["spec"]["containers"]
        for port in container.get("ports", [])
    )
