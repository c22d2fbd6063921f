"""Diagnoses an unschedulable pod. The most specific checks run first."""

from collections.abc import Sequence
from datetime import timedelta

from llm_core.sizing.cuda import IMAGE_CUDA_MAJOR, is_too_old_for_vllm
from llm_core.sizing.gpus import suggest_gpu_type
from llm_operator.config import GpuConfig
from llm_operator.diagnosis.result import (
    STARTING_REASON,
    Diagnosis,
    build_failed_diagnosis,
    build_pending_diagnosis,
    build_starting_diagnosis,
    format_excerpt,
)
from llm_operator.kube.accessors import get_condition, get_creation_time, get_name
from llm_operator.kube.objects import Node, Pod
from llm_operator.manifests.gpus import SERVERLESS_LABEL, SERVERLESS_LABEL_VALUE
from llm_operator.manifests.resources import SERVERLESS_GPU_TYPE_ANNOTATION
from llm_operator.state.node_resources import (
    get_allocatable_gpus,
    get_excluded_products,
    get_gpu_product,
    get_requested_gpus,
    get_required_products,
)
from llm_operator.state.workload import WorkloadState

GPUS_TAKEN_REASON, UNSCHEDULABLE_REASON = "GpusTaken", "Unschedulable"

_CLAIM_BINDING_TIMEOUT = timedelta(seconds=30)


