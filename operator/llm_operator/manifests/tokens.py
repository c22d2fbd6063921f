"""The credentials that a service's pods present to each other.

They derive from the LLMService's UID, which is random and visible only through the Kubernetes API,
so the operator needs no access to Secrets and stores no state.
"""

import hmac
from collections.abc import Iterable
from pathlib import PurePosixPath

from llm_core.contracts.router_contract import ROUTER_TOKEN_VARIABLE
from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import AnyPod, ConfigMap, Pod
from llm_operator.manifests.metadata import build_child_name, build_config_map
from llm_operator.manifests.runtime_settings import to_env_variables

# Copies the ConfigMap's token to live pods, because a pod update makes the kubelet refresh its
# volumes at once. A pool's pods, and templates that predate the ConfigMap, mount this annotation.
ROUTER_TOKEN_ANNOTATION = "llmservice.dev/router-token"

_VOLUME_NAME = "llmservice-router"
_TOKEN_PATH = PurePosixPath("/etc/llmservice/router/token")


def derive_router_token(service: ObjectMeta) -> str:
    return _derive_token(service, "router")


def build_router_token_variable(service: ObjectMeta) -> KubeObject:
    return {"name": ROUTER_TOKEN_VARIABLE, "value": derive_router_token(service)}


def get_token_config_map_name(service: ObjectMeta) -> str:
    return build_child_name(service, "router-token")


def build_token_objects(
    service: ObjectMeta, model_pods: Iterable[AnyPod], token: str | None
) -> list[KubeObject]:
    """Build the ConfigMap with the `token` that pods require, if one of `model_pods` mounts it.

    Unlike an annotation, it reaches a pod that is created while no operator runs. Unlike the pod
    template, it can change without a rollout.
    """
    volumes = (volume for pod in model_pods for volume in pod["spec"].get("volumes", []))
    if not any(volume["name"] == _VOLUME_NAME and "configMap" in volume for volume in volumes):
        return []
    data = {_TOKEN_PATH.name: token or ""}
    return [build_config_map(service, get_token_config_map_name(service), data)]


def get_stored_token(config_map: ConfigMap) -> str | None:
    return config_map.get("data", {}).get(_TOKEN_PATH.name) or None


def add_credentials(pod: KubeObject, service: LLMService) -> KubeObject:
    """Return the model's pod spec with the router token's file and, for a group, its secret."""
    if not service.spec.uses_runtime:
        return pod
    settings = {"router_token_file": str(_TOKEN_PATH)}
    # `render` has no UID, and a secret derived from an empty one would be public.
    if service.spec.nodes > 1 and service.metadata.uid:
        settings["group_secret"] = _derive_token(service.metadata, "group")
    model, *sidecars = pod["containers"]
    env_names = {variable["name"] for variable in model["env"]}
    variables = to_env_variables(settings).items()
    env = [{"name": name, "value": value} for name, value in variables if name not in env_names]
    mount = {"name": _VOLUME_NAME, "mountPath": str(_TOKEN_PATH.parent), "readOnly": True}
    model = model | {"env": [*env, *model["env"]], "volumeMounts": [*model["volumeMounts"], mount]}
    volumes = [*pod.get("volumes", []), _build_token_volume(service.metadata)]
    return pod | {"containers": [model, *sidecars], "volumes": volumes}


def mounts_router_token(model_pod: Pod) -> bool:
    return any(volume["name"] == _VOLUME_NAME for volume in model_pod["spec"].get("volumes", []))


def sends_router_token(router_pod: Pod, service: ObjectMeta) -> bool:
    variable = build_router_token_variable(service)
    containers = router_pod["spec"]["containers"]
    return any(variable in container.get("env", []) for container in containers)


def _build_token_volume(service: ObjectMeta) -> KubeObject:
    if not service.is_pool:
        return {"name": _VOLUME_NAME, "configMap": {"name": get_token_config_map_name(service)}}
    # A pool always requires the token, so its pod template has the annotation.
    field = {"fieldPath": f"metadata.annotations['{ROUTER_TOKEN_ANNOTATION}']"}
    source = {"items": [{"path": _TOKEN_PATH.name, "fieldRef": field}]}
    return {"name": _VOLUME_NAME, "downwardAPI": source}


def _derive_token(service: ObjectMeta, purpose: str) -> str:
    return hmac.new(service.uid.encode(), purpose.encode(), "sha256").hexdigest()
