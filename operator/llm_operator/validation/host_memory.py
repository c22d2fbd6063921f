"""Checks that a pod's memory limits can hold its offloaded KV cache blocks."""

import math

from llm_core.sizing.fit import ENGINE_MEMORY_BYTES, SERVER_MEMORY_BYTES
from llm_core.units import MIB
from llm_operator.api.status import PodSizing
from llm_operator.config import OperatorConfig
from llm_operator.manifests.pod import build_pod_spec
from llm_operator.manifests.resources import get_gpu_count, get_kv_offload_mib
from llm_operator.manifests.runtime_settings import ResolvedService


def describe_kv_offload_overflow(
    service: ResolvedService, config: OperatorConfig, sizing: PodSizing
) -> str | None:
    """Return the cause and the fix if a limit in `resources` or `podTemplate` is too low."""
    if not (offload_mib := get_kv_offload_mib(service.spec, sizing)):
        return None
    pod = build_pod_spec(service, config, sizing)
    process_mib = (
        SERVER_MEMORY_BYTES + get_gpu_count(service.spec, sizing) * ENGINE_MEMORY_BYTES
    ) // MIB
    cause = f"KV_OFFLOAD_GIB takes {offload_mib}Mi of /dev/shm in each pod"

    match pod["containers"][0]:
        case {"resources": {"limits": {"memory": limit}}} if (
            _parse_mib(limit) < offload_mib + process_mib
        ):
            return (
                f"{cause} and the processes at least {process_mib}Mi, but resources.limits.memory "
                f"is {limit}; raise it to {offload_mib + process_mib}Mi or more, or lower "
                "KV_OFFLOAD_GIB"
            )
    for volume in pod["volumes"]:
        match volume:
            case {"name": "shm", "emptyDir": {"sizeLimit": limit}} if (
                _parse_mib(limit) <= offload_mib  # vLLM's message queues and NCCL use it too
            ):
                return (
                    f"{cause}, but the sizeLimit of the volume shm in spec.podTemplate is "
                    f"{limit}; remove it, or lower KV_OFFLOAD_GIB"
                )
    return None


def _parse_mib(quantity: object) -> float:
    """Convert to MiB. An invalid quantity counts as unlimited: the API server will reject it."""
    # Imported here because it is slow, and `llmservice render` rarely needs it.
    from kubernetes.utils.quantity import parse_quantity

    try:
        return float(parse_quantity(str(quantity))) / MIB
    except ValueError:
        return math.inf
