"""Builds the inspection report for a fit: its message, and whether the result is certain."""

import re

from llm_core.sizing.engine_support import is_known_model_type
from llm_core.sizing.fit import GpuFit, estimate_cpu_memory_mib, get_required_context_length
from llm_core.sizing.footprint import MemoryFootprint
from llm_core.sizing.recommendations import describe_hardware, list_recommendations
from llm_core.sizing.report import InspectionReason, InspectionReport, MemoryEstimate
from llm_core.units import MIB, format_gib

# vLLM's own flags that change the size or placement of its memory.
_MEMORY_FLAG = re.compile(
    r"--.*(kv.cache|offload|parallel.size|quantization|memory|model.len|dtype|overrides)"
    r"|-(pp|dcp|q)\b"
)


def build_cpu_report(footprint: MemoryFootprint) -> InspectionReport:
    memory_mib = estimate_cpu_memory_mib(footprint)
    return InspectionReport(
        fits=True,
        reason=InspectionReason.FITS,
        message=f"On a CPU it needs about {format_gib(memory_mib * MIB)} of memory.",
        quantization=footprint.quantization_mode,
        memory=_build_memory_estimate(footprint, footprint.activation_bytes),
        memory_mib=memory_mib,
    )


def build_gpu_report(fit: GpuFit) -> InspectionReport:
    footprint = fit.footprint
    memory = _build_memory_estimate(
        footprint, footprint.overhead_bytes, int(fit.get_usable_bytes(fit.gpu.smallest_card))
    )
    context_length = fit.max_context_length if fit.fits and fit.model.dimensions else None
    fits, reason, message = _classify_fit(fit, memory, context_length)
    return InspectionReport(
        fits=fits,
        reason=reason,
        message=message,
        remedies=() if fit.fits else tuple(list_recommendations(fit)),
        quantization=footprint.quantization_mode,
        memory=memory,
        context=context_length,
        gpu_count=fit.gpus_per_node,
    )


def _classify_fit(
    fit: GpuFit, memory: MemoryEstimate, context_length: int | None
) -> tuple[bool | None, InspectionReason, str]:
    model, settings, hardware_text = fit.model, fit.settings, describe_hardware(fit)
    memory_text = (
        f"each GPU needs {format_gib(memory.weights + memory.cache + memory.overhead)} "
        f"({format_gib(memory.weights)} of weights, {format_gib(memory.cache)} of cache for "
        f"{memory.cache_tokens:,} tokens, {format_gib(memory.overhead)} of overhead) "
        f"and has {format_gib(memory.usable or 0)} to use"
    )
    has_memory_flags = any(map(_MEMORY_FLAG.match, settings.engine_args))
    if not model.dimensions or not is_known_model_type(model.checkpoint.config, settings.engine):
        if memory.weights > fit.get_usable_bytes(fit.gpu.largest_card) and not has_memory_flags:
            message = (
                f"It does not fit on {hardware_text}: the weights alone take "
                f"{format_gib(memory.weights)} on each GPU, "
                f"which has {format_gib(memory.usable or 0)} to use."
            )
            return False, InspectionReason.DOES_NOT_FIT, message
        message = (
            f"{model.architecture} cannot be sized with confidence. "
            f"On {hardware_text}, {memory_text}."
        )
        return None, InspectionReason.UNKNOWN_ARCHITECTURE, message
    if fit.fits:
        message = f"It fits on {hardware_text}, with a context of {context_length:,} tokens."
        return True, InspectionReason.FITS, message
    if has_memory_flags:
        message = f"It may not fit on {hardware_text}: ignoring vLLM's own flags, {memory_text}."
        return None, InspectionReason.MAY_NOT_FIT, message
    if not fit.is_evenly_sharded:
        message = (
            f"Its layers, with {model.dimensions.head_count} attention heads "
            f"and {model.dimensions.kv_head_count} key-value heads, "
            f"cannot be sharded evenly across {fit.rank_count} GPUs."
        )
        if settings.engine == "vllm":
            return False, InspectionReason.DOES_NOT_FIT, message
        if not fit.is_certainly_too_large:  # DeepSpeed may shard unevenly
            return None, InspectionReason.MAY_NOT_FIT, message
    if fit.is_certainly_too_large:
        message = f"It does not fit on {hardware_text}: {memory_text}."
        return False, InspectionReason.DOES_NOT_FIT, message
    return None, InspectionReason.MAY_NOT_FIT, f"It may not fit on {hardware_text}: {memory_text}."


def _build_memory_estimate(
    footprint: MemoryFootprint, overhead: int, usable: int | None = None
) -> MemoryEstimate:
    token_count = get_required_context_length(footprint)
    return MemoryEstimate(
        weights=footprint.weight_bytes,
        cache=footprint.get_kv_cache_bytes(token_count),
        cache_tokens=token_count,
        overhead=overhead,
        usable=usable,
    )
