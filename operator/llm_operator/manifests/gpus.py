"""Resolves GPU types to node affinity and tolerations."""

from llm_core.sizing.cuda import IMAGE_CUDA_MAJOR
from llm_core.sizing.gpus import PRE_TURING_PRODUCTS, GpuType, find_gpu_type
from llm_operator.api.spec import GpuSpec, LLMServiceSpec
from llm_operator.config import GpuConfig
from llm_operator.kube.kinds import KubeObject
from llm_operator.manifests.images import get_stock_engine

# A serverless node of Tencent Kubernetes Engine is virtual, so it has no GPU product label.
SERVERLESS_LABEL, SERVERLESS_LABEL_VALUE = "node.kubernetes.io/instance-type", "eklet"


def find_chart_products(gpu_type: str, config: GpuConfig) -> list[str] | None:
    """Return the product labels that the chart defines for `gpu_type` or its canonical name."""
    products_by_type = {name.casefold(): labels for name, labels in config.types.items()}
    known_type = find_gpu_type(gpu_type)
    return products_by_type.get(gpu_type.casefold()) or (
        known_type and products_by_type.get(known_type.name.casefold())
    )


def get_gpu_products(gpu_type: str, config: GpuConfig) -> list[str]:
    """Return the product label values for `gpu_type`. An unknown type is used as a label value."""
    known_type = find_gpu_type(gpu_type)
    products = find_chart_products(gpu_type, config) or (known_type.products if known_type else [])
    names = (*config.types, *([known_type.name] if known_type else []))
    if gpu_type in products or gpu_type.casefold() in map(str.casefold, names):
        return products
    return [*products, gpu_type]  # an alias may be the nodes' own label, as nvidia-l4 is on GKE


def resolve_gpu_type(gpu: GpuSpec, config: GpuConfig) -> GpuType | None:
    """Return the GPU's built-in type. A chart-defined type resolves through its first product."""
    if gpu.type is None:
        return None
    builtin_type, products = find_gpu_type(gpu.type), find_chart_products(gpu.type, config)
    if not products or (builtin_type and set(products) == set(builtin_type.products)):
        return builtin_type
    return find_gpu_type(products[0]) or builtin_type


def find_serverless_type(spec: LLMServiceSpec, config: GpuConfig) -> GpuType | None:
    """Return the GPU type if serverless nodes offer it with a driver that can run the image."""
    known_type = resolve_gpu_type(spec.gpu, config) if spec.gpu else None
    if not (config.serverless and known_type and known_type.serverless):
        return None
    engine = get_stock_engine(spec)
    driver_cuda_major = config.serverless_cuda_major or known_type.serverless.cuda_major
    return None if engine and driver_cuda_major < IMAGE_CUDA_MAJOR[engine] else known_type


def build_gpu_scheduling_fields(spec: LLMServiceSpec, config: GpuConfig) -> KubeObject:
    """Return the pod spec fields that schedule it on a node with a matching GPU."""
    if spec.gpu is None:
        return {}
    fields: KubeObject = {
        "tolerations": config.tolerations,
        "runtimeClassName": config.runtime_class_name,
    }
    selector_terms = []
    if spec.gpu.type:
        selector_terms.append((config.product_label, "In", get_gpu_products(spec.gpu.type, config)))
    elif get_stock_engine(spec) == "vllm":
        selector_terms.append((config.product_label, "NotIn", list(PRE_TURING_PRODUCTS)))
    if find_serverless_type(spec, config):
        selector_terms.append((SERVERLESS_LABEL, "In", [SERVERLESS_LABEL_VALUE]))
    if selector_terms:
        terms = [
            {"matchExpressions": [{"key": label, "operator": operator, "values": values}]}
            for label, operator, values in selector_terms
        ]
        required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
        fields["affinity"] = {"nodeAffinity": required}
    return fields
