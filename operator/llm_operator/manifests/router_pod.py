"""Builds the router's pod template."""

import json
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import cast

from llm_core.contracts.container import LIVENESS_PATH, PORT, PUBLIC_PORT, READINESS_PATH
from llm_core.contracts.rate_limits import format_key_limits
from llm_core.contracts.router_contract import PORT_NAME, REQUIRES_API_KEY_LABEL
from llm_core.settings.table import get_flag_name
from llm_operator.api.env_expansion import escape_variable_references
from llm_operator.api.llmpool import PoolWorkloadRouterSpec
from llm_operator.api.llmservice import LLMService
from llm_operator.api.router import FallbackSpec, ProviderKeyRef
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.config import OperatorConfig
from llm_operator.kube.accessors import has_labels
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import Pod, PodTemplate
from llm_operator.manifests.containers import (
    API_KEYS_MOUNT,
    API_KEYS_VOLUME_NAME,
    PRE_STOP_DELAY_SECONDS,
    PUBLIC_PORT_NAME,
    RESTRICTED_CONTAINER_FIELDS,
    build_http_handler,
    build_probes,
)
from llm_operator.manifests.metadata import (
    add_manifest_hash,
    build_router_labels,
    compute_hash,
    drop_empty_fields,
    get_canary_service_name,
    get_model_service_name,
    get_router_name,
)
from llm_operator.manifests.network import build_service_url
from llm_operator.manifests.pod import (
    POD_SECURITY_CONTEXT,
    build_api_keys_volume,
    build_auth_label,
    build_pod_spec,
)
from llm_operator.manifests.router_settings import (
    get_inherited_settings,
    has_unmounted_keys_directory,
)
from llm_operator.manifests.runtime_settings import API_KEYS_PATH, ResolvedService, ResolvedSpec
from llm_operator.manifests.spec_hash import get_restart_timestamps
from llm_operator.manifests.tokens import build_router_token_variable

ROUTER_CONTAINER_NAME = "router"

