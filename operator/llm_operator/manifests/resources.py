"""A model pod's resource requests and limits, and its serverless annotations.

Tencent Kubernetes Engine sizes a serverless pod's VM from those annotations.
"""

import math

from llm_core.sizing.footprint import get_kv_offload_bytes
from llm_core.sizing.gpus import GpuType
from llm_core.sizing.quantization import BITS_PER_WEIGHT
from llm_core.units import GIB, MIB
from llm_operator.api.status import PodSizing
from llm_operator.config import GpuConfig
from llm_operator.kube.kinds import KubeObject
from llm_operator.manifests.gpus import find_serverless_type, resolve_gpu_type
from llm_operator.manifests.metadata import drop_empty_fields
from llm_operator.manifests.runtime_settings import ResolvedSpec, get_min_gpu_count

# Weights are staged in host memory before they reach the GPU. The smallest common instances
# have 4 cores per GPU, and 40 GiB for a 32 GiB V100, part of which the node reserves.
_CORES_PER_GPU = 3
_EXTRA_MIB_PER_GPU = 2048
_DEFAULT_GPU_MEMORY_MIB = 16_384
_MIB_PER_CORE = 4096  # the ratio of general-purpose machines


def get_gpu_count(spec: ResolvedSpec, sizing: PodSizing) -> int:
    """Return the number of GPUs per pod."""
    if spec.gpu is None:
        return 0
    return spec.gpu.count or sizing.gpu_count or get_min_gpu_count(spec)


def get_kv_offload_mib(spec: ResolvedSpec, sizing: PodSizing) -> int:
    """Return the KV offload size per pod. Prefer preflight's value: only its Job sees `envFrom`."""
    if spec.gpu is None or not (settings := spec.runtime_settings):
        return 0
    return sizing.kv_offload_mib or math.ceil(get_kv_offload_bytes(settings) / MIB)


def build_container_resources(
    spec: ResolvedSpec, config: GpuConfig, sizing: PodSizing
) -> KubeObject:
    user_resources = spec.resources.to_manifest() if spec.resources else {}
    requests, limits = user_resources.get("requests", {}), user_resources.get("limits", {})
    # A request defaults to its limit, so add no default for a resource that the user set.
    user_resource_names = {*requests, *limits}
    for quantities, defaults in zip(
        (requests, limits), _build_default_resources(spec, config, sizing), strict=True
    ):
        quantities |= {
            name: quantity for name, quantity in defaults.items() if name not in user_resource_names
        }
    return drop_empty_fields({"requests": requests, "limits": limits})


def _build_default_resources(
    spec: ResolvedSpec, config: GpuConfig, sizing: PodSizing
) -> tuple[KubeObject, KubeObject]:
    """Return the default requests and limits."""
    if spec.gpu:
        gpu_count, gpu_type = get_gpu_count(spec, sizing), resolve_gpu_type(spec.gpu, config)
        gpu_memory_mib = gpu_type.smallest_card.memory_mib if gpu_type else _DEFAULT_GPU_MEMORY_MIB
        offload_mib = get_kv_offload_mib(spec, sizing)
        memory_mib = gpu_count * (gpu_memory_mib + _EXTRA_MIB_PER_GPU) + offload_mib
        limits: KubeObject = {config.resource_name: gpu_count}
        if (settings := spec.runtime_settings) and settings.model_repository:
            # A pool's pod caches models in half of its memory limit, unless that is configured.
            cache_gib = settings.model_cache_gib
            memory_mib += memory_mib if cache_gib is None else math.ceil(cache_gib * GIB / MIB)
            limits["memory"] = f"{memory_mib}Mi"
        return {"cpu": gpu_count * _CORES_PER_GPU, "memory": f"{memory_mib}Mi"}, limits
    if sizing.memory_mib:
        cpu, memory = f"{sizing.memory_mib * 1000 // _MIB_PER_CORE}m", f"{sizing.memory_mib}Mi"
        # The runtime sizes its cache from the limit.
        return {"cpu": cpu, "memory": memory}, {"memory": memory}
    return {}, {}


SERVERLESS_GPU_TYPE_ANNOTATION = "eks.tke.cloud.tencent.com/gpu-type"
SERVERLESS_DISK_SIZE_ANNOTATION = "eks.tke.cloud.tencent.com/root-cbs-size"

# The default of 20 GiB cannot hold a CUDA image's layers, compressed and unpacked.
_IMAGE_DISK_GIB = 60
_CHECKPOINT_BITS = 16


def build_serverless_annotations(
    spec: ResolvedSpec, config: GpuConfig, sizing: PodSizing
) -> dict[str, str]:
    gpu = find_serverless_type(spec, config)
    if not (gpu and gpu.serverless):
        return {}
    disk_gib = _IMAGE_DISK_GIB + _estimate_download_gib(spec, gpu, sizing)
    return {
        SERVERLESS_GPU_TYPE_ANNOTATION: gpu.serverless.name,
        SERVERLESS_DISK_SIZE_ANNOTATION: str(disk_gib),
    }


def _estimate_download_gib(spec: ResolvedSpec, gpu: GpuType, sizing: PodSizing) -> int:
    """Return the size of the largest checkpoint that the replica's GPUs could load."""
    if not spec.model.is_downloaded:
        return 0
    settings = spec.runtime_settings
    # At least twofold, for int8 weights or a float32 checkpoint.
    loaded_bits = BITS_PER_WEIGHT.get(
        settings.quantization if settings else "", _CHECKPOINT_BITS // 2
    )
    gpu_bytes = gpu.largest_card.memory_mib * MIB * get_gpu_count(spec, sizing) * spec.nodes
    return math.ceil(gpu_bytes / GIB * _CHECKPOINT_BITS / loaded_bits)
