"""Builds the Job that runs `llmservice inspect` with the model pod's placement and user."""

from typing import cast

from llm_core.contracts.container import TERMINATION_LOG
from llm_core.model_files.fingerprint import includes_smoothquant
from llm_core.model_files.stores.urls import StoreLocation
from llm_core.sizing.gpus import RECOMMENDED_GPU_TYPES
from llm_operator.api.env_expansion import escape_variable_references
from llm_operator.api.llmservice import LLMService
from llm_operator.api.model_source import ModelSpec
from llm_operator.api.spec import GpuSpec, LLMServiceSpec
from llm_operator.config import GpuConfig, OperatorConfig
from llm_operator.kube.accessors import get_node_name, is_multi_node_claim, uses_claim
from llm_operator.kube.kinds import JOB, KubeObject
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.containers import API_KEYS_VOLUME_NAME
from llm_operator.manifests.gpus import get_gpu_products, resolve_gpu_type
from llm_operator.manifests.images import get_stock_engine
from llm_operator.manifests.metadata import (
    COMPONENT_LABEL,
    SERVICE_LABEL,
    build_child,
    build_child_name,
    drop_empty_fields,
)
from llm_operator.manifests.pinned_files import get_checked_directories, get_fingerprint
from llm_operator.manifests.pod import build_pod_spec
from llm_operator.manifests.runtime_settings import ResolvedService, ResolvedSpec, to_env_variables
from llm_operator.manifests.spec_hash import get_desired_version, get_file_change
from llm_operator.manifests.store_env import add_store_env
from llm_operator.manifests.volumes import BASE_MODEL_PATH, MODEL_VOLUME_NAME, get_subpaths_by_mount
from llm_operator.state.observed import ObservedState

PREFLIGHT_COMPONENT = "preflight"
"""The value of the component label on the Job and its pod."""


SOURCE_MOUNT_PATH = "/data/preflight-source"

_GPU_MEMORY_LABEL = "nvidia.com/gpu.memory"
# For other products the nodes' memory label takes precedence: some RTX 4090s have 48 GB.
_FIXED_SIZE_PRODUCTS = {product for gpu in RECOMMENDED_GPU_TYPES for product in gpu.products}
_JOB_RESOURCES = {
    "requests": {"cpu": "100m", "memory": "128Mi"},
    "limits": {"cpu": "1", "memory": "512Mi"},
}
# Fields that would claim a GPU, start other containers, or prevent the Job from starting.
_EXCLUDED_POD_FIELDS = {
    "initContainers",
    "readinessGates",
    "resourceClaims",
    "resources",
    "runtimeClassName",
    "terminationGracePeriodSeconds",
    "topologySpreadConstraints",
}


def get_job_name(service: LLMService) -> str:
    return build_child_name(service.metadata, f"check-{get_desired_version(service)[:8]}")


def build_preflight_job(
    service: ResolvedService, config: OperatorConfig, observed: ObservedState
) -> KubeObject:
    model_pod = build_pod_spec(service, config)
    container = _build_container(model_pod["containers"][0], service.spec, config, observed)
    if (change := get_file_change(service)) and change.previous_check:
        container["args"].insert(0, f"--previous-check={change.previous_check}")
    return _build_job(service, observed, model_pod, container, get_job_name(service))


def build_files_job(
    service: LLMService,
    config: OperatorConfig,
    observed: ObservedState,
    template: PodTemplate,
    name: str,
) -> KubeObject:
    """Build a Job that checks and fingerprints the files of a stored `template`, with no spec."""
    model_pod = cast("KubeObject", template["spec"])
    model_container = model_pod["containers"][0]
    mounts = {mount["mountPath"]: mount for mount in model_container["volumeMounts"]}
    directories = get_checked_directories(template)
    options = [
        *_build_pin_flags(
            {path: f"{SOURCE_MOUNT_PATH}/{mounts[path].get('subPath', '')}" for path in directories}
        ),
        *_build_files_only_flags(has_base=BASE_MODEL_PATH in directories),
        *([] if includes_smoothquant(get_fingerprint(template) or "") else ["--quantization=none"]),
    ]
    args = list(map(escape_variable_references, options))
    container = _build_inspect_container(model_container, config, {"args": args})
    return _build_job(service, observed, model_pod, container, name)


def _build_job(
    service: LLMService,
    observed: ObservedState,
    model_pod: KubeObject,
    container: KubeObject,
    job_name: str,
) -> KubeObject:
    mounted_names = {mount["name"] for mount in container["volumeMounts"]}
    pod = {
        **{name: value for name, value in model_pod.items() if name not in _EXCLUDED_POD_FIELDS},
        "containers": [container],
        "volumes": [volume for volume in model_pod["volumes"] if volume["name"] in mounted_names],
        "affinity": drop_empty_fields({"nodeAffinity": _build_node_affinity(model_pod, observed)}),
        "restartPolicy": "Never",
    }
    labels = {SERVICE_LABEL: service.metadata.name, COMPONENT_LABEL: PREFLIGHT_COMPONENT}
    template = {"metadata": {"labels": labels}, "spec": drop_empty_fields(pod)}
    job = build_child(JOB, service.metadata, {"backoffLimit": 0, "template": template}, job_name)
    job["metadata"]["labels"] |= labels
    return job


