"""The `Backend` of vLLM's CUDA build."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import vllm.v1.worker.gpu_worker  # noqa: F401  # preloaded, while imports are cheapest
from vllm import EngineArgs
from vllm.config import CompilationMode, KVTransferConfig, ModelConfig, VllmConfig
from vllm.config.utils import is_runtime_default
from vllm.platforms import current_platform
from vllm.v1.engine import EngineCoreOutputs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor
from vllm.v1.outputs import LogprobsLists

from llm_core.model_files.lora import targets_embeddings
from llm_core.settings import Settings
from llm_core.sizing.precision import get_default_gpu_dtype, validate_vllm_gpu_dtype
from llm_core.sizing.quantization import DeviceInfo
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.vllm.backend import JsonConfig
from llm_runtime.engines.vllm.gpu.lookahead import enable_lookahead as enable_lookahead
from llm_runtime.engines.vllm.loader import INVENTORY_OPTION

MEMORY_RECOMMENDATIONS = (
    "more or larger GPUs",
    "a smaller MAX_NUM_SEQS",
    "a larger GPU_MEMORY_UTILIZATION",
    "ENFORCE_EAGER=1",
)

_MAX_ADAPTERS_PER_STEP = 8


def get_device() -> DeviceInfo:
    capability = current_platform.get_device_capability()
    if current_platform.is_cuda() and capability:
        return DeviceInfo("cuda", capability.to_int())
    return DeviceInfo(current_platform.device_name)


def get_default_engine_args(settings: Settings, model_config: JsonConfig) -> dict[str, Any]:
    has_bfloat16 = torch.bfloat16 in current_platform.supported_dtypes
    validate_vllm_gpu_dtype(model_config, settings.dtype, has_bfloat16=has_bfloat16)
    return {
        "dtype": settings.dtype or get_default_gpu_dtype(model_config, has_bfloat16=has_bfloat16),
        "enforce_eager": bool(settings.enforce_eager),
        # The server's concurrency is an upper bound. A hybrid model needs a cache block for each
        # sequence.
        "max_num_seqs": min(settings.concurrency, settings.max_num_seqs),
        "kv_offloading_size": settings.kv_offload_gib or None,
        "enable_sleep_mode": settings.model_repository is not None,  # see `free_device_memory`
    }


def get_lora_args(adapter_count: int, adapter_configs: Sequence[JsonConfig]) -> dict[str, Any]:
    return {
        "max_loras": min(adapter_count, _MAX_ADAPTERS_PER_STEP),
        # Without this vLLM skips those modules' tensors. With it, it rejects prompt logprobs.
        "enable_lora_embedding_modules": any(map(targets_embeddings, adapter_configs)),
    }


def get_min_lora_slots(adapter_count: int) -> int:
    return 1


def complete_engine_args(args: EngineArgs, settings: Settings, engine_config: EngineConfig) -> None:
    if settings.enforce_eager is None and not args.enforce_eager:
        _use_graphs_without_compilation(args)
    if settings.model_repository:
        args.additional_config[INVENTORY_OPTION] = True
    if args.kv_offloading_size and args.kv_transfer_config is None:
        # Pins the host memory in the background. The engine serves without offload meanwhile.
        args.kv_transfer_config = KVTransferConfig(kv_connector_extra_config={"async_init": True})


def _use_graphs_without_compilation(args: EngineArgs) -> None:
    """Capture CUDA graphs of the uncompiled model, unless vLLM's own flags ask for compilation."""
    compilation = args.compilation_config
    has_default_level = args.optimization_level == EngineArgs.optimization_level
    if not (is_runtime_default(compilation.mode) and has_default_level):
        return
    compilation.mode = CompilationMode.NONE
    sizes = (
        args.cudagraph_capture_sizes,
        args.max_cudagraph_capture_size,
        compilation.cudagraph_capture_sizes,
        compilation.max_cudagraph_capture_size,
        compilation.decode_cudagraph_capture_request_sizes,
        compilation.max_decode_cudagraph_capture_requests,
    )
    if all(size is None for size in sizes):
        # With drafts, vLLM's default would leave large batches without a graph.
        compilation.max_decode_cudagraph_capture_requests = args.max_num_seqs


def prepare_quantization(mode: str) -> None:
    pass


def get_quant_method(mode: str, layer: Any) -> Any:
    from llm_runtime.engines.vllm.gpu import quantization

    return quantization.get_quant_method(mode, layer)


def create_engine_core(config: VllmConfig, on_rank_failure: Callable[[], None]) -> EngineCore:
    return EngineCore(
        config,
        Executor.get_class(config),
        collect_stats=config.speculative_config is not None,  # for the draft counts
        executor_fail_callback=on_rank_failure,
    )


def encode_token_types(start: int, end: int) -> tuple[int, int]:
    return start, end


def get_logprobs(batch: EngineCoreOutputs, index: int) -> LogprobsLists | None:
    return batch.packed_logprobs and batch.packed_logprobs.slice_request(index)


def take_draft_counts(core: EngineCore, batches: Iterable[EngineCoreOutputs]) -> tuple[int, int]:
    for batch in batches:
        if batch.scheduler_stats and (stats := batch.scheduler_stats.spec_decoding_stats):
            # Drafts that adaptive verification drops never reach the model.
            return stats.num_verified_tokens, stats.num_accepted_tokens
    return 0, 0


def can_swap_weights(config: VllmConfig) -> bool:
    return not config.parallel_config.enable_eplb  # it moves experts between ranks


def create_weight_store(worker: Any) -> Any:
    from llm_runtime.engines.vllm.gpu.weight_store import GpuWeightStore

    return GpuWeightStore(worker)


@contextlib.contextmanager
def free_device_memory(core: EngineCore) -> Iterator[None]:
    """Unmap the weights and the KV cache. Their addresses, and so the CUDA graphs, stay valid."""
    if has_sleep_mode := core.vllm_config.model_config.enable_sleep_mode:
        core.sleep(level=2)
    yield
    core.collective_rpc(_release_cached_memory)
    if has_sleep_mode:
        core.wake_up()


def _release_cached_memory(worker: Any) -> None:
    torch.cuda.empty_cache()


def get_total_memory() -> int:
    return int(current_platform.get_device_total_memory())


def measure_memory(core: EngineCore) -> tuple[int, int]:
    # vLLM finalizes the block count after graph capture, but stores only its earlier estimate of
    # the bytes.
    kv_cache_config = core.scheduler.kv_cache_config  # type: ignore[attr-defined, unused-ignore]
    block_bytes = max(
        (stage.bytes_per_block for stage in kv_cache_config.pipeline_stages), default=0
    )
    kv_cache_bytes = kv_cache_config.num_blocks * block_bytes
    used_bytes: list[int] = core.collective_rpc(_get_used_device_memory)
    return kv_cache_bytes, used_bytes[0] - kv_cache_bytes


def _get_used_device_memory(worker: Any) -> int:
    free_bytes, total_bytes = torch.cuda.mem_get_info(worker.device)
    return int(total_bytes - free_bytes)


def get_bytes_per_weight(model_config: ModelConfig) -> int:
    return int(model_config.dtype.itemsize)  # type: ignore[union-attr, unused-ignore]
