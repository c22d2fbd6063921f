"""Matmul kernels that need only torch: bfloat16 on a CPU, and int8 on a GPU."""

import importlib.util
import shutil
from collections.abc import Callable
from functools import cache

import torch

from llm_runtime.quantization.int8 import Matmul, Tensor, quantize_rows

_ROW_COUNT_HINT = 64  # only a layout hint; any row count works


def can_pack_for_onednn(weight: Tensor) -> bool:
    is_bfloat16 = weight.dtype is torch.bfloat16 and torch.backends.mkldnn.is_available()
    return bool(is_bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())


def create_onednn_matmul(weight: Tensor) -> Matmul:
    """Pack bfloat16 `weight` into oneDNN's layout once. torch would repack it on every call."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _ROW_COUNT_HINT)
    matmul = torch.ops.mkldnn._linear_pointwise.default._op
    return lambda x: matmul(x, packed, None, "none", [], "")


Int8Kernel = Callable[[Tensor, Tensor, Tensor], Tensor]


def create_gpu_int8_matmul(weight: Tensor) -> Matmul:
    """Quantize `weight` to int8, and return a function that multiplies by it.

    For one input row, torch.compile fuses dequantization into the dot product, which reads half the
    bytes of a 16-bit layer. For more rows, the weights are dequantized for the standard kernel.
    """
    values, scales = quantize_rows(weight, for_avx2=False)
    single_row_kernel = _get_single_row_kernel() if weight.is_cuda else dequantize_and_multiply

    def matmul(x: Tensor) -> Tensor:
        if x.numel() == x.shape[-1]:
            return single_row_kernel(x.reshape(1, -1), values, scales).view(*x.shape[:-1], -1)
        return dequantize_and_multiply(x, values, scales)

    return matmul


def multiply_single_row(row: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    return ((values.float() * row.float()).sum(1) * scales[:, 0]).to(row.dtype)


def dequantize_and_multiply(x: Tensor, values: Tensor, scales: Tensor) -> Tensor:
    """Scale the weights and then multiply. An unscaled product would overflow float16."""
    weight = torch.mul(values, scales, out=x.new_empty(values.shape))
    return torch.nn.functional.linear(x, weight)


@cache
def _get_single_row_kernel() -> Int8Kernel:
    if importlib.util.find_spec("triton") is None or shutil.which("gcc") is None:
        return dequantize_and_multiply
    compile_options = {"coordinate_descent_tuning": True}
    kernel: Int8Kernel = torch.compile(multiply_single_row, dynamic=False, options=compile_options)
    return kernel
