"""The memory that one rank of an engine needs for a model, and the size of KV offload."""

import math
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property

from llm_core.errors import SettingError
from llm_core.model_files.architectures import is_cross_encoder, is_whisper
from llm_core.settings import Settings
from llm_core.sizing import quantization
from llm_core.sizing.dimensions import ModelDimensions, read_engine_dimensions
from llm_core.sizing.hf_config import HfConfig
from llm_core.sizing.model_info import ModelMetadata
from llm_core.sizing.precision import (
    get_checkpoint_dtype,
    get_default_gpu_dtype,
    get_requested_dtype,
    validate_vllm_gpu_dtype,
)
from llm_core.sizing.quantization import DeviceInfo
from llm_core.units import GIB

_CUDA_GRAPH_BYTES = GIB  # vLLM's logs show 0.1 to 1 GiB
_CUDA_LIBRARY_BYTES = GIB // 8  # allocated by CUDA's libraries, outside torch
_NCCL_BYTES = GIB // 4  # only with several ranks
_LOGIT_COPIES = 9  # in float32, while a full batch is sorted and sampled
_MIN_BFLOAT16_CAPABILITY = 80  # the compute capability of an A100


def get_default_batched_tokens(config: HfConfig, context_length: int, sequence_count: int) -> int:
    """Return the default MAX_NUM_BATCHED_TOKENS, with at least one token for each sequence."""
    if is_cross_encoder(config) or is_whisper(config):
        # Their work is mostly prefill, and vLLM does not split an encoder's input between steps.
        return max(context_length, 8192, sequence_count)
    return max(min(max(context_length, 2048), 8192), sequence_count)


def estimate_sampling_bytes(sequence_count: int, vocab_size: int) -> int:
    return _LOGIT_COPIES * sequence_count * vocab_size * 4


def get_enforce_eager(settings: Settings) -> bool | None:
    """Return ENFORCE_EAGER, or vLLM's own flag after `--`, which overrides it."""
    for argument in reversed(settings.engine_args):
        if (flag := argument.replace("_", "-")) in ("--enforce-eager", "--no-enforce-eager"):
            return flag == "--enforce-eager"
    return settings.enforce_eager


@dataclass(frozen=True)
class MemoryFootprint:
    model: ModelMetadata
    settings: Settings
    device: DeviceInfo
    rank_count: int = 1

    @cached_property
    def quantization_mode(self) -> str:
        """The effective quantization mode. Raises if the requested one cannot run."""
        checkpoint, settings = self.model.checkpoint, self.settings
        if settings.ds_dtype == "int8":
            quantization.check_deepspeed_int8(checkpoint)
            return "ifq"
        return quantization.resolve_quantization_mode(
            settings.quantization, checkpoint, self.device
        )

    @cached_property
    def dimensions(self) -> ModelDimensions | None:
        return read_engine_dimensions(self.model.checkpoint.config, self.settings.engine)

    @cached_property
    def context_length(self) -> int:
        """The context length that the engine serves if memory allows."""
        settings = self.settings
        return settings.max_model_len or self.model.get_context_length(settings.engine).default

    @property
    def default_dtype(self) -> str:
        """The dtype on a GPU when DTYPE is unset."""
        return get_default_gpu_dtype(self.model.checkpoint.config, has_bfloat16=self._has_bfloat16)

    @property
    def weight_bytes(self) -> int:
        return (
            self.model.get_weight_bytes(self.quantization_mode, self._dtype_bytes)
            // self.rank_count
        )

    @property
    def activation_bytes(self) -> int:
        """Peak activation memory: the widest layer of a full step, or sampling a full batch."""
        if not (dimensions := self.dimensions):
            return GIB
        settings = self.settings
        batched_tokens = settings.max_num_batched_tokens or get_default_batched_tokens(
            self.model.checkpoint.config, self.context_length, settings.max_num_seqs
        )
        layer_bytes = (
            batched_tokens
            * (3 * dimensions.intermediate_size // self.rank_count + 4 * dimensions.hidden_size)
            * self._dtype_bytes
        )
        batch_size = settings.max_num_seqs if settings.engine == "vllm" else settings.max_batch_size
        return max(layer_bytes, estimate_sampling_bytes(batch_size, dimensions.vocab_size))

    @property
    def overhead_bytes(self) -> int:
        """GPU memory other than the weights and the KV cache."""
        has_graphs = self.settings.engine == "vllm" and not get_enforce_eager(self.settings)
        graph_bytes = _CUDA_GRAPH_BYTES if has_graphs else 0
        return (
            self.activation_bytes
            + _CUDA_LIBRARY_BYTES
            + (_NCCL_BYTES if self.rank_count > 1 else 0)
            + graph_bytes
        )

    def get_kv_cache_bytes(self, token_count: int) -> int:
        dimensions = self.dimensions
        return (
            dimensions.count_kv_cache_values(token_count, self.rank_count) * self._dtype_bytes
            if dimensions
            else 0
        )

    def get_max_sequence_length(self, available_bytes: float) -> int:
        """Return the longest sequence, up to the context, whose cache fits `available_bytes`."""
        return bisect_right(
            range(1, self.context_length + 1), available_bytes, key=self.get_kv_cache_bytes
        )

    @cached_property
    def _dtype_bytes(self) -> int:
        return 4 if self._dtype == "float32" else 2

    @property
    def _has_bfloat16(self) -> bool:
        return (self.device.capability or _MIN_BFLOAT16_CAPABILITY) >= _MIN_BFLOAT16_CAPABILITY

    @property
    def _dtype(self) -> object:
        """The effective dtype. Raises if the engine would reject it."""
        requested, config = get_requested_dtype(self.settings), self.model.checkpoint.config
        if self.device.kind == "cuda" and self.settings.engine == "vllm":
            validate_vllm_gpu_dtype(config, self.settings.dtype, has_bfloat16=self._has_bfloat16)
        if requested not in (None, "auto"):
            return requested
        if self.device.kind != "cuda":
            return "float32"  # in which most CPUs are fastest
        if requested and self.settings.engine == "deepspeed":  # vLLM narrows a float32 checkpoint
            return get_checkpoint_dtype(config) or "float32"
        return self.default_dtype


def get_kv_offload_bytes(settings: Settings) -> int:
    """Return the bytes that one GPU pod allocates in /dev/shm.

    KV_OFFLOAD_GIB is for one worker and all of its ranks, which its nodes share evenly.
    """
    if settings.engine != "vllm":
        return 0
    return math.ceil(settings.kv_offload_gib * GIB * settings.worker_num / settings.num_nodes)


def validate_cpu_kv_offload(settings: Settings) -> None:
    """Raise a `SettingError` if a server without a GPU was given a size above 0."""
    if settings.kv_offload_gib and "kv_offload_gib" in settings.model_fields_set:
        raise SettingError(
            f"KV_OFFLOAD_GIB={settings.kv_offload_gib:g} needs a GPU: on a CPU the KV cache is "
            "in host memory already; remove it"
        )
