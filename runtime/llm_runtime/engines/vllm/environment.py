"""Process setup that must run before vLLM is imported."""

import logging
import os
import threading
import warnings

from llm_runtime.torch_libraries import block_incompatible_torch_libraries

_PREPARED_VARIABLE = "LLMSERVICE_PREPARED"
_FORCED_VARIABLES = {
    _PREPARED_VARIABLE: "1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # The engine already has its own process. A second one would only compete for the cores.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_COMPUTE_NANS_IN_LOGITS": "1",
}
_DEFAULT_VARIABLES = {
    "VLLM_CONFIGURE_LOGGING": "0",
    # As vLLM's own server does. A forked rank would inherit this process's threads and locks.
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
    "VLLM_XGRAMMAR_CACHE_MB": "64",  # the default of 512 would fill after the KV cache is sized
    # Pods that share a node would all pin their threads to its first cores.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}
# xgrammar recurses once per regex group and once per chained $ref, so a client's schema could
# overflow a default-sized stack. Only the pages that are used take memory.
THREAD_STACK_BYTES = 512 * 2**20

# Warnings about settings that the engine chooses deliberately.
_EXPECTED_WARNINGS = (
    "Enforce eager set",
    "TORCH_COMPILE_DISABLE is set",
    "Inductor compilation was disabled",
    "The global random seed is set",
    "Triton is not installed",
    "Triton not available",
    "triton not found",
    "No CUDA runtime is found",
    "Model Runner V2 requires Triton",
    "is not found in LD_PRELOAD",
    "leaving Torch threads at",
    "different tokenizers for different LoRAs",
    "without Intel OpenMP",
    "logit_bias parameters won't work",
    "Casting %s to %s",
    "Using a custom class-based proposer",
    "Using custom scheduler class",
    "caps this instance at",
    "does not support mm_device_do_normalize",
    "`torch.set_num_threads` after the thread binding",
)


def prepare_environment() -> None:
    """Set vLLM's environment variables, block mismatched libraries and filter expected warnings."""
    os.environ.update(_DEFAULT_VARIABLES | os.environ | _FORCED_VARIABLES)
    if "llmservice" not in (plugins := os.environ.get("VLLM_PLUGINS", "llmservice")).split(","):
        os.environ["VLLM_PLUGINS"] = f"{plugins},llmservice"  # spawned ranks need the loader
    block_incompatible_torch_libraries()
    warnings.filterwarnings("ignore", category=FutureWarning, module="vllm")
    for name in ("_library.triton", "utils.flop_counter", "utils.cpp_extension"):
        logging.getLogger(f"torch.{name}").addFilter(_is_unexpected_record)
    # The ranks that vLLM spawns have no handler except `logging.lastResort`.
    for handler in filter(None, [*logging.getLogger().handlers, logging.lastResort]):
        handler.addFilter(_is_unexpected_record)


def enlarge_thread_stacks() -> None:
    """Give new threads `THREAD_STACK_BYTES` of stack.

    Call this only in the engine's process: from Python 3.14, the stack size limits JSON nesting.
    """
    threading.stack_size(THREAD_STACK_BYTES)


def is_environment_prepared() -> bool:
    """Return whether `prepare_environment` has run in this process or an ancestor."""
    return _PREPARED_VARIABLE in os.environ


def _is_unexpected_record(record: logging.LogRecord) -> bool:
    return not any(warning in str(record.msg) for warning in _EXPECTED_WARNINGS)
