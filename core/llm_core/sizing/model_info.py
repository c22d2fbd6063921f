"""A model's properties, as read from its configuration and weight headers."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from llm_core.sizing.context_length import ContextLength, EncoderLimits, get_context_length
from llm_core.sizing.dimensions import ModelDimensions, read_dimensions
from llm_core.sizing.quantization import BITS_PER_WEIGHT, CheckpointInfo

_FLOAT_DTYPE_BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}


class WeightTotals(NamedTuple):
    float_count: int = 0  # values that are converted to the engine's dtype on load
    packed_bytes: int = 0  # already quantized, and loaded unchanged

    @classmethod
    def from_tensors(cls, tensors: Iterable[tuple[str, int]]) -> "WeightTotals":
        """Sum `tensors`, each a safetensors dtype and a size in bytes."""
        float_count = packed_bytes = 0
        for dtype, size in tensors:
            if dtype in _FLOAT_DTYPE_BYTES:
                float_count += size // _FLOAT_DTYPE_BYTES[dtype]
            else:
                packed_bytes += size
        return cls(float_count, packed_bytes)


class AdapterInfo(NamedTuple):
    config: dict[str, Any]
    weights: WeightTotals


@dataclass(frozen=True)
class ModelMetadata:
    checkpoint: CheckpointInfo
    weights: WeightTotals
    adapters: tuple[AdapterInfo, ...] = ()
    encoder_limits: EncoderLimits = field(default_factory=EncoderLimits)
    is_sentence_transformer: bool = False
    sources: tuple[str, ...] = ()  # the path or hub id of the model, its base and each adapter

    def get_context_length(self, engine: str) -> ContextLength:
        return get_context_length(self.checkpoint.config, engine, self.encoder_limits)

    @cached_property
    def dimensions(self) -> ModelDimensions | None:
        return read_dimensions(self.checkpoint.config)

    @property
    def architecture(self) -> str:
        match self.checkpoint.config:
            case {"architectures": [str(name), *_]} | {"model_type": str(name)}:
                return name
        return "unknown"

    @property
    def parameter_count(self) -> int:
        match self.checkpoint.config.get("quantization_config"):
            case {"bits": 4} | {"w_bit": 4} | {"load_in_4bit": True} | {"quant_method": "mxfp4"}:
                return self.weights.float_count + 2 * self.weights.packed_bytes
        return self.weights.float_count + self.weights.packed_bytes

    def get_weight_bytes(self, mode: str, dtype_bytes: int = 2) -> int:
        """Return the loaded size in quantization `mode`. Unquantized values take `dtype_bytes`."""
        float_count, packed_bytes = self.weights
        if mode in BITS_PER_WEIGHT:
            dimensions = self.dimensions
            embedding_value_count = (
                dimensions.embedding_table_count * dimensions.vocab_size * dimensions.hidden_size
                if dimensions
                else 0
            )
            unquantized_count = min(float_count, embedding_value_count)
            packed_bytes += (float_count - unquantized_count) * BITS_PER_WEIGHT[mode] // 8
            float_count = unquantized_count
        float_count += sum(adapter.weights.float_count for adapter in self.adapters)
        return float_count * dtype_bytes + packed_bytes
