"""Lets a pod take its LoRA adapters from a ConfigMap, so that they change without a restart.

Its template names no adapter. The pod mounts the root of the model source, or has a sidecar that
downloads the listed adapters.
"""

import json
from pathlib import PurePosixPath

import msgspec

from llm_core.contracts.container import ADAPTERS_PATH, RESTART_GROUP_FILE_VARIABLE
from llm_core.contracts.download import AdapterDownloads
from llm_core.model_files.lora import DEFAULT_VLLM_RANK, round_up_vllm_rank
from llm_operator.api.llmservice import LLMService, ObjectMeta
from llm_operator.api.status import AdapterSet, PreflightStatus
from llm_operator.config import OperatorConfig
from llm_operator.kube.kinds import KubeObject
from llm_operator.kube.objects import AnyPod
from llm_operator.manifests.containers import (
    DOWNLOAD_CONTAINER_NAME,
    RESTRICTED_CONTAINER_FIELDS,
    build_sidecar_resources,
)
from llm_operator.manifests.images import is_current_image
from llm_operator.manifests.metadata import build_child_name, drop_empty_fields, get_annotation
from llm_operator.manifests.runtime_settings import ResolvedService, ResolvedSpec, to_env_variables
from llm_operator.manifests.spec_hash import compute_spec_hash, get_desired_version
from llm_operator.manifests.volumes import ADAPTER_SOURCE_PATH, MODEL_VOLUME_NAME

# Copies the ConfigMap's list to live pods, because a pod update makes the kubelet refresh its
# volumes at once. Templates that predate the ConfigMap mount this annotation.
ADAPTER_LIST_ANNOTATION = "llmservice.dev/adapters"
RESTART_GROUP_ANNOTATION = "llmservice.dev/restart-group"
ADAPTER_LIST_VOLUME_NAME = "llmservice-adapters"

_CAPACITY_ANNOTATION = "llmservice.dev/adapter-capacity"
_LIST_PATH = PurePosixPath("/etc/llmservice/adapters/adapters.json")
_RESTART_GROUP_PATH = _LIST_PATH.with_name("restart-group")
_LIST_MOUNT = {
    "name": ADAPTER_LIST_VOLUME_NAME,
    "mountPath": str(_LIST_PATH.parent),
    "readOnly": True,
}
_SIDECAR_NAME = "sync-adapters"  # also its volume's name
# A router's defaults. With zero, a LimitRange's minimum would reject the pod.
_SIDECAR_REQUESTS = {"cpu": "50m", "memory": "96Mi"}
_SIDECAR_LIMITS = {"cpu": "100m", "memory": "256Mi"}
_DOWNLOADED_LIST_PATH = f"{ADAPTER_SOURCE_PATH}/{_LIST_PATH.name}"


