"""Whether a model fits on given GPUs, how many it needs, and its memory on a CPU."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

from llm_core.settings import Settings
from llm_core.sizing.footprint import MemoryFootprint
from llm_core.sizing.gpus import GpuCard, GpuType
from llm_core.sizing.model_info import ModelMetadata
from llm_core.sizing.quantization import DeviceInfo
from llm_core.units import GIB, MIB

MAX_GPUS_PER_NODE = 8

_MIN_CONTEXT_LENGTH = 4096
_TARGET_CONTEXT_LENGTH = 8192
_DRIVER_RESERVED_BYTES = 480 * MIB  # nvidia-smi counts it, and CUDA does not


def get_required_context_length(footprint: MemoryFootprint) -> int:
    return footprint.settings.max_model_len or min(footprint.context_length, _MIN_CONTEXT_LENGTH)


def get_target_kv_cache_bytes(footprint: MemoryFootprint) -> int:
    """Return the desired cache size: two typical sequences, and at least the required one."""
    two_sequence_bytes = 2 * footprint.get_kv_cache_bytes(
        min(footprint.context_length, _TARGET_CONTEXT_LENGTH)
    )
    return max(
        two_sequence_bytes, footprint.get_kv_cache_bytes(get_required_context_length(footprint))
    )


@dataclass(frozen=True)
class GpuFit:
    """A model on `gpus_per_node` GPUs of one type.

    A type may include cards of several sizes, and a pod can be scheduled on any of them.
    """

    model: ModelMetadata
    settings: Settings
    gpu: GpuType
    gpus_per_node: int

    @property
    def total_gpu_count(self) -> int:
        return self.gpus_per_node * self.settings.num_nodes

    @property
    def rank_count(self) -> int:
        default_rank_count = (
            self.total_gpu_count // self.settings.worker_num
            if self.settings.engine == "vllm"
            else 1
        )
        return self.settings.num_gpus or max(1, default_rank_count)

    @cached_property
    def footprint(self) -> MemoryFootprint:
        device = DeviceInfo("cuda", self.gpu.smallest_card.capability)
        return MemoryFootprint(self.model, self.settings, device, self.rank_count)

    @property
    def has_enough_gpus(self) -> bool:
        return self.rank_count * self.settings.worker_num <= self.total_gpu_count

    @property
    def is_evenly_sharded(self) -> bool:
        dimensions = self.footprint.dimensions
        return not dimensions or dimensions.is_divisible_by(self.rank_count)

    @property
    def required_kv_cache_bytes(self) -> int:
        return self.footprint.get_kv_cache_bytes(get_required_context_length(self.footprint))

    def get_usable_bytes(self, card: GpuCard) -> float:
        visible_bytes = max(0, card.memory_mib * MIB - _DRIVER_RESERVED_BYTES)
        return visible_bytes * self.settings.gpu_memory_utilization

    @property
    def available_kv_cache_bytes(self) -> float:
        return (
            self.get_usable_bytes(self.gpu.smallest_card)
            - self.footprint.weight_bytes
            - self.footprint.overhead_bytes
        )

    @property
    def fits(self) -> bool:
        return (
            self.has_enough_gpus
            and self.is_evenly_sharded
            and self.required_kv_cache_bytes <= self.available_kv_cache_bytes
        )

    @property
    def is_certainly_too_large(self) -> bool:
        """Whether it exceeds even the largest card, with the estimated overhead halved."""
        required_bytes = (
            self.footprint.weight_bytes
            + self.required_kv_cache_bytes
            + self.footprint.overhead_bytes / 2
        )
        return required_bytes > self.get_usable_bytes(self.gpu.largest_card)

    @property
    def has_kv_cache_headroom(self) -> bool:
        return (
            self.fits and get_target_kv_cache_bytes(self.footprint) <= self.available_kv_cache_bytes
        )

    @property
    def max_context_length(self) -> int:
        return self.footprint.get_max_sequence_length(self.available_kv_cache_bytes)

    def replace_settings(self, **changes: object) -> "GpuFit":
        return replace(self, settings=self.settings.model_copy(update=changes))

    def resize_to(self, rank_count: int, node_count: int) -> "GpuFit":
        """Return a copy with just enough GPUs for `rank_count`. Set TP if its default differs."""
        settings = self.settings
        is_default_tp = not settings.num_gpus and (settings.engine == "vllm" or rank_count == 1)
        resized = self.replace_settings(
            num_nodes=node_count, num_gpus=None if is_default_tp else rank_count
        )
        return replace(
            resized, gpus_per_node=math.ceil(rank_count * settings.worker_num / node_count)
        )

    def list_gpu_count_options(self) -> list["GpuFit"]:
        """List the valid GPU counts for the current node count, in ascending order."""
        node_count, worker_count = self.settings.num_nodes, self.settings.worker_num
        ranks_per_node_options = range(1, max(1, MAX_GPUS_PER_NODE // worker_count) + 1)
        candidates = (
            self.resize_to(ranks_per_node * node_count, node_count)
            for ranks_per_node in ranks_per_node_options
        )
        # With unknown dimensions, a power of two is the most likely to shard evenly.
        return [
            fit
            for fit in candidates
            if (fit.is_evenly_sharded if self.model.dimensions else fit.rank_count.bit_count() == 1)
        ]


def choose_cuda_graphs(eager: GpuFit) -> GpuFit:
    """Return `eager` with ENFORCE_EAGER unset if CUDA graphs leave enough cache, else unchanged.

    Graphs may shorten the context only to `_TARGET_CONTEXT_LENGTH` tokens, and never add a GPU.
    """
    with_graphs = eager.replace_settings(enforce_eager=None)
    min_context = min(eager.max_context_length, _TARGET_CONTEXT_LENGTH)
    return (
        with_graphs if with_graphs.fits and with_graphs.max_context_length >= min_context else eager
    )


def get_min_gpu_count(settings: Settings) -> int:
    """Return the GPUs for each node that TP and WORKER_NUM require, for any model."""
    return math.ceil((settings.num_gpus or 1) * settings.worker_num / settings.num_nodes)


def choose_gpu_count(model: ModelMetadata, settings: Settings, gpu: GpuType) -> GpuFit:
    """Choose the fewest GPUs with KV cache headroom, else the fewest that fit, else the most."""
    smallest_fit = GpuFit(model, settings, gpu, get_min_gpu_count(settings))
    options = [] if settings.num_gpus else smallest_fit.list_gpu_count_options()
    with_headroom = [fit for fit in options if fit.has_kv_cache_headroom]
    suitable = with_headroom or [fit for fit in options if fit.fits]
    return suitable[0] if suitable else (options or [smallest_fit])[-1]


SERVER_MEMORY_BYTES = GIB // 2
ENGINE_MEMORY_BYTES = GIB  # torch and the engine's library, once imported
_MEMORY_ROUNDING_MIB = 256


def build_cpu_footprint(model: ModelMetadata, settings: Settings) -> MemoryFootprint:
    return MemoryFootprint(
        model, settings, DeviceInfo("x86_64"), settings.num_gpus or settings.num_nodes
    )


def estimate_cpu_memory_mib(footprint: MemoryFootprint) -> int:
    """Estimate one node's memory limit, which leaves a KV cache of at least two sequences."""
    settings = footprint.settings
    process_count = math.ceil(footprint.rank_count * settings.worker_num / settings.num_nodes)
    bytes_per_process = (
        ENGINE_MEMORY_BYTES
        + footprint.weight_bytes
        + footprint.activation_bytes
        + get_target_kv_cache_bytes(footprint)
    )
    total_bytes = (
        SERVER_MEMORY_BYTES + process_count * bytes_per_process
    ) / settings.gpu_memory_utilization
    return math.ceil(total_bytes / MIB / _MEMORY_ROUNDING_MIB) * _MEMORY_ROUNDING_MIB
