"""Inspects a model: its files, then engine support, then memory."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llm_core.errors import LLMServiceError, ModelUnavailableError, SettingError, escape_unprintable
from llm_core.model_files import lora
from llm_core.settings import Settings, read_settings
from llm_core.sizing.cuda import describe_old_gpu, is_too_old_for_vllm
from llm_core.sizing.engine_support import (
    check_context_length,
    check_model_support,
    is_known_model_type,
    validate_checkpoint_quantization,
    validate_task,
)
from llm_core.sizing.fit import (
    GpuFit,
    build_cpu_footprint,
    choose_cuda_graphs,
    choose_gpu_count,
    get_min_gpu_count,
)
from llm_core.sizing.footprint import (
    get_enforce_eager,
    get_kv_offload_bytes,
    validate_cpu_kv_offload,
)
from llm_core.sizing.gpus import GpuType, suggest_gpu_type
from llm_core.sizing.messages import build_cpu_report, build_gpu_report
from llm_core.sizing.model_info import ModelMetadata
from llm_core.sizing.model_source import Mounts, read_model_info
from llm_core.sizing.report import InspectionReason, InspectionReport

_MAX_ARCHITECTURE_NAME_LENGTH = 100


@dataclass(frozen=True)
class InspectionRequest:
    args: Sequence[str]  # the runtime's flags
    environ: Mapping[str, str]
    gpu: GpuType | None = None  # with no cards, if its memory is not known
    gpu_count: int | None = None
    files_only: bool = False  # for a custom command, whose settings and memory are unknown
    custom_image: bool = False  # which may be built on an older CUDA than the project's
    mounts: Mounts = field(default_factory=dict)


def inspect_model(request: InspectionRequest) -> InspectionReport:
    """Check the model against `request`. Problems are returned in the report, not raised."""
    try:
        settings = read_settings(request.args, {} if request.files_only else request.environ)
        model = read_model_info(settings, request.mounts)
    except ModelUnavailableError as error:
        return build_error_report(error, InspectionReason.CANNOT_CHECK)
    except LLMServiceError as error:
        return build_error_report(error, InspectionReason.BAD_FILES)
    try:
        report = _evaluate_model(model, settings, request)
        if model.adapters and not request.files_only:
            report = report.model_copy(update=_describe_adapters(model, settings))
    except LLMServiceError as error:
        report = build_error_report(error, InspectionReason.CANNOT_LOAD)
    description = {
        "message": escape_unprintable(report.message),
        "architecture": escape_unprintable(model.architecture[:_MAX_ARCHITECTURE_NAME_LENGTH]),
        "parameters": model.parameter_count,
        "adapters": len(model.adapters) or None,
        "model_context": _get_model_context(model, settings),
    }
    if request.mounts and not request.files_only:
        is_pinned = set(map(os.path.normpath, model.sources)) == request.mounts.keys()
        description["has_unpinned_files"] = not is_pinned or None
    return report.model_copy(update=description)


def _describe_adapters(model: ModelMetadata, settings: Settings) -> dict[str, object]:
    configs = [adapter.config for adapter in model.adapters]
    rank = max(map(lora.get_rank, configs))
    if settings.engine == "vllm":
        lora.round_up_vllm_rank(rank)  # raises above vLLM's maximum
    has_embeddings = any(map(lora.targets_embeddings, configs))
    return {"lora_rank": rank, "lora_embeddings": has_embeddings or None}


def _get_model_context(model: ModelMetadata, settings: Settings) -> int | None:
    """Return the default context length, or None if the model's remote code may set it."""
    length = model.get_context_length(settings.engine)
    is_certain = length.maximum or is_known_model_type(model.checkpoint.config, settings.engine)
    return length.default if is_certain else None


def build_error_report(error: LLMServiceError, reason: InspectionReason) -> InspectionReport:
    reason = InspectionReason.BAD_SETTINGS if isinstance(error, SettingError) else reason
    fits = None if reason is InspectionReason.CANNOT_CHECK else False
    return InspectionReport(fits=fits, reason=reason, message=f"{escape_unprintable(str(error))}.")


def _evaluate_model(
    model: ModelMetadata, settings: Settings, request: InspectionRequest
) -> InspectionReport:
    if request.files_only:
        message = "The files are complete. The memory that another server needs is not known."
        return InspectionReport(fits=None, reason=InspectionReason.NOT_SIZED, message=message)
    gpu = request.gpu
    is_stock_vllm = settings.engine == "vllm" and not request.custom_image
    if gpu and is_stock_vllm and is_too_old_for_vllm(gpu.name):
        message = describe_old_gpu(gpu.name, settings, request.gpu_count)
        return InspectionReport(fits=False, reason=InspectionReason.GPU_TOO_OLD, message=message)
    check_model_support(model.checkpoint.config, settings)
    validate_task(model, settings)
    validate_checkpoint_quantization(model.checkpoint.config, is_stock_vllm=is_stock_vllm)
    if "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in request.environ:
        check_context_length(model, settings)
    if gpu:
        report = _evaluate_on_gpu(gpu, model, settings, request.gpu_count)
        offload = {"kv_offload_bytes": get_kv_offload_bytes(settings) or None}
        return report.model_copy(update=offload)
    validate_cpu_kv_offload(settings)
    return build_cpu_report(build_cpu_footprint(model, settings))


def _evaluate_on_gpu(
    gpu: GpuType, model: ModelMetadata, settings: Settings, gpu_count: int | None
) -> InspectionReport:
    if gpu_count and gpu_count < (min_gpu_count := get_min_gpu_count(settings)):
        raise SettingError(
            f"TP and WORKER_NUM need {min_gpu_count} GPUs, not {gpu_count}; lower one of them"
        )
    if not gpu.cards:
        suggestion = suggest_gpu_type(gpu.name)
        message = f"The files are complete. The GPU type {gpu.name} is not known{suggestion}."
        return InspectionReport(fits=None, reason=InspectionReason.UNKNOWN_GPU, message=message)

    # Optional CUDA graphs must neither add a GPU nor cause a rejection, so size without them first.
    are_graphs_optional = settings.engine == "vllm" and get_enforce_eager(settings) is None
    sizing_settings = (
        settings.model_copy(update={"enforce_eager": True}) if are_graphs_optional else settings
    )
    fit = (
        GpuFit(model, sizing_settings, gpu, gpu_count)
        if gpu_count
        else choose_gpu_count(model, sizing_settings, gpu)
    )
    if are_graphs_optional:
        fit = choose_cuda_graphs(fit)
    report, suggested = build_gpu_report(fit), {}
    if fit.settings.num_gpus != settings.num_gpus:  # DeepSpeed would use only one of the GPUs
        suggested["TP"] = str(fit.rank_count)
    if fit.settings.enforce_eager != settings.enforce_eager and report.fits is not False:
        suggested["ENFORCE_EAGER"] = "1"
    return report.model_copy(update={"suggested_settings": suggested})
