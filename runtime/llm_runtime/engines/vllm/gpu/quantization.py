"""Quantization methods for NVIDIA GPUs. Each converts weights to an existing kernel's layout."""

from typing import Any

import torch
from vllm.model_executor.kernels.linear import (
    MPLinearLayerConfig,
    choose_mp_linear_kernel,
    init_int8_linear_kernel,
)
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.online.int8 import Int8OnlineMoEMethod
from vllm.model_executor.parameter import ChannelQuantScaleParameter, PackedvLLMParameter
from vllm.scalar_type import scalar_types

from llm_runtime.engines.vllm.quantization.methods import (
    CheckpointQuantMethod,
    OnlineQuantMethod,
    create_parameter,
)
from llm_runtime.quantization import int8, nf4
from llm_runtime.quantization.int8 import Tensor

_PER_CHANNEL_GROUP_SIZE = -1


class GpuInt8LinearMethod(OnlineQuantMethod):
    """Int8 weights and 16-bit activations, on Marlin or Machete."""

    def quantize(self, layer: Any, weight: Tensor) -> None:
        output_size, input_size = weight.shape
        # Each rank has its own scales, so its shard is treated as a full matrix.
        layer_config = MPLinearLayerConfig(
            full_weight_shape=(input_size, output_size),
            partition_weight_shape=(input_size, output_size),
            weight_type=scalar_types.uint8b128,
            act_type=weight.dtype,
            group_size=_PER_CHANNEL_GROUP_SIZE,
            zero_points=False,
        )
        kernel = choose_mp_linear_kernel(layer_config)
        self._kernel = kernel(layer_config, "weight_packed", "weight_scale")
        del layer.weight
        layer.weight_packed, layer.weight_scale = pack_int8(weight)
        self._kernel.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernel.apply_weights(layer, x, bias)


def pack_int8(weight: Tensor) -> tuple[Any, Any]:
    """Quantize `weight`, and return the packed values and the scales.

    Each int32 holds four values, the first in the lowest byte, each with a bias of 128.
    """
    values, scales = int8.quantize_rows(weight, for_avx2=False)
    words = values.view(torch.uint8).bitwise_xor_(128).view(torch.int32)
    packed = PackedvLLMParameter(
        data=words, input_dim=1, output_dim=0, packed_dim=1, packed_factor=4, weight_loader=None
    )
    return packed, ChannelQuantScaleParameter(
        data=scales.to(weight.dtype), output_dim=0, weight_loader=None
    )


class GpuNf4LinearMethod(OnlineQuantMethod):
    """NF4 weights on bitsandbytes' kernel, since vLLM has none for NF4."""

    def quantize(self, layer: Any, weight: Tensor) -> None:
        import bitsandbytes  # noqa: F401  # registers its operators

        codes, scales = nf4.quantize(weight)
        self._shape = list(weight.shape)
        layer.weight = create_parameter(codes.view(-1, 1))
        layer.weight_scale = create_parameter(scales.flatten().float())

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return torch.ops.bitsandbytes.gemm_4bit(
            x, layer.weight, self._shape, layer.weight_scale, nf4.BLOCK_SIZE, "nf4", bias
        )


class GpuSmoothQuantLinearMethod(CheckpointQuantMethod):
    """Int8 weights and activations, with a scale for each token, on CUTLASS."""

    def install_weights(
        self, layer: Any, values: Tensor, scales: Tensor, smoothing: Tensor
    ) -> None:
        self._kernel = init_int8_linear_kernel(
            is_channelwise=True,
            is_static_input_scheme=False,
            input_symmetric=True,
            module_name="smoothquant",
        )
        layer.logical_widths = [len(values)]
        layer.weight, layer.weight_scale = create_parameter(values), create_parameter(scales)
        layer.input_scale = layer.input_zero_point = layer.azp_adj = None
        layer.smoothing = create_parameter(smoothing.to(layer.params_dtype))
        self._kernel.process_weights_after_loading(layer)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._kernel.apply_weights(layer, x / layer.smoothing, bias)


_LINEAR_METHODS: dict[str, type] = {
    "ifq": GpuInt8LinearMethod,
    "ifq_nf4": GpuNf4LinearMethod,
    "smoothquant": GpuSmoothQuantLinearMethod,
}


def get_quant_method(mode: str, layer: Any) -> Any:
    if isinstance(layer, LinearBase):
        return _LINEAR_METHODS[mode]()
    if mode == "ifq" and isinstance(layer, RoutedExperts):
        return Int8OnlineMoEMethod(moe=layer.moe_config)
    return None
