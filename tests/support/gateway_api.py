"""The Gateway API's CRDs and a Gateway, for tests that run Traefik as the controller."""

import json
import os

from llm_operator.api.status import ROUTE_ACCEPTED_CONDITION
from llm_operator.kube.accessors import get_condition
from llm_operator.kube.kinds import HTTP_ROUTE, KubeObject
from tests.support.kubectl import Kubectl
from tests.support.shell import SetupError, wait_for

GATEWAY_NAME = "public"

# Traefik starts only once it can list all of these.
_PLURALS_BY_KIND = {
    "GatewayClass": "gatewayclasses",
    "Gateway": "gateways",
    "HTTPRoute": "httproutes",
    "GRPCRoute": "grpcroutes",
    "TLSRoute": "tlsroutes",
    "ReferenceGrant": "referencegrants",
    "BackendTLSPolicy": "backendtlspolicies",
}
CRD_NAMES = [f"{plural}.{HTTP_ROUTE.group}" for plural in _PLURALS_BY_KIND.values()]


def install_gateway_api(kubectl: Kubectl) -> None:
    """Install the released CRDs from the file or directory in GATEWAY_API_CRDS.

    No package of the project's registries has them, so the default is CRDs with no schema.
    """
    if path := os.environ.get("GATEWAY_API_CRDS"):
        kubectl("apply", "--server-side", f"--filename={path}")
    else:
        items = [_build_schemaless_crd(*names) for names in _PLURALS_BY_KIND.items()]
        kubectl.apply({"apiVersion": "v1", "kind": "List", "items": items})
    resources = ",".join(CRD_NAMES)
    wait_for("the Gateway API", lambda: kubectl("get", resources, "--output=json"))


def create_gateway(kubectl: Kubectl, port: int, hostname: str) -> None:
    """Create Traefik's GatewayClass, and a Gateway with one HTTP listener."""
    listener = {
        "name": "web",
        "protocol": "HTTP",
        "port": port,
        "hostname": hostname,
        "allowedRoutes": {"namespaces": {"from": "Same"}},
    }
    gateway_class = _build_object(
        "GatewayClass", "traefik", controllerName="traefik.io/gateway-controller"
    )
    gateway = _build_object(
        "Gateway", GATEWAY_NAME, gatewayClassName="traefik", listeners=[listener]
    )
    kubectl.apply({"apiVersion": "v1", "kind": "List", "items": [gateway_class, gateway]})


def build_traefik_flags(address: str, namespace: str) -> list[str]:
    return [
        f"--entrypoints.web.address={address}",
        f"--providers.kubernetesgateway.namespaces={namespace}",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
    ]


def wait_for_route_reason(kubectl: Kubectl, name: str, reason: str) -> str:
    """Wait until the current generation's RouteAccepted has `reason`, and return its message."""

    def find_message() -> str | None:
        service = kubectl.get("llm", name)
        condition = get_condition(service, ROUTE_ACCEPTED_CONDITION)
        is_current = condition.get("observedGeneration") == service["metadata"]["generation"]
        if is_current and condition["reason"] == reason:
            return str(condition["message"])
        raise SetupError(json.dumps(condition))

    return wait_for(f"the route of {name} to report {reason}", find_message)


def _build_object(kind: str, name: str, /, **spec: object) -> KubeObject:
    metadata = {"name": name}
    return {"apiVersion": HTTP_ROUTE.api_version, "kind": kind, "metadata": metadata, "spec": spec}


def _build_schemaless_crd(kind: str, plural: str) -> KubeObject:
    schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    versions = [
        {
            "name": version,
            "served": True,
            "storage": version == HTTP_ROUTE.version,
            "schema": {"openAPIV3Schema": schema},
            "subresources": {"status": {}},
        }
        for version in (HTTP_ROUTE.version, "v1beta1")
    ]
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{plural}.{HTTP_ROUTE.group}",
            "annotations": {"api-approved.kubernetes.io": "unapproved, for tests"},
        },
        "spec": {
            "group": HTTP_ROUTE.group,
            "scope": "Cluster" if kind == "GatewayClass" else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": versions,
        },
    }
