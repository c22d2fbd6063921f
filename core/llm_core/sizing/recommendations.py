"""Recommends changes that would make a model fit. Each is verified against the estimate."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

from llm_core.errors import LLMServiceError
from llm_core.settings.table import SETTING_INFO
from llm_core.sizing.cuda import is_too_old_for_vllm
from llm_core.sizing.fit import MAX_GPUS_PER_NODE, GpuFit
from llm_core.sizing.gpus import RECOMMENDED_GPU_TYPES
from llm_core.sizing.quantization import BITS_PER_WEIGHT

_MAX_OTHER_GPU_TYPES = 3
_MAX_NODES = 8
_MIN_CONTEXT_LENGTH = 1024
_CONTEXT_LENGTH_STEP = 256
_MAX_GPU_MEMORY_UTILIZATION = 0.95


def list_recommendations(original: GpuFit) -> list[str]:
    return list(
        dict.fromkeys(_describe_changes(fit, original) for fit in find_alternatives(original))
    )


def find_alternatives(original: GpuFit) -> list[GpuFit]:
    with_more_gpus = _find_first_viable(original.list_gpu_count_options()) or _find_first_viable(
        _try_more_nodes(original)
    )
    with_smaller_weights = (
        _find_first_viable([fit, *fit.list_gpu_count_options()])
        for fit in _try_smaller_weights(original)
    )
    others = chain(
        *with_smaller_weights,
        filter(_is_viable, _try_memory_settings(original)),
        _try_other_gpu_types(original),
    )
    # A second change is worth making only if it saves GPUs.
    max_gpu_count = (
        max(original.total_gpu_count, with_more_gpus[0].total_gpu_count - 1)
        if with_more_gpus
        else math.inf
    )
    return with_more_gpus + [fit for fit in others if fit.total_gpu_count <= max_gpu_count]


def _find_first_viable(options: Iterable[GpuFit]) -> list[GpuFit]:
    """Return a list of the first viable option, or an empty list."""
    return next(([fit] for fit in options if _is_viable(fit)), [])


def _is_viable(fit: GpuFit) -> bool:
    try:
        return fit.fits
    except LLMServiceError:  # a quantization that this card or this model does not allow
        return False


def _try_more_nodes(original: GpuFit) -> Iterator[GpuFit]:
    settings = original.settings
    if settings.engine == "vllm" and settings.worker_num == 1:
        for node_count in range(settings.num_nodes + 1, _MAX_NODES + 1):
            yield original.resize_to(node_count * MAX_GPUS_PER_NODE, node_count)


def _try_smaller_weights(original: GpuFit) -> Iterator[GpuFit]:
    if original.settings.dtype in ("float32", "auto"):
        yield original.replace_settings(dtype=original.footprint.default_dtype)
    if original.settings.engine == "deepspeed":
        yield original.replace_settings(ds_dtype="int8")
        return
    for mode in ("ifq", "ifq_nf4"):
        if BITS_PER_WEIGHT[mode] < BITS_PER_WEIGHT.get(original.footprint.quantization_mode, 16):
            yield original.replace_settings(quantization=mode)


def _try_memory_settings(original: GpuFit) -> Iterator[GpuFit]:
    settings = original.settings
    max_context_length = original.max_context_length // _CONTEXT_LENGTH_STEP * _CONTEXT_LENGTH_STEP
    if max_context_length >= _MIN_CONTEXT_LENGTH:
        yield original.replace_settings(max_model_len=max_context_length)
    if settings.engine == "vllm" and settings.gpu_memory_utilization < _MAX_GPU_MEMORY_UTILIZATION:
        yield original.replace_settings(gpu_memory_utilization=_MAX_GPU_MEMORY_UTILIZATION)
    if settings.enforce_eager is False:
        yield original.replace_settings(enforce_eager=True)


def _try_other_gpu_types(original: GpuFit) -> list[GpuFit]:
    """Return the other GPU types that fit with the fewest, smallest cards, one for each size."""
    by_size: dict[int, GpuFit] = {}
    for gpu in RECOMMENDED_GPU_TYPES:
        if original.settings.engine != "vllm" or not is_too_old_for_vllm(gpu.name):
            candidate = replace(original, gpu=gpu)
            for fit in _find_first_viable([candidate, *candidate.list_gpu_count_options()]):
                by_size.setdefault(round(gpu.smallest_card.memory_mib, -3), fit)
    ranked = sorted(by_size, key=lambda size: (by_size[size].gpus_per_node, size))
    return [by_size[size] for size in ranked[:_MAX_OTHER_GPU_TYPES]]


def describe_hardware(fit: GpuFit) -> str:
    node_count = fit.settings.num_nodes
    return f"{fit.gpus_per_node} × {fit.gpu.name}" + (
        f" on each of {node_count} nodes" if node_count > 1 else ""
    )


def _describe_changes(fit: GpuFit, original: GpuFit) -> str:
    changes = " and ".join(
        f"{info.env_var}={int(value) if isinstance(value, bool) else value}"
        for name, info in SETTING_INFO.items()
        if name != "num_nodes"
        and (value := getattr(fit.settings, name)) != getattr(original.settings, name)
    )
    if describe_hardware(fit) == describe_hardware(original):
        return changes
    return f"{describe_hardware(fit)} with {changes}" if changes else describe_hardware(fit)
