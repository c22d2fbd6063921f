"""Describes the model, GPUs and image that are serving.

They are read from pod templates, since the spec may have changed. Templates of every release have
these fields.
"""

from collections.abc import Iterable
from pathlib import PurePosixPath

from llm_core.contracts.container import ADAPTERS_PATH, MODEL_PATH
from llm_core.model_files.stores.urls import StoreLocation, is_store_url
from llm_core.sizing.gpus import GPU_TYPES
from llm_operator.api.model_source import format_directory_label
from llm_operator.api.status import AdapterSet
from llm_operator.config import GpuConfig
from llm_operator.kube.objects import PodTemplate
from llm_operator.manifests.containers import DOWNLOAD_COMMAND
from llm_operator.manifests.gpus import get_gpu_products
from llm_operator.manifests.spec_hash import get_spec_hash
from llm_operator.rollout.adapters import find_adapter_set
from llm_operator.state.node_resources import get_requested_gpus, get_required_products
from llm_operator.state.workload import WorkloadState
from llm_operator.validation.checks import is_gpu_resource


def get_serving_templates(workload: WorkloadState) -> list[PodTemplate]:
    """Return each ready replica's template, outdated first, or else the one that new pods use."""
    revisions = workload.revisions
    pods = sorted((pods[0] for pods in workload.ready_replicas), key=workload.is_current)
    # The template is preferred because an admission webhook may have changed the pod.
    templates = [revisions.templates.get(get_spec_hash(pod) or "", pod) for pod in pods]
    return templates or list(filter(None, [revisions.desired_template]))


def join_distinct(values: Iterable[str]) -> str | None:
    return ", ".join(dict.fromkeys(values)) or None


def get_model_label(template: PodTemplate) -> str:
    """Return the `ModelSpec.display_name` of the spec that `template` was built from."""
    pod = template["spec"]
    mounts = pod["containers"][0].get("volumeMounts", [])
    paths = (mount.get("subPath", "") for mount in mounts if mount.get("mountPath") == MODEL_PATH)
    path = next(paths, "")
    for container in pod.get("initContainers", []):
        if container.get("command") == DOWNLOAD_COMMAND and container.get("args"):
            source = str(container["args"][0])
            return StoreLocation(source, path).url if is_store_url(source) else source
    return format_directory_label(path)


def list_adapter_names(templates: Iterable[PodTemplate], sets: list[AdapterSet]) -> list[str]:
    names: set[str] = set()
    for template in templates:
        if adapter_set := find_adapter_set(template, sets):
            names.update(adapter_set.paths)
        mounts = template["spec"]["containers"][0].get("volumeMounts", [])
        paths = (PurePosixPath(mount.get("mountPath", "")) for mount in mounts)
        names.update(path.name for path in paths if str(path.parent) == ADAPTERS_PATH)
    return sorted(names)


def describe_gpus(template: PodTemplate, requested_type: str | None, config: GpuConfig) -> str:
    """Describe the GPUs of `template`, as `requested_type` if that selects the same nodes."""
    count, products = get_requested_gpus(template, config), get_required_products(template, config)
    if not count:  # it may request another device plugin's resource, such as a MIG profile
        limits = template["spec"]["containers"][0].get("resources", {}).get("limits", {})
        names = filter(is_gpu_resource, limits)
        return next((f"{limits[name]} x {name}" for name in names), format_gpus(0, None))
    if not products:
        return format_gpus(count, None)
    # An alias is the last of its own product labels.
    known_types = (gpu.name for gpu in GPU_TYPES)
    types = filter(None, [requested_type, *config.types, *known_types, products[-1]])
    matching = (name for name in types if set(get_gpu_products(name, config)) == set(products))
    return format_gpus(count, next(matching, " or ".join(products)))


def format_gpus(count: int, gpu_type: str | None) -> str:
    return f"{count} x {gpu_type or 'GPU'}" if count else "CPU"
