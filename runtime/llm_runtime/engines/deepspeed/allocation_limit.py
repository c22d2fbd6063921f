"""Makes a forward pass on a CPU fail when it exceeds the free memory, as it does on a GPU.

The kernel grants any allocation, and OOM-kills the container when the pages are touched. The memory
that a pass needs cannot be predicted: it depends on the model's code, such as whether attention is
fused. RLIMIT_DATA rejects the allocation instead, so only that pass's request fails.
"""

import contextlib
import resource
import time
from collections.abc import Iterator

import psutil
import torch

from llm_core.settings import Settings
from llm_runtime import hardware
from llm_runtime.engines.interface import EngineConfig
from llm_runtime.engines.memory import is_oom_error

# The rest is for the libraries' code, and for what the API server allocates during the pass.
_MEMORY_UTILIZATION = 0.95
# Measuring memory for every pass would slow a small model's decoding by several percent.
_REFRESH_INTERVAL_SECONDS = 0.1


class AllocationLimit:
    def __init__(self, process_count: int) -> None:
        self._process_count = process_count
        self._process = psutil.Process()
        self._limit, self._refresh_time = 0, 0.0
        # Start the OpenMP threads now: the process aborts if their stacks cannot be allocated.
        torch.ones(2**20).sum()

    @contextlib.contextmanager
    def enforce(self) -> Iterator[None]:
        """Limit the block's allocations to this process's share of the free memory."""
        limit = self._get_limit()
        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
        if soft_limit != resource.RLIM_INFINITY:
            limit = min(limit, soft_limit)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, hard_limit))
        try:
            yield
        finally:
            resource.setrlimit(resource.RLIMIT_DATA, (soft_limit, hard_limit))

    def _get_limit(self) -> int:
        if time.monotonic() >= self._refresh_time:
            free_bytes = hardware.get_free_memory(_MEMORY_UTILIZATION) // self._process_count
            self._limit = self._process.memory_info().data + free_bytes
            self._refresh_time = time.monotonic() + _REFRESH_INTERVAL_SECONDS
        return self._limit


def create_allocation_limit(engine_config: EngineConfig, device: str) -> AllocationLimit | None:
    """Return the limit of one rank, or None on a GPU, whose allocator has its own."""
    if device != "cpu":
        return None
    worker_count = Settings.model_validate(engine_config.settings).worker_num
    return AllocationLimit(worker_count * engine_config.tensor_parallel_size)


def is_allocation_failure(error: Exception) -> bool:
    return isinstance(error, MemoryError) or is_oom_error(str(error))
