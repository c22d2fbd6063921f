"""Int8 weight quantization, and int8 matmuls for x86 CPUs."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

Tensor = Any
type Matmul = Callable[[Tensor], Tensor]

_INT8_MAX = 127
_MIN_SCALE = torch.finfo(torch.float32).tiny
_SAFE_PAIR_SUM = 128  # multiplied by an activation of 255, it still fits in int16
_MAX_HADAMARD_SIZE = 64  # larger transforms barely reduce the error
_CHUNK_ELEMENTS = 2**18


def split_row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    """Split `weight` into chunks of rows, so that temporaries fit in the CPU cache."""
    size = _CHUNK_ELEMENTS if weight.is_cpu else 64 * _CHUNK_ELEMENTS
    chunks: tuple[Tensor, ...] = weight.split(max(1, size // weight.shape[1]))
    return chunks


def quantize_rows(weight: Tensor, *, for_avx2: bool) -> tuple[Tensor, Tensor]:
    """Quantize `weight` to int8 values and a column of per-row scales.

    AVX2 adds adjacent products in 16 bits, which can overflow. The usual workaround costs one bit
    of activation precision. `for_avx2` bounds the sum of each pair of weights instead, which costs
    half a bit.
    """
    values = torch.empty_like(weight, dtype=torch.int8, memory_format=torch.contiguous_format)
    scales = []
    for rows, quantized in zip(split_row_chunks(weight), split_row_chunks(values), strict=True):
        rows = rows.float()
        absmax = rows.abs().amax(1, keepdim=True)
        if for_avx2:
            absmax = absmax.maximum(_compute_max_pair_sums(rows))
        scales.append((absmax / _INT8_MAX).clamp_min_(_MIN_SCALE))
        quantized.copy_((rows / scales[-1]).round_())
    return values, torch.cat(scales)


def create_hadamard_matmul(weight: Tensor) -> Matmul:
    """Create an int8 matmul for `weight` that needs no calibration.

    A few activation channels are up to 1000 times larger than the rest, which would round to zero.
    A Hadamard rotation spreads these outliers over the channels, and the same rotation of the
    weight cancels it.
    """
    from llm_runtime.quantization.activations import rotate_and_scale_rows

    size = math.gcd(weight.shape[1], _MAX_HADAMARD_SIZE)
    hadamard_stages = size.bit_length() - 1
    values, scales = [], []
    for rows in split_row_chunks(weight):
        scaled_rows, row_absmax = rotate_and_scale_rows(rows.float(), hadamard_stages)
        quantized, row_scales = quantize_rows(scaled_rows, for_avx2=True)
        values.append(quantized)
        scales.append(row_scales * row_absmax / size)
    return _create_fbgemm_matmul(
        torch.cat(values), torch.cat(scales).clamp_min_(_MIN_SCALE), hadamard_stages=hadamard_stages
    )


def create_smoothquant_matmul(values: Tensor, scales: Tensor, smoothing: Tensor) -> Matmul:
    """Create a matmul by `values * scales / smoothing`, dividing the input by `smoothing`."""
    # A third-party checkpoint may not bound its pair sums for AVX2.
    is_bounded = all(
        _compute_max_pair_sums(rows.short()).max() <= _SAFE_PAIR_SUM
        for rows in split_row_chunks(values)
    )
    int8_matmul = _create_fbgemm_matmul(values, scales, reduce_range=not is_bounded)
    return lambda x: int8_matmul(x / smoothing)


def wrap_with_float32_cast(matmul: Matmul) -> Matmul:
    """Wrap a float32 `matmul` to accept and return a lower-precision dtype."""
    return lambda x: matmul(x.float()).to(x.dtype)


def _create_fbgemm_matmul(
    values: Tensor, scales: Tensor, *, hadamard_stages: int = 0, reduce_range: bool = False
) -> Matmul:
    from llm_runtime.quantization.activations import wrap_with_per_token_scaling

    with warnings.catch_warnings(action="ignore", category=UserWarning):  # deprecation notice
        zero_points = torch.zeros(len(values), dtype=torch.int64)
        weight = torch._make_per_channel_quantized_tensor(
            values, scales.flatten().double(), zero_points, 0
        )
    packed = torch.ops.quantized.linear_prepack(weight, None)
    matmul = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32.default._op
    zero_point = 64 if reduce_range else 128  # FBGEMM's activations are unsigned
    activation_scale = 1 / (zero_point - 1)
    return wrap_with_per_token_scaling(
        lambda x: matmul(x, activation_scale, zero_point, packed), hadamard_stages
    )


def _compute_max_pair_sums(rows: Tensor) -> Tensor:
    if rows.shape[1] % 2:
        rows = torch.nn.functional.pad(rows, (0, 1))
    return (rows[:, 0::2] + rows[:, 1::2]).abs_().amax(1, keepdim=True)
