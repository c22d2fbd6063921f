"""Divides the devices' memory among engines. Every size is for one tensor-parallel rank."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from llm_core.errors import ModelError
from llm_core.settings import Settings
from llm_core.sizing import fit
from llm_core.sizing.footprint import MemoryFootprint
from llm_core.sizing.model_source import DirectorySource
from llm_core.sizing.quantization import DeviceInfo
from llm_core.units import GIB, format_gib
from llm_runtime import hardware
from llm_runtime.engines.memory import DEFAULT_KV_CACHE_BYTES, get_total_host_memory
from llm_runtime.model.model_files import ModelFiles

_TYPICAL_SEQUENCE_LENGTH = 2048


class MemoryDemand(NamedTuple):
    weight_bytes: int
    fixed_bytes: int  # the process, weights and activations: everything but the KV cache
    min_bytes: int  # with a KV cache of two sequences
    desired_bytes: int  # with a KV cache for the full concurrency


@dataclass(frozen=True)
class DeviceMemory:
    device: DeviceInfo
    rank_count: int
    total_bytes: int  # 0 if unknown
    usable_bytes: int  # by all engines together
    max_engine_count: int | None
    weight_cache_bytes: int  # in host memory

    @classmethod
    def detect(cls, settings: Settings, gpus: list[str], rank_count: int) -> Self:
        host_bytes, utilization = get_total_host_memory(), settings.gpu_memory_utilization
        if settings.model_cache_gib is not None:
            cache_bytes = int(settings.model_cache_gib * GIB)
        else:
            cache_bytes = host_bytes // (2 if gpus else 4) if settings.engine == "vllm" else 0
        if gpus:
            total_bytes, device = hardware.query_gpus(gpus[:rank_count])
            # vLLM's own share excludes the CUDA context.
            usable_bytes = total_bytes * utilization + fit.ENGINE_MEMORY_BYTES
        else:
            total_bytes, device = host_bytes // rank_count, hardware.get_cpu_device()
            reserved_bytes = fit.SERVER_MEMORY_BYTES + fit.ENGINE_MEMORY_BYTES + cache_bytes
            usable_bytes = max(1, (host_bytes * utilization - reserved_bytes) / rank_count)
        max_engine_count = settings.max_loaded_models if total_bytes else 1
        return cls(
            device,
            rank_count,
            total_bytes,
            int(usable_bytes),
            max_engine_count,
            cache_bytes // rank_count,
        )

    def estimate_demand(self, files: ModelFiles) -> MemoryDemand:
        """Raise if the model cannot fit even alone, so that nothing is unloaded for it."""
        settings, is_gpu = files.settings, self.device.kind == "cuda"
        metadata = DirectorySource(files.base_directory).read_model_unchecked()
        footprint = MemoryFootprint(metadata, settings, self.device, self.rank_count)
        weight_bytes = footprint.weight_bytes
        required_cache_bytes = footprint.get_kv_cache_bytes(settings.max_model_len or 1)
        available_bytes = self.total_bytes * settings.gpu_memory_utilization
        if self.total_bytes and weight_bytes + required_cache_bytes > available_bytes:
            raise ModelError(
                f"{files.name} needs {format_gib(weight_bytes)} for its weights and "
                f"{format_gib(required_cache_bytes)} of KV cache, and the device has "
                f"{format_gib(available_bytes)}; use QUANTIZATION, a smaller MAX_MODEL_LEN or more "
                "memory"
            )
        overhead_bytes = footprint.overhead_bytes if is_gpu else footprint.activation_bytes
        fixed_bytes = fit.ENGINE_MEMORY_BYTES + weight_bytes + overhead_bytes
        min_bytes = fixed_bytes + fit.get_target_kv_cache_bytes(footprint)
        if not footprint.dimensions:
            min_bytes = self.usable_bytes
        if self.max_engine_count:
            desired_bytes = self.usable_bytes // self.max_engine_count
        else:
            desired_bytes = fixed_bytes + self._get_desired_cache_bytes(footprint)
        return MemoryDemand(
            weight_bytes,
            fixed_bytes,
            min(min_bytes, self.usable_bytes),
            min(max(min_bytes, desired_bytes), self.usable_bytes),
        )

    def get_limit_settings(
        self, engine: str, demand: MemoryDemand, memory_bytes: int
    ) -> dict[str, Any]:
        """Return the settings that keep an engine within `memory_bytes`."""
        is_gpu = self.device.kind == "cuda"
        if memory_bytes >= self.usable_bytes and (is_gpu or memory_bytes <= demand.min_bytes):
            return {}  # it is alone, and sizes its KV cache as a standalone server does
        if is_gpu and engine == "vllm":
            fraction = (memory_bytes - fit.ENGINE_MEMORY_BYTES) / self.total_bytes
            return {"gpu_memory_utilization": fraction}
        return {"max_kv_cache_bytes": memory_bytes - demand.fixed_bytes}

    def _get_desired_cache_bytes(self, footprint: MemoryFootprint) -> int:
        sequence_length = min(footprint.context_length, _TYPICAL_SEQUENCE_LENGTH)
        batch_bytes = footprint.settings.concurrency * footprint.get_kv_cache_bytes(sequence_length)
        if self.device.kind != "cuda":
            batch_bytes = min(batch_bytes, DEFAULT_KV_CACHE_BYTES)
        return max(batch_bytes, footprint.get_kv_cache_bytes(footprint.context_length))