class AdapterCapacity(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """Which adapters a template's pods can load. It is stored in an annotation."""

    key: str  # of the template's `AdapterSet`
    spec_hash: str  # of the spec without adapters
    rank: int | None  # None if the engine has no LoRA buffers, or restarts to change them
    has_embeddings: bool
    gpu_count: int
    download_fingerprint: str | None = None  # of the base model, if it is downloaded


def get_adapter_capacity(template: AnyPod) -> AdapterCapacity | None:
    """Return None if the adapters of `template` are fixed."""
    try:
        text = get_annotation(template, _CAPACITY_ANNOTATION) or ""
        return msgspec.json.decode(text, type=AdapterCapacity)
    except msgspec.DecodeError:
        return None


def compute_required_capacity(
    service: ResolvedService, preflight: PreflightStatus, *, has_fixed_buffers: bool
) -> AdapterCapacity:
    spec, settings = service.spec, service.spec.runtime_settings
    rank = None
    if has_fixed_buffers and settings and settings.engine == "vllm":
        rank = max(preflight.lora_rank or 1, settings.max_lora_rank or DEFAULT_VLLM_RANK)
    return AdapterCapacity(
        key=get_desired_version(service),
        spec_hash=compute_spec_hash(remove_adapters(service)),
        rank=rank and round_up_vllm_rank(rank),
        has_embeddings=bool(rank and spec.gpu and preflight.lora_embeddings),
        gpu_count=preflight.sizing.gpu_count or 0,
        download_fingerprint=get_base_fingerprint(preflight) if spec.model.is_downloaded else None,
    )


def get_base_fingerprint(preflight: PreflightStatus) -> str | None:
    return preflight.base_fingerprint or preflight.fingerprint


def supports_live_adapters(
    service: ResolvedService, config: OperatorConfig, image: str, preflight: PreflightStatus
) -> bool:
    spec, settings = service.spec, service.spec.runtime_settings
    patch = spec.pod_template.spec if spec.pod_template else {}
    return bool(
        settings
        and not (settings.adapters_file or settings.model_repository)
        and is_current_image(image, config)
        # The Job has read the files, through the root of the source.
        and get_base_fingerprint(preflight)
        and (preflight.lora_rank or not spec.model.adapters)
        # A group's engine cannot restart, and its pods would finish downloads at different times.
        and (spec.nodes == 1 or (spec.model.adapters and not spec.model.is_downloaded))
        and (spec.model.is_downloaded or not _may_run_model_code(spec))
        and ADAPTERS_PATH not in json.dumps(patch)  # which refers to the fixed mounts
    )


def _may_run_model_code(spec: ResolvedSpec) -> bool:
    """Such code could read the other models of a mounted source."""
    settings = spec.runtime_settings
    (variable_name,) = to_env_variables({"trust_remote_code": ""})
    return bool(
        (settings and settings.trust_remote_code)
        or any(variable.name == variable_name and variable.value_from for variable in spec.env)
        or (spec.env_from and not spec.model.adapters)  # the operator cannot read its variables
    )


def remove_adapters[Service: LLMService](service: Service) -> Service:
    model = service.spec.model.model_copy(update={"adapters": []})
    return service.model_copy(update={"spec": service.spec.model_copy(update={"model": model})})


def add_adapter_list(pod: KubeObject, service: ObjectMeta, capacity: AdapterCapacity) -> KubeObject:
    model, *sidecars = pod["containers"]
    list_path, source_volume_name, volumes = str(_LIST_PATH), MODEL_VOLUME_NAME, []
    if capacity.download_fingerprint:
        list_path, source_volume_name = _DOWNLOADED_LIST_PATH, _SIDECAR_NAME
        sidecars.append(_build_download_sidecar(pod))
        volumes.append({"name": _SIDECAR_NAME, "emptyDir": {}})
    settings = {"adapters_file": list_path}
    if capacity.rank:
        settings["max_lora_rank"] = str(capacity.rank)
    variables = to_env_variables(settings) | {RESTART_GROUP_FILE_VARIABLE: str(_RESTART_GROUP_PATH)}
    env_names = {variable["name"] for variable in model["env"]}
    env = [{"name": name, "value": variables[name]} for name in variables if name not in env_names]
    source_mount = {"name": source_volume_name, "mountPath": ADAPTER_SOURCE_PATH, "readOnly": True}
    model = model | {
        "env": [*env, *model["env"]],
        "volumeMounts": [*model["volumeMounts"], source_mount, _LIST_MOUNT],
    }
    volumes.append(_build_list_volume(service, capacity))
    return pod | {"containers": [model, *sidecars], "volumes": [*pod["volumes"], *volumes]}


def remove_adapter_list(pod: KubeObject) -> KubeObject:
    """Return a pod spec that can be compared with another version's, whose list has another key."""
    volumes = [item for item in pod["volumes"] if item["name"] != ADAPTER_LIST_VOLUME_NAME]
    return pod | {"volumes": volumes}


def _build_list_volume(service: ObjectMeta, capacity: AdapterCapacity) -> KubeObject:
    list_item = {"key": capacity.key, "path": _LIST_PATH.name}
    group_field = {"fieldPath": f"metadata.annotations['{RESTART_GROUP_ANNOTATION}']"}
    sources = [
        {"configMap": {"name": get_adapter_config_map_name(service), "items": [list_item]}},
        {"downwardAPI": {"items": [{"path": _RESTART_GROUP_PATH.name, "fieldRef": group_field}]}},
    ]
    return {"name": ADAPTER_LIST_VOLUME_NAME, "projected": {"sources": sources}}


def _build_download_sidecar(pod: KubeObject) -> KubeObject:
    """It has the download container's credentials. As the last container, it delays no start."""
    (download,) = (
        item for item in pod["initContainers"] if item["name"] == DOWNLOAD_CONTAINER_NAME
    )
    sidecar = {
        "name": _SIDECAR_NAME,
        "image": download["image"],
        "command": ["python", "-m", "llm_operator.download_adapters"],
        "args": [download["args"][0], str(_LIST_PATH), _DOWNLOADED_LIST_PATH],
        "env": download["env"],
        "envFrom": download.get("envFrom"),
        "resources": build_sidecar_resources(download, _SIDECAR_REQUESTS, _SIDECAR_LIMITS),
        "volumeMounts": [
            *(mount for mount in download["volumeMounts"] if mount["name"] != MODEL_VOLUME_NAME),
            {"name": _SIDECAR_NAME, "mountPath": ADAPTER_SOURCE_PATH},
            _LIST_MOUNT,
        ],
        **RESTRICTED_CONTAINER_FIELDS,
        "securityContext": download.get("securityContext"),
    }
    return drop_empty_fields(sidecar)


def build_capacity_annotation(capacity: AdapterCapacity | None) -> dict[str, str]:
    return {_CAPACITY_ANNOTATION: msgspec.json.encode(capacity).decode()} if capacity else {}


def get_adapter_config_map_name(service: ObjectMeta) -> str:
    return build_child_name(service, "adapters")


def mounts_adapter_config_map(pod: AnyPod) -> bool:
    return any(
        volume["name"] == ADAPTER_LIST_VOLUME_NAME and "projected" in volume
        for volume in pod["spec"].get("volumes", [])
    )


def format_adapter_list(adapter_set: AdapterSet, capacity: AdapterCapacity) -> str:
    """Return the file that a pod mounts: the sidecar's input, or else ADAPTERS_FILE."""
    if capacity.download_fingerprint:
        downloads = AdapterDownloads(adapter_set.paths, adapter_set.commit)
        return msgspec.json.encode(downloads, order="sorted").decode()
    paths = {name: f"{ADAPTER_SOURCE_PATH}/{path}" for name, path in adapter_set.paths.items()}
    return json.dumps(paths, sort_keys=True)
