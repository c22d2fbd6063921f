"""Builds a canary's route, its Deployment and Service, and the request that promotes it."""

from llm_core.contracts.canary import CANARY_ANNOTATION, CanaryRoute
from llm_core.contracts.container import PORT
from llm_core.contracts.router_contract import PORT_NAME
from llm_operator.api.llmservice import ObjectMeta
from llm_operator.api.status import CanaryStatus, RolloutStatus
from llm_operator.kube.kinds import SERVICE, KubeObject
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.metadata import (
    CANARY_LABEL,
    VERSION_LABEL,
    build_child,
    build_model_labels,
    get_canary_service_name,
)
from llm_operator.manifests.workload import build_deployment

# An annotation, because a GitOps tool would revert a change to the spec.
PROMOTE_ANNOTATION = "llmservice.dev/promote"


def format_promotion(canary: CanaryStatus, *, full: bool) -> str:
    """Return the PROMOTE_ANNOTATION that ends the current step, or with `full` all steps.

    It names the canary and the step, so repeating it or leaving it in place has no effect.
    """
    return f"{canary.id}/{'full' if full else canary.step}"


def build_canary_route(rollout: RolloutStatus | None) -> CanaryRoute | None:
    if not (rollout and rollout.canary and rollout.ready_version):
        return None
    return CanaryRoute(
        stable_version=rollout.ready_version,
        canary_version=rollout.version,
        weight=rollout.canary.weight,
        analysis_id=f"{rollout.canary.id}/{rollout.canary.analysis_step}",
    )


def build_canary_service(service: ObjectMeta, route: CanaryRoute) -> KubeObject:
    """Select by version, because the main Deployment also runs it during the promotion."""
    spec = {
        "clusterIP": "None",
        # Routers must know a pod's version before the model Service lists it as ready.
        "publishNotReadyAddresses": True,
        "selector": build_model_labels(service) | {VERSION_LABEL: route.canary_version},
        "ports": [{"name": PORT_NAME, "port": PORT, "targetPort": PORT_NAME}],
    }
    name = get_canary_service_name(service)
    return build_child(SERVICE, service, spec, name, {CANARY_ANNOTATION: route.to_json()})


def build_canary_deployment(
    service: ObjectMeta, template: PodTemplate, replicas: int
) -> KubeObject:
    metadata = template["metadata"] | {"labels": template["metadata"]["labels"] | CANARY_LABEL}
    return build_deployment(
        service,
        template | {"metadata": metadata},
        replicas=replicas,
        in_place=True,
        name=get_canary_service_name(service),
        selector=build_model_labels(service) | CANARY_LABEL,
    )