_RESTARTS_ANNOTATION = "llmservice.dev/restarts"
_STARTUP_TIMEOUT_SECONDS = 300
_FALLBACK_VOLUME_NAME = "fallback"
_FALLBACK_DIRECTORY = "/etc/llmservice/fallback"
_FALLBACK_KEY_FILE = "key"
_POD_NAME_ENV_VAR = {"name": "POD_NAME", "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}


def build_router_template(
    service: ResolvedService, config: OperatorConfig, serving_template: PodTemplate | None = None
) -> KubeObject:
    """Build the router's pod template. `serving_template` is that of the serving model pods."""
    spec, labels = service.spec, build_router_labels(service.metadata)
    model_pod = build_pod_spec(service, config)
    auth_source_pod = _get_auth_source_pod(spec, serving_template) or model_pod
    # A request may be queued for all of wait_seconds and then start a long stream.
    grace_period_seconds = (
        PRE_STOP_DELAY_SECONDS + spec.router.wait_seconds + spec.rollout.drain_seconds
    )
    pod = {
        "containers": [_build_container(service, config, auth_source_pod)],
        "volumes": [volume for volume, _ in _iter_secret_volumes(service, auth_source_pod)],
        "serviceAccountName": get_router_name(service.metadata),
        "imagePullSecrets": model_pod.get("imagePullSecrets"),
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": grace_period_seconds,
        "securityContext": POD_SECURITY_CONTEXT,
        "nodeSelector": config.router.node_selector,
        "tolerations": config.router.tolerations,
        "topologySpreadConstraints": [_build_topology_spread(labels)],
    }
    metadata = {
        "labels": labels | build_auth_label(spec.has_api_keys),
        # Variables from a Secret are read only at startup, so a restart must roll routers too.
        "annotations": {
            _RESTARTS_ANNOTATION: compute_hash([spec.restarted_at, get_restart_timestamps(service)])
        },
    }
    return add_manifest_hash({"metadata": metadata, "spec": drop_empty_fields(pod)})


def uses_lease(service: LLMService) -> bool:
    """Return whether the routers write reports to a Lease's annotations."""
    return _reports_demand(service) or supports_canary(service) or _has_key_limits(service)


def supports_canary(service: LLMService) -> bool:
    """Return whether the routers watch for a canary, which can outlast `spec.rollout.canary`."""
    rollout = service.status.rollout
    return bool(service.spec.rollout.canary or (rollout and rollout.canary))


def _reports_demand(service: LLMService) -> bool:
    return service.spec.autoscaling is not None or service.metadata.is_pool


def _has_key_limits(service: LLMService) -> bool:
    limits = service.spec.router.limits
    return bool(limits and limits.keys)


def is_reporting_load(router: Pod) -> bool:
    """Return whether `router` reports load. One created before autoscaling was enabled does not."""
    args = (arg for container in router["spec"]["containers"] for arg in container.get("args", []))
    return any(arg.startswith(f"{get_flag_name('lease')}=") for arg in args)


def _get_auth_source_pod(
    spec: LLMServiceSpec, serving_template: PodTemplate | None
) -> KubeObject | None:
    """Return the serving pod spec if routers should use its API keys, or else None.

    A key must be valid for both the router and the model pod, and routers roll out much sooner.
    """
    if not (
        serving_template
        and spec.has_runtime_auth
        and has_labels(serving_template, REQUIRES_API_KEY_LABEL)
    ):
        return None
    pod = cast("KubeObject", serving_template["spec"])
    return None if has_unmounted_keys_directory(spec, pod["containers"][0]) else pod


def _build_container(
    service: ResolvedService, config: OperatorConfig, auth_source_pod: KubeObject
) -> KubeObject:
    inherited = get_inherited_settings(service.spec, auth_source_pod["containers"][0])
    pod_name_env = (
        []
        if any(var["name"] == _POD_NAME_ENV_VAR["name"] for var in inherited.env)
        else [_POD_NAME_ENV_VAR]
    )
    readiness, liveness = build_http_handler(READINESS_PATH), build_http_handler(LIVENESS_PATH)
    container = {
        "name": ROUTER_CONTAINER_NAME,
        "image": config.operator_image,
        "command": ["llmservice", "gateway"],
        "args": [
            *map(escape_variable_references, _iter_gateway_flags(service, config)),
            *inherited.flags,
        ],
        "env": [*pod_name_env, *inherited.env, build_router_token_variable(service.metadata)],
        "envFrom": inherited.env_from,
        "ports": [
            {"name": PORT_NAME, "containerPort": PORT},
            {"name": PUBLIC_PORT_NAME, "containerPort": PUBLIC_PORT},
        ],
        "resources": config.router.resources,
        "volumeMounts": [mount for _, mount in _iter_secret_volumes(service, auth_source_pod)],
        # A router that cannot reach the API server is unready, and a restart would not help it.
        **build_probes(
            startup=liveness,
            readiness=readiness,
            liveness=liveness,
            startup_seconds=_STARTUP_TIMEOUT_SECONDS,
        ),
        **RESTRICTED_CONTAINER_FIELDS,
    }
    return drop_empty_fields(container)


def _iter_gateway_flags(service: ResolvedService, config: OperatorConfig) -> Iterator[str]:
    spec, metadata, router = service.spec, service.metadata, service.spec.router
    values = {
        "host": "::",
        "public_port": PUBLIC_PORT,
        "drain_delay": PRE_STOP_DELAY_SECONDS,
        "router_for": metadata.name,
        "pods_service": get_model_service_name(metadata),
        "lease": get_router_name(metadata) if _reports_demand(service) else None,
        "canary_service": get_canary_service_name(metadata) if supports_canary(service) else None,
        "canary_lease": get_router_name(metadata) if supports_canary(service) else None,
        "key_limits_lease": get_router_name(metadata) if _has_key_limits(service) else None,
        "service_uid": None if metadata.is_pool else metadata.uid or None,
        "wait_timeout": router.wait_seconds,
        **(router.limits.dump_limits() if router.limits else {}),
        "peers_service": metadata.name if router.limits or metadata.is_pool else None,
        "metrics_token_sha256": config.metrics_token_sha256,
        "router_fallback": router.fallback
        and _serialize_fallback(router.fallback, metadata.namespace),
        "fallback_key_file": _get_provider_key_ref(service)
        and f"{_FALLBACK_DIRECTORY}/{_FALLBACK_KEY_FILE}",
    }
    yield from (
        f"{get_flag_name(name)}={value}" for name, value in values.items() if value is not None
    )
    yield "--store-usage"
    for key, limits in router.limits.overrides.items() if router.limits else ():
        yield f"--key-limits={format_key_limits(key, limits)}"
    if isinstance(router, PoolWorkloadRouterSpec):
        yield from (f"--pool={router.pool_name}", f"--pool-keys-dir={API_KEYS_PATH}")
        if not spec.autoscaling:
            yield "--pool-fixed-size"
    else:
        yield from (f"--model-id={name}" for name in get_model_ids(spec))
    if not spec.uses_runtime:
        yield "--any-route"
    if router.hosted_fallback and spec.allow_anonymous:
        yield "--allow-anonymous"


def get_model_ids(spec: ResolvedSpec) -> list[str]:
    """Return the model IDs that the router lists while no replica is ready."""
    if not (settings := spec.runtime_settings):
        return []
    served_model_id = settings.model_id or PurePosixPath(settings.model_path).name
    return [served_model_id, *(adapter.name for adapter in spec.model.adapters)]


def _serialize_fallback(fallback: FallbackSpec, namespace: str) -> str:
    if hosted := fallback.hosted:
        entry = hosted.model_dump(exclude={"key_secret_ref"}, exclude_none=True)
        return json.dumps({"name": hosted.model_name, "hosted": entry})
    return json.dumps(
        {"name": fallback.service, "url": build_service_url(str(fallback.service), namespace)}
    )


def _iter_secret_volumes(
    service: LLMService, auth_source_pod: KubeObject
) -> Iterator[tuple[KubeObject, KubeObject]]:
    """Yield each volume and its mount. A subPath mount would not receive Secret updates."""
    if isinstance(router := service.spec.router, PoolWorkloadRouterSpec):
        # Optional, so that creating the Secret later restarts nothing.
        pool_secret = {"secretName": router.keys_secret_name, "optional": True}
        yield {"name": API_KEYS_VOLUME_NAME, "secret": pool_secret}, API_KEYS_MOUNT
    elif service.spec.has_api_keys:
        model_key_volumes = (
            volume
            for volume in auth_source_pod.get("volumes", [])
            if volume["name"] == API_KEYS_VOLUME_NAME
        )
        default_volume = build_api_keys_volume(service.spec)
        yield (
            next(model_key_volumes, default_volume)
            if service.spec.uses_runtime
            else default_volume,
            API_KEYS_MOUNT,
        )
    if key := _get_provider_key_ref(service):
        secret = {"secretName": key.name, "items": [{"key": key.key, "path": _FALLBACK_KEY_FILE}]}
        mount = {"name": _FALLBACK_VOLUME_NAME, "mountPath": _FALLBACK_DIRECTORY, "readOnly": True}
        yield {"name": _FALLBACK_VOLUME_NAME, "secret": secret}, mount


def _get_provider_key_ref(service: LLMService) -> ProviderKeyRef | None:
    hosted = service.spec.router.hosted_fallback
    return hosted.key_secret_ref if hosted else None


def _build_topology_spread(labels: dict[str, str]) -> KubeObject:
    return {
        "maxSkew": 1,
        "topologyKey": "kubernetes.io/hostname",
        "whenUnsatisfiable": "ScheduleAnyway",
        "labelSelector": {"matchLabels": labels},
        "matchLabelKeys": ["pod-template-hash"],  # ignore old pods during a rollout
    }
