"""Base classes of the CPU and GPU quantization methods, which handle weight loading."""

from abc import abstractmethod
from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.layers.quantization.online.fp8 import OnlineLinearBase

from llm_core.errors import ModelError
from llm_core.model_files.model_directory import SMOOTHQUANT_FILE
from llm_runtime.quantization.int8 import Tensor
from llm_runtime.smoothquant_tensors import (
    LAYER_TENSORS,
    QWEIGHT_TENSOR,
    SCALES_TENSOR,
    SMOOTHING_TENSOR,
)


def create_parameter(tensor: Tensor, **attributes: Any) -> Any:
    result = torch.nn.Parameter(tensor, requires_grad=False)
    vars(result).update(attributes)
    return result


class OnlineQuantMethod(OnlineLinearBase):  # type: ignore[misc]
    """Quantizes a layer during loading. vLLM allocates it only once all its weights are read."""

    _is_quantized = False

    @abstractmethod
    def quantize(self, layer: Any, weight: Tensor) -> None: ...

    def process_weights_after_loading(self, layer: Any) -> None:
        if not self._is_quantized:  # vLLM calls again when the whole model has loaded
            self._is_quantized = True
            self.quantize(layer, layer.weight.data)


class CheckpointQuantMethod(LinearMethodBase):  # type: ignore[misc]
    """Loads this rank's shard of a layer's three tensors from the SmoothQuant file."""

    @abstractmethod
    def install_weights(
        self, layer: Any, values: Tensor, scales: Tensor, smoothing: Tensor
    ) -> None: ...

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *args: Any,
        **attributes: Any,
    ) -> None:
        input_size, output_size = input_size_per_partition, sum(output_partition_sizes)

        def load_smoothing(target: Any, loaded: Tensor, _shard: Any = None) -> None:
            partition = (
                loaded if len(loaded) == input_size else loaded.split(input_size)[layer.tp_rank]
            )
            if not (target.isnan().all() or target.equal(partition.to(target))):
                raise _build_checkpoint_error(
                    f"gives the parts of {layer.prefix} different {SMOOTHING_TENSOR}"
                )
            target.data.copy_(partition)

        def create_nan_tensor(*shape: int) -> Tensor:
            return torch.full(shape, torch.nan, dtype=torch.float32)

        values = torch.empty(output_size, input_size, dtype=torch.int8)
        row_attributes = {"output_dim": 0, "weight_loader": attributes["weight_loader"]}
        layer.register_parameter(
            QWEIGHT_TENSOR, create_parameter(values, input_dim=1, **row_attributes)
        )
        layer.register_parameter(
            SCALES_TENSOR, create_parameter(create_nan_tensor(output_size, 1), **row_attributes)
        )
        layer.register_parameter(
            SMOOTHING_TENSOR,
            create_parameter(create_nan_tensor(input_size), weight_loader=load_smoothing),
        )

    def process_weights_after_loading(self, layer: Any) -> None:
        values, scales, smoothing = (layer._parameters.pop(part).data for part in LAYER_TENSORS)
        if not (scales.isfinite().all() and smoothing.reciprocal().isfinite().all()):
            raise _build_checkpoint_error(f"has no usable scales for {layer.prefix}")
        self.install_weights(layer, values, scales, smoothing)


def _build_checkpoint_error(reason: str) -> ModelError:
    return ModelError(f"{SMOOTHQUANT_FILE} {reason}; write it again with `llmservice quantize`")