def _build_container(
    model_container: KubeObject,
    spec: ResolvedSpec,
    config: OperatorConfig,
    observed: ObservedState,
) -> KubeObject:
    options = [
        *_build_pin_flags(_build_mount_map(spec.model)),
        *(_build_gpu_flags(spec.gpu, config.gpu, observed) if spec.gpu else []),
        *([] if get_stock_engine(spec) else ["--custom-image"]),
    ]
    fields = {
        # The kubelet expands $(NAME): in the user's flags, as it does for the model's pod.
        "args": [*map(escape_variable_references, options), *_build_runtime_flags(spec)],
        "env": add_store_env(_build_env(model_container["env"], spec), spec.model),
        "envFrom": model_container.get("envFrom"),
    }
    return _build_inspect_container(model_container, config, fields)


def _build_inspect_container(
    model_container: KubeObject, config: OperatorConfig, fields: KubeObject
) -> KubeObject:
    # Mount the volume root: with an invalid subPath, the kubelet fails before the check runs.
    root_mount = {"name": MODEL_VOLUME_NAME, "mountPath": SOURCE_MOUNT_PATH, "readOnly": True}
    other_mounts = [
        mount
        for mount in model_container["volumeMounts"]
        if mount["name"] not in (MODEL_VOLUME_NAME, API_KEYS_VOLUME_NAME)
    ]
    container = {
        "name": model_container["name"],
        "image": config.operator_image,
        "command": ["llmservice", "inspect"],
        **fields,
        "volumeMounts": [root_mount, *other_mounts],
        "resources": _JOB_RESOURCES,
        "securityContext": model_container.get("securityContext"),
        "terminationMessagePolicy": "FallbackToLogsOnError",
    }
    return drop_empty_fields(container)


def _build_pin_flags(sources_by_mount: dict[str, str]) -> list[str]:
    mount_flags = (f"--mount={path}={source}" for path, source in sources_by_mount.items())
    return [f"--report={TERMINATION_LOG}", "--pin", *mount_flags]


def _build_mount_map(model: ModelSpec) -> dict[str, str]:
    if store := model.store:
        subdirectories = get_subpaths_by_mount(model).items()
        return {path: StoreLocation(store.url, name).url for path, name in subdirectories}
    hub = model.huggingface
    prefix = f"{hub.id}@{hub.revision or 'main'}:" if hub else f"{SOURCE_MOUNT_PATH}/"
    return {
        mount_path: prefix + subdirectory
        for mount_path, subdirectory in get_subpaths_by_mount(model).items()
    }


def _build_gpu_flags(gpu: GpuSpec, config: GpuConfig, observed: ObservedState) -> list[str]:
    count_flags = [f"--count={gpu.count}"] if gpu.count else []
    gpu_type = resolve_gpu_type(gpu, config)
    name = gpu_type.name if gpu_type else gpu.type or "GPU"
    products = get_gpu_products(gpu.type, config) if gpu.type else None
    if gpu_type and products and _FIXED_SIZE_PRODUCTS.issuperset(products):
        return [f"--gpu={name}", *count_flags]
    node_labels = [node["metadata"].get("labels", {}) for node in observed.cluster.nodes or ()]
    memory_sizes = {
        int(size)
        for labels in node_labels
        if (products is None or labels.get(config.product_label) in products)
        and (size := labels.get(_GPU_MEMORY_LABEL, "")).isdigit()
        and int(size)
    }
    return [
        f"--gpu={name}",
        *count_flags,
        *(f"--gpu-memory={memory_mib}" for memory_mib in sorted(memory_sizes)),
    ]


def _build_runtime_flags(spec: LLMServiceSpec) -> list[str]:
    if spec.uses_runtime:
        return [*spec.command[1:], *spec.args]
    return _build_files_only_flags(has_base=spec.model.base_path is not None)


def _build_files_only_flags(*, has_base: bool) -> list[str]:
    return ["--files-only", *([f"--base-model-path={BASE_MODEL_PATH}"] if has_base else [])]


def _build_env(model_env: list[KubeObject], spec: ResolvedSpec) -> list[KubeObject]:
    """Add the variables that the model image and a group's pods would set to `model_env`."""
    if not (settings := spec.runtime_settings):
        return model_env
    implicit_env = to_env_variables({"engine": settings.engine, "num_nodes": str(spec.nodes)})
    user_names = {variable["name"] for variable in model_env}
    operator_env = [
        {"name": name, "value": value}
        for name, value in implicit_env.items()
        if name not in user_names
    ]
    return operator_env + model_env


def _build_node_affinity(model_pod: KubeObject, observed: ObservedState) -> KubeObject | None:
    if node := _find_node_using_claim(observed):
        terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]
        return {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    affinity: KubeObject | None = model_pod.get("affinity", {}).get("nodeAffinity")
    return affinity


def _find_node_using_claim(observed: ObservedState) -> str | None:
    """Return the node that has the ReadWriteOnce claim mounted, since no other can mount it."""
    claim = observed.cluster.claim
    if not claim or is_multi_node_claim(claim):
        return None
    pods = (*observed.pods, *observed.cluster.pods_using_claim)
    node_names = (get_node_name(pod) for pod in pods if uses_claim(pod, claim))
    return next(filter(None, node_names), None)
