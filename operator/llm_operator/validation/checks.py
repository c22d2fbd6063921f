"""Spec validation and warnings.

A failed check raises SpecError, which leaves running pods unchanged. The `find_*` and `describe_*`
functions return messages instead.
"""

import re

from llm_core.errors import SettingError
from llm_core.settings import Settings
from llm_core.settings.table import SETTING_INFO
from llm_core.sizing.cuda import describe_old_gpu, is_too_old_for_vllm
from llm_core.sizing.footprint import validate_cpu_kv_offload
from llm_core.sizing.gpus import find_gpu_type, suggest_gpu_type
from llm_operator.api.llmservice import LLMService
from llm_operator.api.model_source import SOURCE_FIELDS
from llm_operator.api.spec import LLMServiceSpec
from llm_operator.api.status import PodSizing
from llm_operator.config import GpuConfig, OperatorConfig
from llm_operator.errors import SpecError
from llm_operator.kube.kinds import KubeObject
from llm_operator.manifests.context import BuildContext
from llm_operator.manifests.gpus import find_chart_products, get_gpu_products, resolve_gpu_type
from llm_operator.manifests.images import get_stock_engine, resolve_image
from llm_operator.manifests.pod import build_pod_spec
from llm_operator.manifests.router_settings import has_unmounted_keys_directory
from llm_operator.manifests.runtime_settings import (
    ResolvedService,
    ResolvedSpec,
    get_min_gpu_count,
    get_spec_field_settings,
    resolve_runtime_settings,
    resolve_service,
)
from llm_operator.manifests.volumes import get_storage_hosts
from llm_operator.validation.host_memory import describe_kv_offload_overflow

# The source of each setting that the operator manages.
_SPEC_FIELD_BY_SETTING = {
    "base_model_path": "spec.model.basePath",
    "adapter": "spec.model.adapters",
    "api_keys_dir": "spec.apiKeys",
    "port": "spec.port",
    "public_port": "the operator",
    "router_token_file": "the operator",
    **dict.fromkeys(("num_nodes", "node_rank", "leader_host", "leader_port"), "spec.nodes"),
}
_OPTIONAL_MANAGED_SETTINGS = {"base_model_path", "adapter", "api_keys_dir"}

_MIG_PREFIX = "nvidia.com/mig-"
# Extended resources of device plugins, such as amd.com/gpu and tencent.com/vcuda-core.
_GPU_RESOURCE = re.compile(r"nvidia\.com/.+|.+/.*(gpu|vcuda).*")


def validate_service(
    service: LLMService, config: OperatorConfig, context: BuildContext
) -> ResolvedService:
    """Return `service` with its runtime settings resolved, or raise SpecError."""
    resolve_image(service.spec, config)
    _validate_storage(service.spec, config, context)
    _validate_no_gpu_in_resources(service.spec, config)
    service = resolve_service(service)
    spec = service.spec
    _validate_gpu_count(spec)
    if settings := spec.runtime_settings:
        _validate_no_conflicting_settings(spec, settings)
        _validate_kv_offload(service, config, settings)
    container = build_pod_spec(service, config)["containers"][0]
    _validate_gpu_resources(spec, container, config)
    if spec.router.enabled and has_unmounted_keys_directory(spec, container):
        raise SpecError(
            "spec.env or spec.args: the router cannot read the API keys in API_KEYS_DIR; set their "
            "Secret in spec.apiKeys instead, or set spec.router.enabled to false"
        )
    return service


def _validate_storage(spec: LLMServiceSpec, config: OperatorConfig, context: BuildContext) -> None:
    hosts, allowed_hosts = get_storage_hosts(spec.model), config.storage.allowed_hosts
    if store := spec.model.store:  # pods connect to it themselves, so it needs no volume
        name = next(name for name in SOURCE_FIELDS if getattr(spec.model, name))
        _validate_hosts(f"spec.model.{name}", [store.host], allowed_hosts)
    if not hosts:
        return
    field = "spec.model.cfs" if spec.model.cfs else "spec.model.goosefs"
    if config.namespaces:
        raise SpecError(
            f"{field}: a namespace-scoped operator cannot create PersistentVolumes; "
            "create one and set its claim in spec.model.pvc"
        )
    # The restricted level forbids inline NFS volumes, and the operator must not bypass that.
    if context.is_namespace_restricted and not allowed_hosts:
        raise SpecError(
            f"{field}: this namespace enforces the restricted Pod Security level, so "
            f"{hosts[0]} must be in the chart's storage.allowedHosts"
        )
    _validate_hosts(field, hosts, allowed_hosts)


def _validate_hosts(field: str, hosts: list[str], allowed_hosts: list[str]) -> None:
    if allowed_hosts and (
        disallowed_hosts := [host for host in hosts if host not in allowed_hosts]
    ):
        raise SpecError(
            f"{field}: {disallowed_hosts[0]} is not an allowed host; "
            f"use {', '.join(allowed_hosts)}, or add it to the chart's storage.allowedHosts"
        )


def is_gpu_resource(name: str) -> bool:
    return _GPU_RESOURCE.fullmatch(name) is not None


def _validate_no_gpu_in_resources(spec: LLMServiceSpec, config: OperatorConfig) -> None:
    resource = config.gpu.resource_name
    if spec.resources and any(
        resource in quantities for quantities in spec.resources.to_manifest().values()
    ):
        raise SpecError(
            f"spec.resources: move {resource} to spec.gpu.count, which also picks the GPU image"
        )


