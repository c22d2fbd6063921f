"""Resource requests and node constraints of pods, and allocatable resources of nodes."""

from decimal import Decimal
from typing import Literal

from kubernetes.utils.quantity import parse_quantity

from llm_operator.config import GpuConfig
from llm_operator.kube.accessors import get_name
from llm_operator.kube.objects import Node, NodeSelectorRequirement, NodeSelectorTerm, Pod


def sum_pod_resource(pod: Pod, section: Literal["requests", "limits"], resource: str) -> Decimal:
    """Sum `resource` over the containers' `section`. A missing request defaults to the limit."""
    total = Decimal()
    for container in pod["spec"]["containers"]:
        resources = container.get("resources", {})
        quantities = resources.get("limits", {}) | resources.get(section, {})
        total += parse_quantity(quantities.get(resource, 0))
    return total


def get_requested_gpus(pod: Pod, config: GpuConfig) -> int:
    return int(sum_pod_resource(pod, "limits", config.resource_name))


def get_allocatable_gpus(node: Node, config: GpuConfig) -> int:
    return int(parse_quantity(node["status"].get("allocatable", {}).get(config.resource_name, 0)))


def get_required_products(pod: Pod, config: GpuConfig) -> list[str]:
    """Return the GPU products that node affinity requires, or [] if it allows any."""
    return _list_products(pod, config, "In")


def get_excluded_products(pod: Pod, config: GpuConfig) -> list[str]:
    return _list_products(pod, config, "NotIn")


def _list_products(pod: Pod, config: GpuConfig, operator: str) -> list[str]:
    products = (
        product
        for term in _get_required_affinity_terms(pod)
        for expression in term.get("matchExpressions", [])
        if (expression["key"], expression["operator"]) == (config.product_label, operator)
        for product in expression["values"]
    )
    return list(dict.fromkeys(products))


def get_gpu_product(node: Node, config: GpuConfig) -> str | None:
    labels: dict[str, str] = node["metadata"].get("labels", {})
    return labels.get(config.product_label)


def get_node_selector(pod: Pod) -> dict[str, str]:
    return dict(pod["spec"].get("nodeSelector", {}))


def can_fit_pod(node: Node, pod: Pod) -> bool:
    """Return whether `node`'s labels and allocatable resources fit `pod`, ignoring other pods."""
    labels = node["metadata"].get("labels", {}) | {"metadata.name": get_name(node)}
    allocatable, terms = node["status"].get("allocatable", {}), _get_required_affinity_terms(pod)
    return (
        all(
            sum_pod_resource(pod, "requests", name) <= parse_quantity(allocatable[name])
            for name in allocatable
        )
        and get_node_selector(pod).items() <= labels.items()
        and (not terms or any(_is_term_satisfied(labels, term) for term in terms))
    )


def _get_required_affinity_terms(pod: Pod) -> list[NodeSelectorTerm]:
    affinity = pod["spec"].get("affinity", {}).get("nodeAffinity", {})
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution", {})
    return list(required.get("nodeSelectorTerms", []))


def _is_term_satisfied(labels: dict[str, str], term: NodeSelectorTerm) -> bool:
    """Evaluate `term` against `labels`. The operators Gt and Lt evaluate to False."""

    def is_expression_satisfied(expression: NodeSelectorRequirement) -> bool:
        value = labels.get(expression["key"])
        is_set, is_in = value is not None, value in expression.get("values", [])
        result_by_operator = {
            "In": is_in,
            "NotIn": not is_in,
            "Exists": is_set,
            "DoesNotExist": not is_set,
        }
        return result_by_operator.get(expression["operator"], False)

    return all(
        map(
            is_expression_satisfied,
            [*term.get("matchExpressions", []), *term.get("matchFields", [])],
        )
    )
