"""Lookahead on a GPU: vLLM's suffix drafting, which keeps asynchronous scheduling on."""

from typing import Any

from vllm import EngineArgs
from vllm.config import CUDAGraphMode
from vllm.config.utils import is_runtime_default
from vllm.config.vllm import OptimizationLevel
from vllm.platforms import current_platform

_WORKER_CLASS = "llm_runtime.engines.vllm.gpu.rejection_sampler_patch.PatchedWorker"
_HOPPER_CAPABILITY = 90
# Up to about this many tokens per step, reading the weights takes longer than the arithmetic.
_MEMORY_BOUND_TOKEN_COUNT = 64


def enable_lookahead(args: EngineArgs, max_draft_length: int) -> None:
    config: dict[str, Any] = {"method": "suffix", "num_speculative_tokens": max_draft_length}
    if _supports_adaptive_verification(args):
        config["enable_adaptive_verification"] = True
    else:
        config["num_speculative_tokens_per_batch_size"] = build_draft_schedule(max_draft_length)
    args.speculative_config = config
    if args.worker_cls == "auto":
        args.worker_cls = _WORKER_CLASS


def build_draft_schedule(max_draft_length: int) -> list[tuple[int, int, int]]:
    """Return (first batch size, last batch size, draft length) ranges for fixed-length drafts.

    Without adaptive verification every draft token is verified, so large batches get no drafts.
    """
    schedule, first_size = [], 1
    for draft_length in sorted({max_draft_length, min(max_draft_length, 2)}, reverse=True):
        last_size = max(first_size, _MEMORY_BOUND_TOKEN_COUNT // (draft_length + 1))
        schedule.append((first_size, last_size, draft_length))
        first_size = last_size + 1
    return [*schedule, (first_size, 2**31 - 1, 0)]


def _supports_adaptive_verification(args: EngineArgs) -> bool:
    """Return whether full CUDA graphs can replay drafts of varying length.

    vLLM fails at start-up where they cannot. FlashAttention 3, its default on Hopper, can.
    """
    graph_mode = args.compilation_config.cudagraph_mode
    if (
        args.enforce_eager
        or int(args.optimization_level) < OptimizationLevel.O2
        or not (is_runtime_default(graph_mode) or CUDAGraphMode(graph_mode).has_full_cudagraphs())
        or args.pipeline_parallel_size > 1
        or args.attention_backend
        or args.enable_lora
        or not current_platform.is_device_capability_family(_HOPPER_CAPABILITY)
    ):
        return False
    model_config = args.create_model_config()
    return not (model_config.is_hybrid or model_config.is_attention_free or model_config.use_mla)