def _validate_gpu_count(spec: ResolvedSpec) -> None:
    if spec.gpu and spec.gpu.count and (min_gpu_count := get_min_gpu_count(spec)) > spec.gpu.count:
        raise SpecError(
            f"spec.gpu.count: TP × WORKER_NUM needs {min_gpu_count} GPUs in each pod, not "
            f"{spec.gpu.count}; raise the count, or lower TP or WORKER_NUM"
        )


def _validate_gpu_resources(
    spec: LLMServiceSpec, container: KubeObject, config: OperatorConfig
) -> None:
    """Reject GPU resources that the model's `container`, after `spec.podTemplate`, cannot use."""
    resources = container.get("resources", {})
    names = [*resources.get("limits", {}), *resources.get("requests", {})]
    gpu_image_by_cpu_image = {
        images.cpu: images.gpu for images in config.images.values() if images.cpu != images.gpu
    }
    for name in filter(is_gpu_resource, names):
        field, default_resource = "spec.resources or spec.podTemplate", config.gpu.resource_name
        if spec.gpu and name.startswith(_MIG_PREFIX) and name != default_resource:
            raise SpecError(
                f"{field}: with spec.gpu, the pod would request {default_resource} as well as "
                f"{name}; remove one of them, or set the chart's gpu.resourceName to {name}"
            )
        if not spec.gpu and (gpu_image := gpu_image_by_cpu_image.get(container["image"])):
            fix = (
                "move it to spec.gpu.count"
                if name == default_resource
                else f"set spec.image to a GPU image such as {gpu_image}, or set the chart's "
                f"gpu.resourceName to {name} and use spec.gpu"
            )
            raise SpecError(f"{field}: the CPU image cannot use {name}; {fix}")


def _validate_kv_offload(
    service: ResolvedService, config: OperatorConfig, settings: Settings
) -> None:
    if service.spec.gpu is None:
        try:
            validate_cpu_kv_offload(settings)
        except SettingError as error:
            raise SpecError(f"spec.env or spec.args: {error}, or set spec.gpu") from None
    elif overflow := describe_kv_offload_overflow(service, config, PodSizing()):
        raise SpecError(f"spec.env or spec.args: {overflow}")


def _validate_no_conflicting_settings(spec: LLMServiceSpec, settings: Settings) -> None:
    """Reject a variable or flag that contradicts the corresponding spec field."""
    baseline_settings = resolve_runtime_settings(
        spec.model_copy(update={"env": [], "command": [], "args": []})
    )
    managed_settings = get_spec_field_settings(spec)
    value_from_names = {variable.name for variable in spec.env if variable.value_from}
    for name, field in _SPEC_FIELD_BY_SETTING.items():
        if name in _OPTIONAL_MANAGED_SETTINGS and name not in managed_settings:
            continue
        variable = SETTING_INFO[name].env_var
        if (
            getattr(settings, name) != getattr(baseline_settings, name)
            or variable in value_from_names
        ):
            raise SpecError(
                f"spec.env or spec.args: {variable} is set by {field}; remove it and its flag"
            )


_SETTING_VARIABLES = [info.env_var for info in SETTING_INFO.values()]
_MIN_TYPO_LENGTH = 5  # TZ is not a typo of TP, nor FEED of SEED


def find_misspelled_settings(spec: LLMServiceSpec) -> list[str]:
    """Return a warning for each variable that resembles a setting and is silently ignored."""
    if not spec.uses_runtime:
        return []
    return [
        f"{variable.name} is not a setting, and has no effect. Did you mean {setting}?"
        for variable in spec.env
        if variable.name not in _SETTING_VARIABLES
        for setting in _SETTING_VARIABLES
        if _is_typo(variable.name.upper().replace("-", "_"), setting)
    ]


def _is_typo(actual: str, expected: str) -> bool:
    """Return whether the names differ by at most one edit or adjacent transposition."""
    if len(expected) < _MIN_TYPO_LENGTH:
        return actual == expected
    while actual and actual[0] == expected[:1]:
        actual, expected = actual[1:], expected[1:]
    swapped = actual[:2][::-1] + actual[2:]
    return expected in (actual[1:], swapped) or expected[1:] in (actual, actual[1:])


def describe_unknown_gpu(spec: LLMServiceSpec, config: GpuConfig) -> str | None:
    """Return a warning if `spec.gpu.type` is neither a built-in type nor one of the chart's."""
    name = spec.gpu.type if spec.gpu else None
    if not name or find_gpu_type(name) or find_chart_products(name, config):
        return None
    return (
        f"spec.gpu.type: {name} is not a known GPU type{suggest_gpu_type(name)}, so pods run "
        f"only on nodes labelled {config.product_label}={name}"
    )


def describe_unsupported_gpu(spec: ResolvedSpec, config: GpuConfig) -> str | None:
    """Return the cause and the fix if `spec.image` cannot run on `spec.gpu.type`."""
    gpu = spec.gpu
    if not (gpu and gpu.type) or get_stock_engine(spec) != "vllm":
        return None
    known_type = resolve_gpu_type(gpu, config)
    name = known_type.name if known_type else get_gpu_products(gpu.type, config)[0]
    if not is_too_old_for_vllm(name):
        return None
    return describe_old_gpu(name, spec.runtime_settings, gpu.count)
