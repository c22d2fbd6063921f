"""Evaluates the RouteAccepted condition from the status that Gateway controllers write."""

from typing import cast

from llm_operator.api.exposure import ParentReference
from llm_operator.api.llmservice import LLMService, PartialLLMService
from llm_operator.diagnosis.result import ConditionFields, format_excerpt
from llm_operator.kube.kinds import HTTP_ROUTE, KubeObject
from llm_operator.state.observed import ObservedState

_REQUIRED_CONDITION_TYPES = ("Accepted", "ResolvedRefs")
_PARENT_IDENTITY_FIELDS = ("group", "kind", "namespace", "name", "sectionName", "port")


def evaluate_route_acceptance(
    service: PartialLLMService, observed: ObservedState
) -> ConditionFields | None:
    """Return the condition's fields, or None if the spec has no `httpRoute`."""
    if not (isinstance(service, LLMService) and (spec := service.spec.http_route)):
        return None
    if not observed.has_gateway_api:
        message = (
            f"The cluster does not serve {HTTP_ROUTE.api_version} HTTPRoutes to the operator. "
            "Install the Gateway API's CRDs and a controller, and check that the operator's RBAC "
            "role covers httproutes; the route is then created."
        )
        return "False", "GatewayApiMissing", message
    route = cast("KubeObject | None", observed.find_child(HTTP_ROUTE, service.metadata.name))
    if route is None:
        message = "The HTTPRoute does not exist yet. The Ready condition has the cause."
        return "Unknown", "RouteNotCreated", message
    problems = list(filter(None, (_check_parent(route, parent) for parent in spec.parent_refs)))
    accepted: ConditionFields = ("True", "Accepted", "Every parent has accepted the HTTPRoute.")
    return min(problems, key=lambda fields: fields[0] != "False", default=accepted)


def _check_parent(route: KubeObject, parent: ParentReference) -> ConditionFields | None:
    namespace = route["metadata"]["namespace"]
    identity = _get_parent_identity(parent.to_manifest(), namespace)
    conditions = [
        condition
        for entry in route.get("status", {}).get("parents", [])
        if _get_parent_identity(entry["parentRef"], namespace) == identity
        for condition in entry.get("conditions", [])
        if condition["type"] in _REQUIRED_CONDITION_TYPES and _is_current(condition, route)
    ]
    label = f"{parent.kind} {parent.namespace or namespace}/{parent.name}"
    for condition in conditions:
        if condition["status"] == "False":
            detail = f": {text}" if (text := condition.get("message")) else ""
            cause = format_excerpt(condition["reason"] + detail)
            message = f"The {label} rejects the HTTPRoute with {cause} Change it or spec.httpRoute."
            return "False", "RouteRejected", message
    if any(item["type"] == "Accepted" and item["status"] == "True" for item in conditions):
        return None
    message = (
        f"No controller has accepted the HTTPRoute for the {label}. If this persists, check that "
        f"the {parent.kind} exists and that its controller runs."
    )
    return "Unknown", "RoutePending", message


def _get_parent_identity(reference: KubeObject, route_namespace: str) -> list[object]:
    return list(map(({"namespace": route_namespace} | reference).get, _PARENT_IDENTITY_FIELDS))


def _is_current(condition: KubeObject, route: KubeObject) -> bool:
    return condition.get("observedGeneration") in (None, route["metadata"]["generation"])
