"""Quantization methods for a CPU, built on torch's kernels."""

import itertools
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
)

from llm_runtime.engines.vllm.quantization.methods import (
    CheckpointQuantMethod,
    OnlineQuantMethod,
    create_parameter,
)
from llm_runtime.quantization import int8, nf4
from llm_runtime.quantization.int8 import Matmul, Tensor

_matmuls: WeakValueDictionary[int, Matmul] = WeakValueDictionary()  # freed with their layers
_matmul_indices = itertools.count()


class _CpuKernelMixin:
    """Calls a float32 kernel that holds the weights itself."""

    def install_kernel(self, layer: Any, matmul: Matmul, output_size: int) -> None:
        if layer.params_dtype is not torch.float32:
            matmul = int8.wrap_with_float32_cast(matmul)

        def linear(x: Tensor, _weight: Tensor, bias: Tensor | None) -> Tensor:
            return matmul(x) if bias is None else matmul(x).add_(bias)

        layer.cpu_linear = linear
        layer.weight = create_parameter(torch.empty(0))  # LoRA reads its device
        # A tensor, since the compiler would treat an int as a constant and reuse it for all layers.
        layer.matmul_index = torch.tensor(index := next(_matmul_indices))
        _matmuls[index] = matmul
        self._output_size = output_size

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not torch.compiler.is_compiling():
            return layer.cpu_linear(x, None, bias)
        product = _matmul_custom_op(x, layer.matmul_index, self._output_size)
        return product if bias is None else product + bias


class CpuInt8LinearMethod(_CpuKernelMixin, OnlineQuantMethod):
    def quantize(self, layer: Any, weight: Tensor) -> None:
        self.install_kernel(layer, int8.create_hadamard_matmul(weight), len(weight))


class CpuInt8LMHeadMethod(_CpuKernelMixin, UnquantizedEmbeddingMethod):  # type: ignore[misc]
    """Quantizes the LM head, which in a small model is a fifth of the bytes read per token."""

    def process_weights_after_loading(self, layer: Any) -> None:
        self.install_kernel(
            layer, int8.create_hadamard_matmul(layer.weight.data), len(layer.weight)
        )


class CpuNf4LinearMethod(_CpuKernelMixin, OnlineQuantMethod):
    def quantize(self, layer: Any, weight: Tensor) -> None:
        self.install_kernel(layer, nf4.create_matmul(weight), len(weight))


class CpuSmoothQuantLinearMethod(_CpuKernelMixin, CheckpointQuantMethod):
    def install_weights(
        self, layer: Any, values: Tensor, scales: Tensor, smoothing: Tensor
    ) -> None:
        self.install_kernel(
            layer, int8.create_smoothquant_matmul(values, scales, smoothing), len(values)
        )


def get_quant_method(mode: str, layer: Any) -> Any:
    if isinstance(layer, LinearBase):
        return {
            "ifq": CpuInt8LinearMethod,
            "ifq_nf4": CpuNf4LinearMethod,
            "smoothquant": CpuSmoothQuantLinearMethod,
        }[mode]()
    return CpuInt8LMHeadMethod() if mode == "ifq" and isinstance(layer, ParallelLMHead) else None


# torch.compile cannot trace packed weights, so it sees one opaque custom operator.
_matmul_custom_op = torch.library.custom_op(
    "llmservice::opaque_matmul",
    lambda x, index, output_size: _matmuls[int(index)](x),
    mutates_args=(),
    schema="(Tensor x, Tensor index, int output_size) -> Tensor",
)
_matmul_custom_op.register_fake(
    lambda x, index, output_size: x.new_empty((*x.shape[:-1], output_size))
)
