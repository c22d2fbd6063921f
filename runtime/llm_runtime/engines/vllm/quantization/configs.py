"""The modes as vLLM quantization configs. The backend chooses each layer's method."""

from typing import Any, ClassVar, Self

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
from vllm.platforms import current_platform

from llm_core.errors import ModelError
from llm_runtime.engines.vllm.backend import get_backend


class _BaseQuantizationConfig(QuantizationConfig):  # type: ignore[misc]
    name: ClassVar[str]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        method = get_backend().get_quant_method(self.name, layer)
        if method is None and isinstance(layer, RoutedExperts):
            raise ModelError(f"{self.name} cannot quantize the experts of {prefix} on this device")
        return method

    def get_name(self) -> Any:
        return self.name

    def get_supported_act_dtypes(self) -> list[Any]:
        half_dtypes = [torch.float16, torch.bfloat16]
        return [*half_dtypes, torch.float32] if current_platform.is_cpu() else half_dtypes

    @classmethod
    def get_min_capability(cls) -> int:
        return 0  # the device was checked when the mode was chosen

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls()


class IfqConfig(_BaseQuantizationConfig):
    name = "ifq"


class IfqNf4Config(_BaseQuantizationConfig):
    name = "ifq_nf4"


class SmoothQuantConfig(_BaseQuantizationConfig):
    name = "smoothquant"


def register_configs() -> None:
    for config in (IfqConfig, IfqNf4Config, SmoothQuantConfig):
        register_quantization_config(config.name)(config)
