"""Builds all child objects of a service from its pod template."""

from dataclasses import replace

from llm_operator.config import OperatorConfig
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.network import build_network_objects
from llm_operator.manifests.router import build_router_objects
from llm_operator.manifests.runtime_settings import ResolvedService
from llm_operator.manifests.tokens import build_token_objects
from llm_operator.manifests.volumes import build_volume_objects
from llm_operator.manifests.workload import build_workload_objects

_DEFAULT_CONTEXT = BuildContext()


def build_children(
    service: ResolvedService,
    config: OperatorConfig,
    template: PodTemplate,
    context: BuildContext = _DEFAULT_CONTEXT,
) -> list[KubeObject]:
    context = replace(context, uses_routers=context.uses_routers and service.spec.router.enabled)
    autoscaling = service.spec.autoscaling
    replicas = max(autoscaling.min_replicas, 1) if autoscaling else service.spec.replicas
    return [
        *build_volume_objects(service, config, context),
        *build_token_objects(service.metadata, [template], token=None),
        *build_workload_objects(service, template, replicas=replicas),
        *build_router_objects(service, config),
        *build_network_objects(service, context),
    ]