def check_claim_binding(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    scheduling_error = get_scheduling_error(pod)
    if "persistentvolumeclaim" not in scheduling_error.lower():
        return None
    if (
        "unbound" in scheduling_error
        and workload.now - get_creation_time(pod) < _CLAIM_BINDING_TIMEOUT
    ):
        return build_starting_diagnosis(
            STARTING_REASON, f"Pod {get_name(pod)} waits for its claim to be bound."
        )
    return build_failed_diagnosis(
        "VolumeNotMounted",
        f"Pod {get_name(pod)} cannot mount its volume: {format_excerpt(scheduling_error)} "
        "Create the claim, or see `kubectl describe pvc` for why it is not bound.",
    )


def check_gpu_nodes(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    config, nodes = workload.gpu_config, workload.observed.cluster.nodes
    if not get_scheduling_error(pod) or not get_requested_gpus(pod, config):
        return None
    if nodes is not None:
        return _diagnose_nodes(pod, nodes, config)
    # A namespace-scoped operator cannot list nodes, so it relies on the scheduler's message.
    products = get_required_products(pod, config)
    if (
        products
        and "node affinity" in get_scheduling_error(pod)
        and "Insufficient" not in get_scheduling_error(pod)
    ):
        return build_pending_diagnosis(
            "NoSuchGpu",
            f"No node that pod {get_name(pod)} may use has {config.product_label} set to "
            f"{_format_products(products)}. Change spec.gpu.type, or add or label such a node.",
        )
    return None


def check_free_gpus(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    if f"Insufficient {workload.gpu_config.resource_name}" not in get_scheduling_error(pod):
        return None
    if workload.draining_pods:
        return build_starting_diagnosis(
            "Updating", f"Pod {get_name(pod)} waits for the GPUs of a pod that drains."
        )
    return build_pending_diagnosis(
        GPUS_TAKEN_REASON,
        f"Pod {get_name(pod)} needs {get_requested_gpus(pod, workload.gpu_config)} free GPU(s) "
        "on one node, and all matching GPUs are in use. Free some, add a node, or lower "
        f"{workload.replicas_field_path}.",
    )


def check_unschedulable(pod: Pod, workload: WorkloadState) -> Diagnosis | None:
    if not (scheduling_error := get_scheduling_error(pod)):
        return None
    if "Insufficient" in scheduling_error and workload.draining_pods:
        return build_starting_diagnosis(
            "Updating", f"Pod {get_name(pod)} waits for the resources of a pod that drains."
        )
    fix = "Lower spec.resources, tolerate the nodes' taints in spec.podTemplate, or add a node."
    if "Insufficient" in scheduling_error and workload.outdated_pods:
        fix += " With spec.rollout.strategy set to InPlace, an old pod is stopped first."
    return build_pending_diagnosis(
        UNSCHEDULABLE_REASON,
        f"No node can take pod {get_name(pod)}: {format_excerpt(scheduling_error)} {fix}",
    )


SCHEDULING_CHECKS = (check_claim_binding, check_gpu_nodes, check_free_gpus, check_unschedulable)


def get_scheduling_error(pod: Pod) -> str:
    """Return the scheduler's message if `pod` is unschedulable, otherwise an empty string."""
    scheduled = get_condition(pod, "PodScheduled")
    if scheduled.get("reason") != "Unschedulable":
        return ""
    return str(scheduled.get("message", "no node fits")).partition(" preemption:")[0]


def _diagnose_nodes(pod: Pod, nodes: Sequence[Node], config: GpuConfig) -> Diagnosis | None:
    regular_nodes = [node for node in nodes if not _is_serverless(node)]
    gpu_nodes = [node for node in regular_nodes if get_allocatable_gpus(node, config)]
    diagnosis = _diagnose_missing_gpus(pod, gpu_nodes, config)
    if diagnosis is None or len(regular_nodes) == len(nodes):
        return diagnosis
    if SERVERLESS_GPU_TYPE_ANNOTATION in pod["metadata"].get("annotations", {}):
        return None  # it may use the serverless nodes, so only the scheduler knows the cause
    return build_pending_diagnosis(
        diagnosis.reason,
        f"{diagnosis.message} Serverless nodes are not used: they need a spec.gpu.type that they "
        f"offer with a driver for CUDA {IMAGE_CUDA_MAJOR['vllm']} (angel-vllm) or "
        f"{IMAGE_CUDA_MAJOR['deepspeed']} (angel-deepspeed). See the chart's gpu.serverless and "
        "gpu.serverlessCudaMajor.",
    )


def _format_products(products: list[str]) -> str:
    return " or ".join(products) + suggest_gpu_type(products[0])


def _is_serverless(node: Node) -> bool:
    return bool(node["metadata"].get("labels", {}).get(SERVERLESS_LABEL) == SERVERLESS_LABEL_VALUE)


def _diagnose_missing_gpus(
    pod: Pod, gpu_nodes: Sequence[Node], config: GpuConfig
) -> Diagnosis | None:
    if not gpu_nodes:
        return build_pending_diagnosis(
            "NoSuchGpu",
            f"No node offers {config.resource_name}. Add a GPU node that runs NVIDIA's device "
            "plugin, or remove spec.gpu to run on the CPU.",
        )
    products, count = get_required_products(pod, config), get_requested_gpus(pod, config)
    matching_nodes = [
        node for node in gpu_nodes if not products or get_gpu_product(node, config) in products
    ]
    if not matching_nodes:
        return _diagnose_missing_gpu_type(products, gpu_nodes, config)
    excluded_products = set(filter(is_too_old_for_vllm, get_excluded_products(pod, config)))
    matching_nodes = [
        node for node in matching_nodes if get_gpu_product(node, config) not in excluded_products
    ]
    if not matching_nodes:
        cluster_products = sorted({str(get_gpu_product(node, config)) for node in gpu_nodes})
        return build_pending_diagnosis(
            "NoSuchGpu",
            f"The cluster has only {', '.join(cluster_products)}, on which the angel-vllm image "
            "does not run. Change spec.image to angel-deepspeed, with DS_DTYPE=int8 in place of "
            "any QUANTIZATION, or add a node with a newer GPU.",
        )
    max_gpus_per_node = max(get_allocatable_gpus(node, config) for node in matching_nodes)
    if max_gpus_per_node >= count:
        return None
    return build_pending_diagnosis(
        "NoSuchGpu",
        f"A pod needs {count} GPUs, and no node has more than {max_gpus_per_node} of that type. "
        "Lower spec.gpu.count, and spread the model over machines with spec.nodes.",
    )


def _diagnose_missing_gpu_type(
    products: list[str], gpu_nodes: Sequence[Node], config: GpuConfig
) -> Diagnosis:
    cluster_products = {get_gpu_product(node, config): get_name(node) for node in gpu_nodes}
    if unlabelled_node := cluster_products.get(None):
        return build_pending_diagnosis(
            "GpusUnlabelled",
            f"Node {unlabelled_node} has GPUs, but no label says which. Install NVIDIA's GPU "
            "Feature Discovery or, if they are of this type, run "
            f"`kubectl label node {unlabelled_node} {config.product_label}={products[0]}`.",
        )
    return build_pending_diagnosis(
        "NoSuchGpu",
        f"No node has a GPU of type {_format_products(products)}; the cluster has "
        f"{', '.join(sorted(filter(None, cluster_products)))}. "
        "Change spec.gpu.type, or add such a node.",
    )
