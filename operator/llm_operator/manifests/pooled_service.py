"""Builds a pooled service's model descriptor and route, and the Service that carries the route."""

from llm_core.contracts.container import PORT
from llm_core.contracts.model_pool import (
    PER_MODEL_SETTINGS,
    FilesPin,
    ModelDescriptor,
    encode_descriptor,
)
from llm_core.contracts.pool_routes import POOL_LABEL, ROUTE_ANNOTATION, ModelVersion, PoolRoute
from llm_core.contracts.router_contract import PORT_NAME, REQUIRES_API_KEY_LABEL, SHARED_LABEL
from llm_core.model_files.stores.urls import normalize_subpath
from llm_core.settings.sources import REPOSITORY_SETTINGS
from llm_core.settings.table import SETTING_INFO
from llm_operator.api.env_expansion import expand_env_and_args
from llm_operator.api.llmpool import LLMPool
from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.api.model_source import PvcSource
from llm_operator.api.router import RateLimitSpec
from llm_operator.api.spec import GpuSpec, LLMServiceSpec
from llm_operator.api.status import PooledModelStatus
from llm_operator.kube.kinds import SERVICE, KubeObject
from llm_operator.manifests.canary import build_canary_route
from llm_operator.manifests.external_routes import build_http_route, build_ingress
from llm_operator.manifests.metadata import (
    build_child,
    build_router_labels,
    get_pool_workload_name,
)
from llm_operator.manifests.pool import to_workload
from llm_operator.manifests.router import build_pooled_usage_role
from llm_operator.manifests.volumes import (
    build_claim_name,
    get_storage_hosts,
    get_subpaths_by_mount,
)

SETTINGS_BY_VARIABLE = {
    SETTING_INFO[name].env_var: name for name in ("model_id", *sorted(PER_MODEL_SETTINGS))
}
"""The variables that a pooled service may set."""
_REPOSITORY_VARIABLES = {SETTING_INFO[name].env_var for name in REPOSITORY_SETTINGS}


def to_standalone_service(service: LLMService, pool: LLMPool) -> LLMService:
    """Return `service` as it would be on a pod like the pool's, for preflight and the spec hash.

    It has only the fields that affect the model, so new keys or limits start no new version.
    """
    spec, pool_spec, workload = service.spec, pool.spec, to_workload(pool)
    source = dict(pool_spec.storage)
    if get_storage_hosts(workload.spec.model):  # use the claim that the pool has created
        source = {"pvc": PvcSource(claim_name=build_claim_name(workload))}
    omitted_names = _REPOSITORY_VARIABLES.union(variable.name for variable in spec.env)
    standalone_spec = LLMServiceSpec.model_construct(
        model=spec.model.model_copy(update=source),
        env=[*(item for item in pool_spec.env if item.name not in omitted_names), *spec.env],
        preflight=spec.preflight,
        restarted_at=spec.restarted_at,
        rollout=spec.rollout,
        gpu=pool_spec.gpu and GpuSpec(type=pool_spec.gpu.type, count=pool_spec.gpu.count),
        image=pool_spec.image,
        env_from=pool_spec.env_from,
        resources=pool_spec.resources,
        pod_template=pool_spec.pod_template,
    )
    return service.model_copy(update={"spec": standalone_spec})


def build_pooled_model(
    service: LLMService, version: str, fingerprint: str | None
) -> PooledModelStatus:
    """Describe the spec's model. `fingerprint` is preflight's, of all the model's directories."""
    model, name = service.spec.model, service.metadata.name
    env, _ = expand_env_and_args(service.spec.env, [])
    settings = {SETTINGS_BY_VARIABLE[key]: text for key, text in env.items() if text.strip()}
    directories = tuple(get_subpaths_by_mount(model).values())
    descriptor = ModelDescriptor(
        name=settings.pop("model_id", name).strip(),
        directory=normalize_subpath(model.path),
        # Pods keep a cache for each descriptor, so no two services may have the same one.
        aliases=(name,),
        base_directory=None if model.base_path is None else normalize_subpath(model.base_path),
        adapters={adapter.name: normalize_subpath(adapter.path) for adapter in model.adapters},
        pins=(FilesPin(directories, fingerprint),) if fingerprint else (),
        settings=settings,
    )
    return PooledModelStatus(
        version=version,
        path=model.path,
        descriptor=encode_descriptor(descriptor),
        model_ids=[descriptor.name, *descriptor.adapters],
    )


def build_route(
    service: LLMService,
    port: int,
    candidate: PooledModelStatus | None,
    *,
    has_failed: bool = False,
    retains_api_keys: bool = False,
) -> PoolRoute:
    """Build the route that serves the stored `status.readyModel`, and tries `candidate`."""
    spec, canary = service.spec, build_canary_route(service.status.rollout)
    limits = spec.router.limits or RateLimitSpec()
    return PoolRoute(
        uid=service.metadata.uid,
        port=port,
        serving=_to_model_version(service.status.ready_model),
        candidate=_to_model_version(candidate),
        canary=canary
        if canary and candidate and candidate.version == canary.canary_version
        else None,
        has_failed=has_failed,
        # Also if the spec is invalid: a service that asks for keys never serves without one.
        requires_api_key=spec.has_api_keys or retains_api_keys,
        allows_anonymous=spec.allow_anonymous,
        requests_per_minute=limits.requests_per_minute,
        tokens_per_minute=limits.tokens_per_minute,
        concurrent_requests=limits.concurrent_requests,
        key_limits=limits.overrides,
    )


def build_pooled_objects(
    service: LLMService, route: PoolRoute, *, has_gateway_api: bool = True
) -> list[KubeObject]:
    spec, metadata = service.spec, service.metadata
    assert spec.pool
    labels = {POOL_LABEL: spec.pool}
    if spec.router.shared:
        labels |= SHARED_LABEL | (REQUIRES_API_KEY_LABEL if route.requires_api_key else {})
    target_port = route.public_port if spec.is_exposed or spec.router.shared else route.port
    pool_workload = ObjectMeta(name=get_pool_workload_name(spec.pool))
    service_spec = {
        "type": spec.service.type,
        "selector": build_router_labels(pool_workload),
        "ports": [{"name": PORT_NAME, "port": PORT, "targetPort": target_port}],
    }
    annotations = spec.service.annotations | {ROUTE_ANNOTATION: route.to_json()}
    return [
        build_child(SERVICE, metadata, service_spec, annotations=annotations, labels=labels),
        *build_pooled_usage_role(metadata, pool_workload),
        *([build_ingress(metadata, spec.ingress)] if spec.ingress else []),
        *(
            [build_http_route(metadata, spec.http_route)]
            if spec.http_route and has_gateway_api
            else []
        ),
    ]


def _to_model_version(model: PooledModelStatus | None) -> ModelVersion | None:
    return ModelVersion(model.version, model.descriptor, tuple(model.model_ids)) if model else None
