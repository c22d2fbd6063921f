"""The `Backend` of vLLM's CPU build."""

import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import psutil
from vllm.config import ModelConfig
from vllm.renderers import hf as hf_renderer
from vllm.tokenizers.hf import maybe_make_thread_pool
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import Executor

from llm_core.settings import Settings
from llm_core.sizing.quantization import DeviceInfo
from llm_runtime import hardware
from llm_runtime.engines.cpu_precision import get_default_cpu_dtype
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.memory import get_total_host_memory
from llm_runtime.engines.vllm.backend import JsonConfig

MEMORY_RECOMMENDATIONS = ("a higher memory limit",)

_WORKER_CLASS = "llm_runtime.engines.vllm.cpu.worker.CpuWorker"
_MAX_PROMPT_LOGPROB_TOKENS_PER_STEP = 256
_upstream_get_max_len = ModelConfig.get_and_verify_max_len


def get_device() -> DeviceInfo:
    return hardware.get_cpu_device()


def get_default_engine_args(settings: Settings, model_config: JsonConfig) -> dict[str, Any]:
    return {
        "dtype": settings.dtype
        or get_default_cpu_dtype(is_quantized=settings.quantization != "none"),
        "enforce_eager": settings.enforce_eager is not False,
    }


def get_lora_args(adapter_count: int, adapter_configs: Sequence[JsonConfig]) -> dict[str, Any]:
    return {"max_loras": get_min_lora_slots(adapter_count)}


def get_min_lora_slots(adapter_count: int) -> int:
    """Return one spare slot: the kernels use the last one for requests without an adapter."""
    return adapter_count + 1


def complete_engine_args(args: Any, settings: Settings, engine_config: EngineConfig) -> None:
    ModelConfig.get_and_verify_max_len = _get_and_verify_max_len
    args.worker_cls = _WORKER_CLASS
    args.max_loras = max(args.max_loras, get_min_lora_slots(1))
    rank_count = (
        settings.worker_num * engine_config.tensor_parallel_size * args.pipeline_parallel_size
    )
    args.additional_config["processes"] = math.ceil(rank_count / settings.num_nodes)
    if settings.max_kv_cache_bytes:
        args.additional_config["max_kv_cache_bytes"] = settings.max_kv_cache_bytes
    if args.enforce_eager and rank_count > settings.worker_num:
        # Each rank would spend the first request compiling one small function to C++.
        os.environ.setdefault("TORCH_COMPILE_DISABLE", "1")


def _get_and_verify_max_len(config: Any, max_model_len: int | None) -> Any:
    """Work around vLLM 0.32 rejecting -1 for a model with no max length, such as BLOOM.

    Fixed by 0.36.
    """
    return _upstream_get_max_len(config, None if max_model_len == -1 else max_model_len)


def enable_lookahead(args: Any, max_draft_length: int) -> None:
    from llm_runtime.engines.vllm.cpu import lookahead

    lookahead.enable_lookahead(args, max_draft_length)


def prepare_quantization(mode: str) -> None:
    if mode in ("ifq", "smoothquant"):
        # Quantizing activations amplifies rounding differences, and split-KV attention orders its
        # sums by the step's token count. Lookahead would then change completions.
        os.environ.setdefault("VLLM_CPU_ATTN_SPLIT_KV", "0")


def get_quant_method(mode: str, layer: Any) -> Any:
    from llm_runtime.engines.vllm.cpu import quantization

    return quantization.get_quant_method(mode, layer)


class _CpuEngineCore(EngineCore):  # type: ignore[misc]
    """An `EngineCore` that lowers the token budget of steps that compute prompt logprobs.

    Those steps produce logits for every token, and no memory is reserved for them.
    """

    def __init__(self, config: Any, on_rank_failure: Callable[[], None]) -> None:
        executor_class = Executor.get_class(config)
        super().__init__(config, executor_class, False, executor_fail_callback=on_rank_failure)
        self._prompt_logprob_requests: list[Any] = []
        self._token_budget = self._prompt_logprob_token_budget = (
            self.scheduler.max_num_scheduled_tokens
        )
        scheduler_config = config.scheduler_config
        if (
            scheduler_config.enable_chunked_prefill
            and not scheduler_config.disable_chunked_mm_input
        ):
            limit = max(_MAX_PROMPT_LOGPROB_TOKENS_PER_STEP, scheduler_config.max_num_seqs)
            self._prompt_logprob_token_budget = min(self._token_budget, limit)

    def add_request(self, request: Any) -> None:
        super().add_request(request)
        if request.sampling_params and request.sampling_params.prompt_logprobs is not None:
            self._prompt_logprob_requests.append(request)
            self.scheduler.max_num_scheduled_tokens = self._prompt_logprob_token_budget

    def post_step(self, model_executed: bool) -> None:
        super().post_step(model_executed)
        self._prompt_logprob_requests = [
            request
            for request in self._prompt_logprob_requests
            if not (request.num_output_tokens or request.is_finished())
        ]
        if not self._prompt_logprob_requests:
            self.scheduler.max_num_scheduled_tokens = self._token_budget


def create_engine_core(config: Any, on_rank_failure: Callable[[], None]) -> Any:
    # Make the renderer copy the tokenizer on demand. Copying it up front takes seconds.
    hf_renderer.maybe_make_thread_pool = lambda tokenizer, _: maybe_make_thread_pool(tokenizer, 0)
    core = _CpuEngineCore(config, on_rank_failure)
    if config.lora_config:
        _reserve_last_lora_slot(core)
    return core


def _reserve_last_lora_slot(core: Any) -> None:
    """Keep the spare slot of `get_min_lora_slots` empty, however many adapters are loaded."""
    core.scheduler.lora_config = lora_config = copy.copy(core.scheduler.lora_config)
    lora_config.max_loras -= 1
    core.collective_rpc("limit_active_loras", args=(lora_config.max_loras,))


def encode_token_types(start: int, end: int) -> int:
    return start


def get_logprobs(batch: Any, index: int) -> Any:
    return batch.outputs[index].new_logprobs


def take_draft_counts(core: Any, batches: Iterable[Any]) -> tuple[int, int]:
    drafter = getattr(core.scheduler, "drafter", None)
    return drafter.take_counts() if drafter else (0, 0)


def can_swap_weights(config: Any) -> bool:
    return bool(config.model_config.enforce_eager)  # each instance would be compiled again


def create_weight_store(worker: Any) -> Any:
    from llm_runtime.engines.vllm.cpu.weight_store import CpuWeightStore

    return CpuWeightStore(worker)


def free_device_memory(core: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()  # a second instance counts towards MODEL_CACHE_GIB


def get_total_memory() -> int:
    return get_total_host_memory()


def measure_memory(core: Any) -> tuple[int, int]:
    # The cache's pages are not touched yet, so they are not resident.
    return max(0, core.available_gpu_memory_for_kv_cache), psutil.Process().memory_info().rss


def get_bytes_per_weight(model_config: Any) -> int:
    """Return the bytes per weight. Eager mode keeps 16-bit weights, whatever the compute dtype."""
    is_16_bit = getattr(model_config.hf_config.dtype, "itemsize", None) == 2
    return 2 if is_16_bit and model_config.enforce_eager else int(model_config.dtype.itemsize)
